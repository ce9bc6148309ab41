import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tdahub import Benchmark
from tdahub.hub.repo import Repo
from tests.tiny_models import reviews, tiny_gpt2


def test_hub_data_is_coded_again_as_it_was_at_the_build(hub, make_card, tmp_path, monkeypatch):
    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)
    rows = {"x": [row / 2 for row in range(60)], "c": [*"uvw"] * 20, "label": ["no", "yes"] * 30}
    pq.write_table(pa.table(rows), file := io.BytesIO())
    (data := Repo("alice/coded", "alice")).prepare()
    data.commit({"train.parquet": file.getvalue()}, "Add rows", parent=data.resolve())
    built = Benchmark.train(
        make_card(
            model={"name": "linear", "args": {"in_features": 4, "num_outputs": 2}},
            train_dataset={"source": data.id, "limit": 40, "standardize": True},
            eval_dataset={"source": data.id, "offset": 40},
        )
    )
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "another"))
    loaded = Benchmark.load_pretrained(built.path)
    assert not (built.path / "data").exists()
    trained = torch.arange(40) / 2
    expected = [float((20 - trained.mean()) / trained.std(correction=0)), 0, 1, 0]
    torch.testing.assert_close(loaded.eval_dataset[0][0], torch.tensor(expected))


@pytest.mark.parametrize("keys", [{"blocks": {"size": 12}}, {"max_tokens": 20}])
def test_hub_text_is_cut_again_by_the_bundles_tokenizer(
    hub, make_card, tmp_path, monkeypatch, keys
):
    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)
    pq.write_table(pa.table({"text": [text for text, _ in reviews(60)]}), file := io.BytesIO())
    (data := Repo(f"alice/{min(keys)}", "alice")).prepare()
    data.commit({"train.parquet": file.getvalue()}, "Add rows", parent=data.resolve())
    args = {"pretrained": tiny_gpt2(tmp_path / "gpt2"), "head": "causal_lm"}
    built = Benchmark.train(
        make_card(
            task="top_k_cardinality",
            model={"name": "transformers", "args": args},
            train_dataset={"source": data.id, "limit": 8, **keys},
            eval_dataset={"source": data.id, "offset": 8, **keys},
        )
    )
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "another"))
    assert not (built.path / "data").exists()
    assert Benchmark.load_pretrained(built.path).eval_dataset.texts == built.eval_dataset.texts
