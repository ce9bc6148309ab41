"""What training does about a transformer's size: shared weights, threads and bfloat16."""

from functools import partial

import pytest
import torch
import transformers

from tdahub._randomness import seeded
from tdahub.benchmarks.build import main_model
from tdahub.config.card import ModelSpec
from tdahub.explainers import Unrolled
from tdahub.models.pretrained import PretrainedSource
from tdahub.training import single
from tests.benchmarks.pretrained_cards import build
from tests.tiny_models import reviews, tiny_gpt2, word_tokenizer

ROWS = [{"prompt": text[:7], "completion": text[7:]} for text, _ in reviews(20)]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_gpt2(tmp_path_factory.mktemp("pretrained") / "gpt2")


def pretrained(folder, **args):
    spec = ModelSpec(name="transformers", args={"pretrained": str(folder), **args})
    return PretrainedSource.of(spec).for_data(3).start()


def shared_names(model, start):
    held = {weight.data_ptr() for weight in start.model.parameters()}
    return {name for name, weight in model.named_parameters() if weight.data_ptr() in held}


@pytest.mark.parametrize("args", [{"freeze": 1}, {"lora": {}, "head": "causal_lm"}])
def test_a_retrained_model_shares_just_its_frozen_weights_and_equals_a_whole_copy(gpt2, args):
    start = pretrained(gpt2, **args)
    with seeded(0):
        sharing = start(share_frozen=True)
    with seeded(0):
        whole = start()
    frozen = {name for name, weight in sharing.named_parameters() if not weight.requires_grad}
    assert shared_names(sharing, start) == frozen != set()
    assert not shared_names(whole, start)
    torch.testing.assert_close(sharing.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_model_that_rewrites_its_weights_as_it_runs_shares_none(tmp_path):
    config = transformers.RwkvConfig(**word_tokenizer(tmp_path), hidden_size=8, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    start = pretrained(tmp_path, head="causal_lm", freeze=1)
    assert not shared_names(start(share_frozen=True), start)


def test_a_run_in_bfloat16_and_in_parts_is_replayed_with_its_dropout(gpt2, tmp_path):
    def fixed(folder, **changes):
        training = {"optimizer": "sgd", "lr": 0.01, "epochs": 2, "batch_size": 6, "warmup": 0.3}
        card = {
            "training": training | {"micro_batch_size": 4, **changes},
            "task_args": {"subsets": 12, "run": "fixed", "alpha": 0.8},
        }
        folder.mkdir()
        return build(folder, gpt2, ROWS, card=card, head="causal_lm", freeze=1, dropout=0.2)

    narrow, exact = fixed(tmp_path / "narrow", precision="bfloat16"), fixed(tmp_path / "exact")
    rounding = (narrow._loaded.truth["logits"] - exact._loaded.truth["logits"]).abs().max()
    assert 1e-4 < rounding < 0.1
    assert narrow.sanity_check()["replay_gap"] < rounding
    assert narrow.evaluate(Unrolled, max_eval_n=3)["score"] > 0.8


@pytest.mark.parametrize(
    ("card", "least", "threads"),
    [
        ({}, 0, 2),
        ({}, 2**20, 1),
        ({"explanations_group": "shared"}, 0, 1),
        ({"task": "leave_one_out", "task_args": {"rows": 4}}, 0, 1),
    ],
    ids=["large", "small", "in a group", "with a fixed run"],
)
def test_the_main_model_has_all_threads_unless_its_rounding_is_relied_on(
    gpt2, tmp_path, monkeypatch, request, card, least, threads
):
    seen, parts_of = [], single.parts_of

    def watched(*args):
        seen.append(torch.get_num_threads())
        return parts_of(*args)

    monkeypatch.setattr(single, "parts_of", watched)
    monkeypatch.setattr(main_model, "_THREADED_WEIGHTS", least)
    monkeypatch.setattr("tdahub.training.workers.usable_cores", lambda: 1)
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    build(tmp_path, gpt2, ROWS, card=card, head="causal_lm")
    assert seen[:2] == [threads] * 2  # one step in each epoch
    assert set(seen[2:]) == (set() if "task" in card else {1})  # of fresh subsets
