"""On transformers, attributions are those of per-example autograd on the unpadded text."""

import copy

import pytest
import torch
from torch.nn.functional import normalize

from tdahub.explainers import GradCos, GradDot, TracIn
from tdahub.gradients import inner_products
from tests.explainers.hard_models import save_history
from tests.explainers.naive import assert_close
from tests.explainers.text_models import (
    MODELS,
    as_examples,
    autograd,
    make_text_case,
    padded,
    prepadded,
)

MAIN = ["bert", "gpt2"]


def tolerance(name):
    # The others compute their norms or rotations in float32, whatever the model's type.
    return 1e-8 if name.startswith(("bert", "gpt2")) else 1e-4


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("frozen", [False, True])
def test_grad_dot_equals_autograd_whatever_the_padding_or_the_neighbours(name, frozen):
    case = make_text_case(name, frozen)
    explainer = GradDot(case.model, case.data)
    expected = case.query_measure @ case.train_log_prob.T
    for side, width, rows in [
        ("right", None, [0, 1, 2, 3, 4]),
        ("left", None, [4, 2, 0, 1]),
        ("both", 16, [3, 1]),
        ("left", 15, [2]),
    ]:
        found = explainer.explain(*padded([case.queries[row] for row in rows], side, width))
        assert_close(found, expected[rows], tolerance(name))
    own = (case.train_measure * case.train_log_prob).sum(1)
    assert_close(explainer.self_influence(), own, tolerance(name))
    # A wrong rule would otherwise go unnoticed, as autograd takes over from it.
    slow = explainer.gradients.network.parameters.keys() - explainer.gradients.engine._ruled
    assert all(name == "gemma" and "norm" in key for key in slow)


@pytest.mark.parametrize("name", [*MAIN, "gpt2_classifier"])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda items: items, {"batch_size": 1}),
        (lambda items: items, {"memory_gb": 3e-4}),
        (lambda items: prepadded(items, "left"), {"batch_size": 3}),
        (lambda items: prepadded(items, "right"), {}),
        (lambda items: [(x, y, "id") for x, y in items], {"collate_fn": "pair"}),
        (lambda items: [(x, y, "id") for x, y in items], {"collate_fn": "dict"}),
        (
            lambda items: [{k: v.tolist() for k, v in x.items()} | {"labels": y} for x, y in items],
            {},
        ),
    ],
)
def test_the_form_of_the_data_the_batch_size_and_the_budget_change_nothing(name, form, options):
    case = make_text_case(name)

    def collate(items):
        inputs, targets = padded([item[:2] for item in items], "left")
        return (
            (inputs, targets) if options["collate_fn"] == "pair" else inputs | {"labels": targets}
        )

    given = {"collate_fn": collate} if "collate_fn" in options else options
    explainer = GradDot(case.model, form(case.data), **given)
    expected = case.query_measure @ case.train_log_prob.T
    assert_close(explainer.explain(*padded(case.queries)), expected)
    assert_close(explainer.self_influence(), (case.train_measure * case.train_log_prob).sum(1))


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("by_token", [False, True])
def test_products_of_tokens_and_of_matrices_agree_in_any_tiles(name, by_token, monkeypatch):
    monkeypatch.setattr(inner_products, "_factored", lambda a, b: by_token)
    monkeypatch.setattr(inner_products, "_TILE_POSITIONS", 17)
    monkeypatch.setattr(inner_products, "_TILE_ENTRIES", 1)
    monkeypatch.setattr(inner_products, "_LEAST_WINDOW", 30)
    case = make_text_case(name)
    found = GradDot(case.model, case.data).explain(*padded(case.queries))
    assert_close(found, case.query_measure @ case.train_log_prob.T)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("frozen", [False, True])
def test_grad_cos_and_trac_in_equal_autograd(name, frozen, tmp_path):
    case = make_text_case(name, frozen)
    queries = padded(case.queries, "left")
    expected = normalize(case.query_measure) @ normalize(case.train_log_prob).T
    assert_close(GradCos(case.model, case.data).explain(*queries), expected)

    rates, scores, own = [0.5, 0.125], 0, 0
    models, paths = save_history(case.model, tmp_path, rates)
    for model, rate in zip(models, rates, strict=True):
        log_prob, measure = autograd(model, case.data)
        scores += rate * autograd(model, case.queries)[1] @ log_prob.T
        own += rate * (measure * log_prob).sum(1)
    explainer = TracIn(case.model, case.data, paths)
    assert_close(explainer.explain(*queries), scores)
    assert_close(explainer.self_influence(), own)


@pytest.mark.parametrize("batch_size", [1, None])
def test_an_example_without_an_answer_has_no_effect(batch_size):
    case = make_text_case("gpt2")
    one = torch.tensor([7])
    data = [({"input_ids": one}, one), *copy.deepcopy(case.data)]
    data[4][1].fill_(-100)
    expected = torch.nn.functional.pad(case.query_measure @ case.train_log_prob.T, (1, 0))
    expected[:, 4] = 0
    explainer = GradDot(case.model, data, batch_size=batch_size)
    assert_close(explainer.explain(*padded(case.queries)), expected)
    assert explainer.self_influence()[[0, 4]].tolist() == [0, 0]


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("lower_layers_change", [False, True])
def test_frozen_layers_run_once_unless_a_checkpoint_changes_them(name, lower_layers_change):
    case = make_text_case(name, True)
    models = [case.model, copy.deepcopy(case.model)]
    for parameter in models[1].parameters():
        if parameter.requires_grad or lower_layers_change:
            parameter.data *= 0.9
    expected = sum(autograd(m, case.queries)[1] @ autograd(m, case.data)[0].T for m in models)

    def load(model, index):
        model.load_state_dict(models[index].state_dict())
        return 1.0

    narrow, batch_sizes = copy.deepcopy(case.model).float(), []
    explainer = TracIn(narrow, as_examples(case.data), [0, 1], load)
    modules = dict(explainer.gradients.network.model.named_modules())
    lowest = modules.get("transformer.h.0.mlp") or modules["bert.encoder.layer.0.intermediate"]
    lowest.register_forward_hook(lambda _, args, output: batch_sizes.append(len(output)))
    assert_close(explainer.explain(*padded(case.queries)), expected, 1e-4)
    assert batch_sizes.count(len(case.data)) == 1 + lower_layers_change


def test_a_layer_with_as_many_positions_as_the_padded_text_keeps_them_all():
    class Pooling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(37, 6), torch.nn.Linear(40, 3)
            self.slots, self.mix = torch.nn.Parameter(torch.randn(11, 6)), torch.nn.Linear(6, 40)

        def forward(self, input_ids, attention_mask, **_):
            tokens = self.embed(input_ids)
            weights = (self.slots @ tokens.mT).masked_fill(attention_mask[:, None] == 0, -torch.inf)
            return self.head(self.mix(weights.softmax(2) @ tokens).tanh().mean(1))

    case, model = make_text_case("bert"), Pooling().double()
    data = [(x | {"attention_mask": torch.ones_like(x["input_ids"])}, y) for x, y in case.data]
    assert max(len(x["input_ids"]) for x, _ in data) == 11
    data = sorted(data, key=lambda row: len(row[0]["input_ids"]))[::2]
    together, apart = (GradDot(model, data, batch_size=size) for size in (None, 1))
    assert_close(together.explain(*padded(data)), apart.explain(*padded(data)))
