import argparse
import copy
import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

from tdahub.errors import ConfigError, IntegrityError
from tdahub.explainers import EKFAC, DataInf, GradDot, RepresenterPoints, Similarity, TracIn
from tdahub.models.model_files import folder_hash, has_hash, require_own_base
from tdahub.store.manifest import hash_file, hash_json
from tdahub.training.checkpoint_files import checkpoint_paths, learning_rates, load_weights

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(12) % 2


def net(width=5):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2)).eval()


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def saved(path, value):
    torch.save(value, path)
    return path


def with_rate(model, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return {"epoch": 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {
            "model_state_dict": state,
            "top": np.float64(0.9),
            "args": argparse.Namespace(),
        },
        lambda state: prefixed("module._orig_mod.", state),
        lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(2)}},
    ],
    ids=["plain", "in a dict", "parallel and compiled", "Lightning"],
)
def test_a_state_dict_is_found_inside_the_usual_wrappers(tmp_path, wrap):
    trained, model = net(), net()
    load_weights(model, saved(tmp_path / "last.pt", wrap(trained.state_dict())))
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (net(), "holds Python objects"),
        ({"model": net().state_dict(), "loss": nn.MSELoss()}, "holds Python objects"),
        ([1, 2], "holds no state dict"),
        (net(6).state_dict(), r"0.weight is \[6, 4\]"),
        (net()[:2].state_dict(), "lacks 2.weight"),
        (dict(net().named_parameters()), "lacks 1.running_mean"),
        (net().state_dict() | {"0.scale": torch.ones(1)}, "has no 0.scale"),
        (net().state_dict() | {"0.weight": torch.ones(5, 4).char()}, "0.weight is torch.int8"),
        (nn.ModuleDict({"a": net(), "b": net()}).state_dict(), r"several models, as a\.\* and b"),
    ],
)
def test_a_file_that_would_not_give_the_trained_model_is_refused(tmp_path, value, message):
    with pytest.raises(IntegrityError, match=f"{message}.*checkpoints_load_func"):
        load_weights(net(), saved(tmp_path / "last.pt", value))


def test_tracin_weights_each_file_by_its_optimizers_rate(tmp_path):
    models, rates, data = [net(), net()], [0.5, 0.01], TensorDataset(X, Y)
    pairs = list(zip(models, rates, strict=True))
    paths = [saved(tmp_path / f"{k}.pt", with_rate(*pair)) for k, pair in enumerate(pairs)]
    expected = sum(rate * GradDot(model, data).explain(X, Y) for model, rate in pairs)
    torch.testing.assert_close(TracIn(net(), data, paths).explain(X, Y), expected)


def test_a_rate_that_is_known_is_not_mixed_with_one_that_is_not(tmp_path):
    save_file(net().state_dict(), tmp_path / "b.safetensors")
    paths = [saved(tmp_path / "a.pt", with_rate(net(), 1e-5)), tmp_path / "b.safetensors"]
    assert learning_rates(paths) == [1, 1]


@pytest.mark.parametrize(
    "names",
    [["step-1000", "step-500"], ["e3.pt", "e2.pt", "e1.pt"], ["e10.pt", "e2.pt", "last.pt"]],
)
def test_checkpoints_whose_numbers_do_not_rise_are_refused(names):
    with pytest.raises(ConfigError, match=f"oldest first, but {names[0]} comes before {names[1]}"):
        checkpoint_paths(names)


def test_a_score_in_a_name_is_not_taken_for_a_count():
    for names in (["loss=0.9.pt", "loss=0.35.pt"], ["e=9-loss=0.5.pt", "e=10-loss=0.4.pt", "e1"]):
        assert checkpoint_paths(names) == names


def test_a_trainers_folder_is_found_from_the_home_folder(tmp_path, monkeypatch):
    steps = [tmp_path / f"run/checkpoint-{step}" for step in (5, 10)]
    for step in steps:
        step.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert checkpoint_paths("~/run") == steps


@pytest.mark.parametrize(
    ("base", "model", "same"),
    [
        ("gpt2", "openai-community/gpt2", True),
        ("/gone/models--org--Tiny/snapshots/abc", "org/tiny", True),
        ("org/tiny", "org/tiny-instruct", False),
        ("a", "copy", True),
        ("a", "other/a", False),
    ],
)
def test_an_adapter_goes_only_on_the_base_that_it_names(tmp_path, monkeypatch, base, model, same):
    monkeypatch.chdir(tmp_path)
    for folder, weights in {"a": b"1", "copy": b"1", "other/a": b"2"}.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "model.safetensors").write_bytes(weights)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    with nullcontext() if same else pytest.raises(ConfigError, match="trained on the base model"):
        require_own_base(tmp_path, model)


def test_a_folder_of_several_models_is_not_taken_for_shards(tmp_path):
    for name in ("model", "model_ema"):
        save_file(net().state_dict(), tmp_path / f"{name}.safetensors")
    with pytest.raises(ConfigError, match="several models, such as .* and model_ema"):
        load_weights(net(), tmp_path)


def test_a_trainers_final_model_is_refused_unless_it_is_its_last_checkpoint(tmp_path):
    (last := tmp_path / "checkpoint-5").mkdir()
    state = net().state_dict()
    for folder in (last, tmp_path):
        save_file(state, folder / "model.safetensors")
    assert checkpoint_paths(tmp_path) == [last]
    save_file(net().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match="a model of its own, which differs from checkpoint-5"):
        checkpoint_paths(tmp_path)


@pytest.mark.parametrize("explainer", [GradDot, DataInf, EKFAC, Similarity, RepresenterPoints])
def test_a_model_that_is_not_its_last_checkpoint_gives_way_to_it(tmp_path, explainer):
    trained, fresh, data = net(), net(), TensorDataset(X, Y)
    path, before = saved(tmp_path / "last.pt", trained.state_dict()), fresh(X)
    with pytest.warns(UserWarning, match="not those of the last checkpoint"):
        found = explainer(fresh, data, [path]).explain(X, Y)
    torch.testing.assert_close(found, explainer(trained, data).explain(X, Y))
    assert torch.equal(fresh(X), before)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8, "vocab_size": 9}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return ViTForImageClassification(
        ViTConfig(**sizes, intermediate_size=8, image_size=4, patch_size=2)
    )


@pytest.mark.parametrize("make", [gpt2, vit])
def test_a_saved_transformer_loads_with_its_tied_renamed_and_sharded_weights(tmp_path, make):
    trained, model = make(), make()
    trained.save_pretrained(tmp_path, max_shard_size="2KB")
    load_weights(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_an_adapter_loads_only_into_a_model_with_the_same_one(tmp_path):
    peft, base = pytest.importorskip("peft"), net()

    def adapted(**changes):
        config = {"target_modules": ["0"], "modules_to_save": ["2"], "init_lora_weights": False}
        config["r"] = 2
        return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config | changes))

    trained, model = adapted(), adapted()
    trained.save_pretrained(tmp_path)
    load_weights(model, tmp_path)
    torch.testing.assert_close(model(X), trained(X))
    model.add_adapter("second", model.peft_config["default"])
    model.set_adapter("second")
    load_weights(model, tmp_path)
    torch.testing.assert_close(model(X), trained(X))
    model.base_model.model[1].requires_grad_()
    with pytest.raises(IntegrityError, match=r"lacks .*1\.weight, which is trainable"):
        load_weights(model, tmp_path)
    model.merge_adapter()
    with pytest.raises(ConfigError, match="unmerge_adapter"):
        load_weights(model, tmp_path)
    for other in (
        adapted(init_lora_weights="olora"),
        adapted(lora_alpha=1),
        adapted(r=3),
        adapted(target_modules=["2"], modules_to_save=None),
    ):
        with pytest.raises(IntegrityError, match="differs from the model's"):
            load_weights(other, tmp_path)
    with pytest.raises(ConfigError, match="is_trainable=True"):
        load_weights(base, tmp_path)


def test_a_tuned_prompt_loads_from_its_folder(tmp_path):
    peft, base = pytest.importorskip("peft"), gpt2()
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    trained, model = (peft.get_peft_model(copy.deepcopy(base), config) for _ in range(2))
    trained.save_pretrained(tmp_path)
    load_weights(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_a_model_folders_hash_covers_its_chat_template_and_an_older_hash_still_fits(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    older = hash_json({"config.json": hash_file(tmp_path / "config.json")})
    (tmp_path / "chat_template.jinja").write_text("one")
    digest = folder_hash(tmp_path)
    assert has_hash(tmp_path, digest)
    assert has_hash(tmp_path, older)
    (tmp_path / "chat_template.jinja").write_text("two")
    assert not has_hash(tmp_path, digest)
