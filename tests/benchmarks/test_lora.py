import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub._randomness import seeded
from tdahub.cli import app
from tdahub.config.card import ModelSpec, load_card
from tdahub.errors import ConfigError, DataError
from tdahub.explainers import GradDot
from tdahub.models.pretrained import PretrainedSource
from tdahub.store.tensors import load_checkpoint
from tests.benchmarks.pretrained_cards import assert_is_autograd, build, own_log_prob
from tests.tiny_models import chats, reviews, tiny_bert, tiny_llama

CHATS = [{"messages": messages} for messages in chats(18)]
REVIEWS = [{"text": text, "label": label} for text, label in reviews(18)]
LORA = {"head": "causal_lm", "freeze": 1, "lora": {"r": 2, "target_modules": ["q_proj", "v_proj"]}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def bench(llama, tmp_path_factory):
    card = {"task_args": {"subsets": 2, "ensemble": 1, "keep_checkpoints": True}}
    return build(tmp_path_factory.mktemp("chat"), llama, CHATS, card=card, **LORA)


def start(pretrained, **args):
    spec = ModelSpec(name="transformers", args={"pretrained": str(pretrained), **args})
    return PretrainedSource.of(spec).for_data(2).start()()


def test_lora_on_chats_is_explained_as_autograd_does(bench):
    assert_is_autograd(Benchmark.load_pretrained(bench.path), own_log_prob)


def test_checkpoints_hold_the_adapters_of_the_blocks_that_are_not_frozen(bench):
    layer = "model.layers.1.self_attn"
    names = {f"{layer}.{x}_proj.lora_{y}.default.weight" for x in "qv" for y in "AB"}
    assert {name for name, w in bench.model.named_parameters() if w.requires_grad} == names
    paths = list(bench.path.glob("*/*.safetensors"))
    assert [load_file(path).keys() for path in paths] == [names] * 5
    assert all(weight.any() for weight in load_file(bench.checkpoints[-1]).values())
    assert json.loads((bench.path / "manifest.json").read_text())["format_version"] == 2


def test_a_subset_checkpoint_gives_its_outcome_whatever_the_model_held(bench):
    model, queries = bench.model, bench.queries(1)
    for weight in model.parameters():
        weight.data.normal_()
    load_checkpoint(model, max((bench.path / "subset_checkpoints").iterdir()))
    found = own_log_prob(model, queries.inputs, queries.targets).item()
    assert found == pytest.approx(bench.ground_truth(queries).outcomes[0, 1].item(), rel=1e-4)
    load_checkpoint(model, bench.checkpoints[-1])


def test_the_fixed_run_on_all_rows_gives_the_main_model(bench):
    queries = bench.queries(1)
    found = bench.retrain(torch.ones(1, 12, dtype=torch.bool), queries, run="fixed").item()
    expected = own_log_prob(bench.model, queries.inputs, queries.targets).item()
    assert found == pytest.approx(expected, rel=1e-4)


def test_cards_of_one_group_share_the_frozen_weights_too(llama, tmp_path, capsys):
    for name in "ab":
        card = {"id": name, "explanations_group": "lora", "task": "model_randomization"}
        found = build(tmp_path, llama, CHATS, card=card | {"task_args": {}}, **LORA)
    assert "Using the model that was trained for a" in capsys.readouterr().err
    assert abs(found.evaluate(GradDot)["score"]) < 0.9


def test_a_classifier_trains_its_new_head_beside_the_adapters(tmp_path):
    bench = build(tmp_path, tiny_bert(tmp_path / "bert"), REVIEWS, lora={})
    stored = {name for name in load_file(bench.checkpoints[-1]) if "lora_" not in name}
    assert stored == {
        f"{x}.{y}" for x in ("classifier", "bert.pooler.dense") for y in ("weight", "bias")
    }
    assert_is_autograd(bench, own_log_prob)


@pytest.mark.parametrize(
    ("head", "kind", "task"),
    [
        ("causal_lm", AutoModelForCausalLM, "CAUSAL_LM"),
        ("classification", AutoModelForSequenceClassification, "SEQ_CLS"),
    ],
)
def test_an_adapter_folder_starts_as_the_model_that_was_saved(llama, tmp_path, head, kind, task):
    with seeded(0):
        config = LoraConfig(task_type=task, r=2, init_lora_weights=False)
        model = get_peft_model(kind.from_pretrained(llama), config).eval()
    model.save_pretrained(tmp_path)
    tokens = torch.tensor([[5, 9, 7]])
    found = start(tmp_path, head=head, lora={})(tokens).logits
    torch.testing.assert_close(found, model(tokens).logits, atol=1e-4, rtol=1e-4)

    weights = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file(
        {name.replace("layers.1", "layers.7"): w.clone() for name, w in weights.items()}, path
    )
    with pytest.raises(ConfigError, match="does not fit its model"):
        start(tmp_path, head=head)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"lora": {"target_modules": ["qproj"]}}, "Did you mean 'q_proj'"),
        ({"lora": None}, "or leave lora out"),
        ({"lora": {"rank": 2}}, "unknown key 'rank'"),
        ({"lora": {}, "freeze": 2}, "Freeze less"),
        ({"image_size": 32}, "does not apply to head: causal_lm"),
    ],
)
def test_adapters_that_cannot_be_made_are_refused(llama, args, message):
    with pytest.raises(ConfigError, match=message):
        start(llama, head="causal_lm", **args)


@pytest.mark.parametrize("sign", ["config", "dtype"])
def test_a_quantized_model_is_refused(llama, tmp_path, sign):
    folder = shutil.copytree(llama, tmp_path / "small")
    if sign == "config":
        settings = json.loads((folder / "config.json").read_text())
        settings["quantization_config"] = {"quant_method": "fp8"}
        (folder / "config.json").write_text(json.dumps(settings))
    else:
        weights = load_file(folder / "model.safetensors")
        narrow = {name: w.to(torch.float8_e4m3fn) for name, w in weights.items()}
        save_file(narrow, folder / "model.safetensors")
    with pytest.raises(ConfigError, match="is quantized"):
        start(folder, head="causal_lm")


@pytest.mark.parametrize("switch", [True, False])
def test_a_special_token_in_the_text_is_refused_until_the_card_decides(llama, tmp_path, switch):
    rows = [{"prompt": f"<|im_start|>{text}", "completion": "good"} for text, _ in reviews(18)]
    card = {"task": "top_k_cardinality", "task_args": {}}
    with pytest.raises(DataError, match="spell the special token <.im_start.>"):
        build(tmp_path, llama, rows, card=card, head="causal_lm")
    bench = build(tmp_path, llama, rows, card=card, head="causal_lm", special_tokens=switch)
    second = bench.tokenizer.decode(bench.train_dataset[0][0]["input_ids"][1])
    assert second == (reviews(1)[0][0].split()[0] if switch else "<")
    assert "chat_template" not in (bench.path / "model/tokenizer_config.json").read_text()


def test_init_writes_a_lora_card_for_conversations(llama, tmp_path):
    data, card = tmp_path / "chats.jsonl", tmp_path / "card.yaml"
    data.write_text("".join(json.dumps(row) + "\n" for row in CHATS))
    arguments = ["init", str(data), "--pretrained", llama, "--out", str(card)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    changes = {"task_args": {"subsets": 2}, "bench_save_dir": tmp_path}
    bench = Benchmark.train(load_card(card, replaced=changes))
    assert bench.task == "linear_datamodeling"
    assert all("lora_" in name for name in load_file(bench.checkpoints[-1]))


def test_a_saved_adapter_is_adopted_as_a_cards_checkpoint(llama, tmp_path):
    with seeded(0):
        config = LoraConfig(r=2, lora_alpha=4, init_lora_weights=False)
        saved = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config).eval()
    saved.save_pretrained(tmp_path / "adapter")
    args = LORA | {"pretrained": llama, "freeze": None}
    card = {"id": "a", "task": "top_k_cardinality", "bench_save_dir": tmp_path}
    card["model"] = {"name": "transformers", "args": args}
    rows = {"train_dataset": CHATS[:12], "eval_dataset": CHATS[12:]}
    bench = Benchmark.train(card, checkpoints=[tmp_path / "adapter"], **rows)
    tokens = torch.tensor([[5, 9, 7]])
    torch.testing.assert_close(bench.model(tokens).logits, saved(tokens).logits)
    args["pretrained"] = str(tmp_path / "adapter")
    with pytest.raises(ConfigError, match="would add one on top"):
        Benchmark.train(card | {"id": "b"}, checkpoints=[tmp_path / "adapter"], **rows)


def test_adapters_of_another_scale_do_not_get_the_cached_subset_models(bench, llama, tmp_path):
    other = build(tmp_path, llama, CHATS, **LORA | {"lora": LORA["lora"] | {"alpha": 32}})
    first, second = (each.ground_truth(each.queries()).outcomes for each in (bench, other))
    assert not torch.allclose(first, second)
