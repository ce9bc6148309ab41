import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tdahub import Benchmark
from tdahub._randomness import seeded
from tdahub.hub.repo import Repo
from tests.benchmarks.pretrained_cards import own_log_prob
from tests.tiny_models import chats, tiny_llama


def upload(name, folder):
    api = Repo(name, "alice").api
    api.create_repo(name, exist_ok=True)
    for path in folder.glob("*.[js]*"):
        commit = api.upload_file(path_or_fileobj=path, path_in_repo=path.name, repo_id=name)
    return commit.oid


def save_in_shards(model, folder):
    """As Qwen 3.5 names them."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    model.save_pretrained(folder, max_shard_size="12KB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "model.safetensors-0"))
    for shard in folder.glob("model-0*"):
        shard.replace(folder / shard.name.replace("model-0", "model.safetensors-0"))


def test_a_card_on_a_hub_adapter_is_published_and_retrains_from_its_pinned_base(
    hub, tmp_path, monkeypatch
):
    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)
    base = AutoModelForCausalLM.from_pretrained(tiny_llama(folder := tmp_path / "base"))
    save_in_shards(base, folder)
    pinned = upload("alice/base", folder)
    base.name_or_path = "alice/base"
    with seeded(0):
        adapter = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False))
    adapter.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    upload("alice/adapter", tmp_path / "adapter")
    pq.write_table(pa.table({"messages": chats(14)}), file := io.BytesIO())
    (data := Repo("alice/chats", "alice")).prepare()
    data.commit({"train.parquet": file.getvalue()}, "Add rows", parent=data.resolve())
    args = {"pretrained": "alice/adapter", "head": "causal_lm", "lora": {"r": 2}}
    card = {
        "id": "chats",
        "task": "top_k_cardinality",
        "model": {"name": "transformers", "args": args},
        "training": {"lr": 0.01, "epochs": 1},
        "train_dataset": {"source": data.id, "limit": 8},
        "eval_dataset": {"source": data.id, "offset": 8},
        "bench_save_dir": tmp_path / "out",
    }
    built = Benchmark.train_and_push_to_hub(card, repo_id="alice/bench", token="alice")
    assert json.loads((built.path / "evidence.json").read_text())["origin"]["base"] == pinned

    save_in_shards(AutoModelForCausalLM.from_config(base.config), folder)
    upload("alice/base", folder)
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "another"))
    bench = Benchmark.load_pretrained("alice/bench")
    queries = bench.queries(1)
    found = bench.retrain(torch.ones(1, 8, dtype=torch.bool), queries, run="fixed").item()
    expected = own_log_prob(built.model, queries.inputs, queries.targets).item()
    assert found == pytest.approx(expected, rel=1e-4)
