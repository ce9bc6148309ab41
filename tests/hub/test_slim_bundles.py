"""A slim bundle of a fine-tuned model: what it leaves out comes from the Hub, checked by hash."""

import io
import runpy
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tdahub import Benchmark
from tdahub.benchmarks.core.rows import Draw
from tdahub.benchmarks.suites import stored_suite
from tdahub.errors import ConfigError, IntegrityError
from tdahub.explainers import GradDot
from tdahub.hub.repo import Repo
from tdahub.leaderboard.export import export_benchmark
from tests.hub.test_adapters import upload
from tests.tiny_models import reviews, tiny_bert

SCRIPT = Path(__file__).parents[2] / "scripts/ship_bundles.py"


def table_of(rows):
    texts, labels = zip(*rows, strict=True)
    pq.write_table(pa.table({"text": texts, "label": labels}), file := io.BytesIO())
    return file.getvalue()


def test_a_slim_bundle_takes_its_rows_and_frozen_weights_from_the_hub(hub, tmp_path, monkeypatch):
    upload("alice/bert", Path(tiny_bert(tmp_path / "bert")))
    mirrored = tmp_path / "mirror/alice/reviews/train.parquet"
    mirrored.parent.mkdir(parents=True)
    mirrored.write_bytes(table_of(reviews(30)))
    monkeypatch.setenv("TDAHUB_DATA_MIRROR", str(tmp_path / "mirror"))
    card = {
        "id": "reviews",
        "task": "linear_datamodeling",
        "task_args": {"subsets": 5},
        "model": {"name": "transformers", "args": {"pretrained": "alice/bert", "freeze": 2}},
        "training": {"lr": 0.05, "epochs": 1},
        "train_dataset": {"source": "alice/reviews", "limit": 20},
        "eval_dataset": {"source": "alice/reviews", "offset": 20},
        "bench_save_dir": tmp_path / "out",
    }
    built = Benchmark.train(card, workers=1)
    slim = runpy.run_path(str(SCRIPT))["slimmed"](built._loaded, tmp_path / "slim")
    assert not {"frozen.safetensors", "model/tokenizer.json"} & slim.manifest.files.keys()
    assert not slim.files_in("data")
    assert "targets" not in load_file(slim.file("truth.safetensors"))
    trained = {name for name, weight in built.model.named_parameters() if weight.requires_grad}
    assert load_file(slim.checkpoints[-1]).keys() == trained
    author = Benchmark.load_pretrained(slim.path)
    author.save_results(author.compare({"dot": GradDot}, baselines=False))
    author.push_to_hub("alice/bench", token="alice")

    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "another"))
    monkeypatch.delenv("TDAHUB_DATA_MIRROR")
    expected = built.evaluate(GradDot)["score"]
    assert stored_suite(["alice/bench"]).score("alice/bench", "dot")[0] == pytest.approx(expected)
    (data := Repo("alice/reviews", "alice")).prepare()
    data.commit({"train.parquet": table_of(reviews(30, 1))}, "Other rows", parent=data.resolve())
    with pytest.raises(IntegrityError, match="content hash.*`tdahub build reviews --out local`"):
        Benchmark.load_pretrained("alice/bench")

    data.commit({"train.parquet": mirrored.read_bytes()}, "The rows", parent=data.resolve())
    folder = export_benchmark("alice/bench", Draw(), tmp_path / "exported")
    exported = load_file(folder / "frozen.safetensors") | load_file(slim.checkpoints[-1])
    torch.testing.assert_close(exported, built.model.state_dict(), check_dtype=False)
    assert (folder / "model/tokenizer.json").is_file()
    bench = Benchmark.load_pretrained("alice/bench", offline=True)
    assert bench.fingerprint == slim.fingerprint
    table = bench.compare({"live": GradDot}, with_results=True, baselines=False)
    assert table.results["live"]["score"] == pytest.approx(expected)
    assert table.results["dot"].commit == bench.commit
    with pytest.raises(ConfigError, match="a copy of alice/bench"):
        bench.save_results(table)
