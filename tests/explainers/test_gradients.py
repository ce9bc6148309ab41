"""The public gradients, and DataInf and conjugate gradients, which are built on such products."""

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from tdahub.data.text.padding import collate
from tdahub.errors import ExplainerError
from tdahub.explainers import DataInf, Gradients, Influence, influence
from tdahub.gradients import plan
from tdahub.gradients.sums import Sums
from tdahub.testing import check_explainer
from tests.explainers.hard_models import MODELS, make_case
from tests.explainers.naive import Naive, assert_close
from tests.explainers.test_model_kinds import case as kind_case
from tests.explainers.text_models import make_text_case, padded


def problem(name):
    """Return a model, its data and queries, and autograd's gradients [N, P] and [Q, P]."""
    if name in MODELS:
        c = make_case(name)
        train, queries = Naive(c.model, c.data).log_prob, Naive(c.model, c.queries).margin
        return c.model, c.data, c.queries, train, queries
    c = make_text_case(name)
    return c.model, c.data, padded(c.queries, "left"), c.train_log_prob, c.query_measure


def by_layer(model, layers, flat):
    """Cut autograd's `flat` [B, P] into each layer's [B, O·I], with its bias as the last column."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    parts = dict(zip(named, flat.split([p.numel() for p in named.values()], 1), strict=True))
    for name, (height, width) in layers.items():
        matrix = parts[name].unflatten(1, (height, -1))
        if matrix.shape[2] < width:
            matrix = torch.cat([matrix, parts[name.replace("weight", "bias")][..., None]], 2)
        yield matrix.flatten(1)


def gathered(batches, function):
    rows, values = zip(*((rows, function(batch)) for rows, batch in batches), strict=True)
    return torch.cat(values)[torch.cat(rows).argsort()]


NAMES = ["mlp", "convolutions", "bert", "gpt2"]


@pytest.mark.parametrize("name", NAMES)
def test_rows_norms_and_products_equal_autograd(name):
    model, data, queries, train, asked = problem(name)
    gradients = Gradients(model, data, batch_size=4)
    layers = dict(zip(gradients.layers, by_layer(model, gradients.layers, train), strict=True))
    assert_close(
        gathered(gradients.training(), lambda x: x.dense()), torch.cat([*layers.values()], 1)
    )
    assert_close(gathered(gradients.training(), lambda x: x.norms()), train.norm(dim=1))
    mixture = torch.linspace(-1, 2, 2 * len(train)).double().view(2, -1)
    sums = gradients.sums(lambda _, rows, __: mixture[:, rows])
    assert_close(sums.norms(), (mixture @ train).norm(dim=1))
    last = list(layers)[-1]
    assert_close(gathered(gradients.training(), lambda x: x[last].dense()), layers[last])
    ((rows, batch),) = gradients.queries(*queries)
    assert_close(sums.dot(batch), mixture @ train @ asked[rows].T)
    for form in (batch, gradients.from_dense(batch.dense())):
        found = gathered(gradients.training(), lambda x, form=form: x.dot(form))
        assert_close(found, train @ asked[rows].T)
    projected = gathered(gradients.training(), lambda x: x.project(4096, seed=1))
    found = projected @ batch.project(4096, seed=1).T
    assert (
        (found - train @ asked[rows].T).abs() < 0.15 * train.norm(dim=1)[:, None] * batch.norms()
    ).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("as_terms", [False, True])
def test_data_inf_equals_the_mean_of_its_inverses(name, as_terms, monkeypatch):
    monkeypatch.setattr(Sums, "cheaper_as_terms", lambda *_: as_terms)
    monkeypatch.setattr(plan, "_CHUNK_ROWS", 4)
    model, data, queries, train, asked = problem(name)
    layers, expected = Gradients(model, data).layers, 0
    for g, q in zip(by_layer(model, layers, train), by_layer(model, layers, asked), strict=True):
        shift = 30 * g.square().mean() * torch.eye(g.shape[1]).double()
        inverse = torch.linalg.inv(g[:, :, None] * g[:, None] + shift).mean(0)
        expected += q @ inverse @ g.T / len(g)
    assert_close(DataInf(model, data, damping=30, batch_size=2).explain(*queries), expected, 1e-6)


def test_data_inf_is_the_same_when_no_gradient_can_be_kept():
    model, data, queries, *_ = problem("bert")
    tight = DataInf(model, data, memory_gb=2e-4)
    assert_close(tight.explain(*queries), DataInf(model, data).explain(*queries))
    assert not tight.gradients.plan.kept


@pytest.mark.parametrize("name", NAMES)
def test_projecting_each_side_is_projecting_the_matrices_and_keeps_products_on_average(name):
    model, data, _, train, _ = problem(name)
    gradients = Gradients(model, data, batch_size=4)
    whole = gradients.from_dense(gathered(gradients.training(), lambda x: x.dense()))
    found = gathered(gradients.training(), lambda x: x.project_sides(3, seed=1).dense())
    assert_close(found, whole.project_sides(3, seed=1).dense())
    assert_close(whole.project_sides(1000).dense(), whole.dense())
    kernels = [x.dot(x) for x in (whole.project_sides(3, seed) for seed in range(200))]
    assert (torch.stack(kernels).mean(0) - train @ train.T).norm() < 0.15 * (train @ train.T).norm()


@pytest.mark.parametrize(
    ("name", "layer", "module"),
    [
        ("mlp", "0.weight", "0"),
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", "transformer.h.0.mlp.c_fc"),
    ],
)
def test_factors_are_a_layers_inputs_and_output_gradients(name, layer, module):
    model, data, *_ = problem(name)
    gradients, seen = Gradients(model, data, batch_size=4), []
    twin = gradients.network.model.get_submodule(module)
    twin.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    for _, batch in gradients.training(factored=True):
        inputs, outputs, rows = batch.factors(layer)
        assert inputs[0, : seen[-1].shape[-1]].equal(seen[-1].flatten(0, -2)[0])
        left, right = (inputs, outputs) if name == "gpt2" else (outputs, inputs)
        summed = [left[rows == row].T @ right[rows == row] for row in range(len(batch))]
        assert_close(torch.stack(summed).flatten(1), batch[layer].dense())


def test_misuse_of_gradients_is_named():
    model, data, *_ = problem("mlp")
    gradients = Gradients(model, data)
    _, batch = next(gradients.training())
    for call, message in [
        (lambda: batch["0.weigth"], "no layer '0.weigth'.*0.weight"),
        (lambda: batch.project_sides(2).factors("0.weight"), "has no factors"),
        (lambda: batch.dot(batch["0.weight"]), "same layers"),
        (lambda: gradients.from_dense(torch.ones(2, 3)), r"Expected \[B, \d+\], but got \[2, 3\]"),
        (lambda: gradients.sums(lambda *_: torch.ones(3)), r"Expected weights \[Q, 11\]"),
    ]:
        with pytest.raises(ExplainerError, match=message):
            call()


def both_solvers(model, data, queries, tolerance=1e-7, **options):
    exact = Influence(model, data, **options)
    iterated = Influence(model, data, solver="cg", tolerance=tolerance / 100, **options)
    assert_close(iterated.explain(*queries), exact.explain(*queries), tolerance)
    return iterated, exact


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODELS)
def test_conjugate_gradients_equal_the_exact_solve(name):
    c = make_case(name)
    both_solvers(
        c.model,
        c.data,
        [x[:2] if torch.is_tensor(x) else {k: v[:2] for k, v in x.items()} for x in c.queries],
    )


def test_conjugate_gradients_follow_temperature_batches_and_a_loss_of_ones_own():
    c = make_case("mlp")
    iterated, exact = both_solvers(c.model, c.data, c.queries, temperature=3, batch_size=4)
    assert_close(iterated.self_influence(), exact.self_influence(), 1e-7)
    both_solvers(c.model, c.data, c.queries, loss_fn=nn.CrossEntropyLoss(label_smoothing=0.2))


@pytest.mark.parametrize(
    "name", ["lora", "t5_lora", "lora_classifier", "tokens", "pixels", "multi_label"]
)
def test_conjugate_gradients_equal_the_exact_solve_for_each_objective(name):
    c = kind_case(name)
    both_solvers(c.model, c.data, collate(c.data[:1]), 1e-3, **c.options)


def test_with_a_large_vocabulary_only_the_damping_is_estimated(monkeypatch):
    c = kind_case("lora")
    exact = Influence(c.model, c.data)
    monkeypatch.setattr(influence, "_MOST_TRACED", 1)
    iterated = Influence(c.model, c.data, solver="cg")
    iterated._prepare(), exact._prepare()
    ratio = iterated._solver.inverse.shift / exact._solver.ridge.shift
    assert 0.5 < ratio < 2
    monkeypatch.undo()
    expected = Influence(c.model, c.data, damping=ratio).explain(*collate(c.data[:1]))
    assert_close(iterated.explain(*collate(c.data[:1])), expected, 1e-3)


def test_conjugate_gradients_keep_the_contract():
    check_explainer(Influence, {"solver": "cg"})


def test_iterations_that_run_out_are_warned_of():
    c = make_case("mlp")
    with pytest.warns(UserWarning, match="After 1 iterations.*Raise max_iterations"):
        Influence(c.model, c.data, solver="cg", max_iterations=1).explain(*c.queries)


def test_a_layer_without_a_second_derivative_is_refused():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(once_differentiable(lambda _, grad: 2 * grad))

    c = make_case("mlp")
    c.model[1].register_forward_hook(lambda _, __, out: Double.apply(out))
    with pytest.raises(ExplainerError, match="solver='cg' differentiates .* Use EKFAC"):
        Influence(c.model, c.data, solver="cg")
