"""What holds for every native explainer that differentiates or refits the model."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tdahub.errors import ExplainerError
from tdahub.explainers import (
    EKFAC,
    DataInf,
    GradCos,
    GradDot,
    Influence,
    KernelTRAK,
    RepresenterPoints,
    TracIn,
)
from tdahub.models.architectures import LeNet
from tests.explainers.hard_models import Custom, make_case
from tests.explainers.naive import Naive, assert_close

GRADIENT = [GradDot, GradCos, TracIn, Influence, EKFAC, KernelTRAK, DataInf]
each = pytest.mark.parametrize("cls", [*GRADIENT, RepresenterPoints])


@each
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_narrow_model_gives_float32_scores_to_its_own_rounding(cls, dtype):
    case = make_case("batch_norm_and_dropout", dtype=dtype)
    scores = cls(case.model, case.data).explain(*case.queries)
    assert scores.dtype == torch.float32
    assert next(case.model.parameters()).dtype == dtype
    wide = cls(copy.deepcopy(case.model).double(), case.data)
    expected = wide.explain(*case.queries)
    assert_close(scores, expected, 0.1 if dtype == torch.bfloat16 else 1e-3)
    if cls is not RepresenterPoints:
        exact = cls(case.model, case.data, precision="float32").explain(*case.queries)
        assert_close(exact, expected, 1e-3)
        narrow = cls(case.model, case.data, precision="bfloat16").explain(*case.queries)
        assert not narrow.equal(exact)
        assert_close(narrow, expected, 0.1)


@each
@pytest.mark.parametrize("measurement", ["margin", "log_prob"])
@pytest.mark.parametrize("n", [11, 80])
@pytest.mark.parametrize("right", [True, False])
def test_a_saturated_model_gives_finite_scores(cls, measurement, n, right):
    case = make_case("mlp", n, torch.float32)
    case.model[2].weight.data *= 1e5
    data = [(x, int(case.model(x).argmax()) if right else y) for x, y in case.data]
    options = {} if cls is RepresenterPoints else {"measurement": measurement}
    explainer = cls(case.model, data, **options)
    assert explainer.explain(*case.queries).isfinite().all()
    assert explainer.self_influence().isfinite().all()


def test_a_sure_examples_tiny_score_is_accurate():
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[25.0], [-25.0]])
    scores = GradDot(model, [(torch.ones(1), 0)]).explain(torch.ones(1, 1), [0])
    assert scores.item() == pytest.approx(2 * torch.tensor(-50.0).exp().item(), rel=1e-5, abs=0)


@pytest.mark.parametrize("cls", GRADIENT)
def test_layers_is_the_same_as_freezing_the_rest(cls):
    case = make_case("convolutions")
    chosen = cls(case.model, case.data, layers=["3", "5"]).explain(*case.queries)
    assert all(p.requires_grad for p in case.model.parameters())
    case.model[0].requires_grad_(False)
    assert torch.equal(chosen, cls(case.model, case.data).explain(*case.queries))
    if cls is GradDot:
        queries, train = (Naive(case.model, b, ["3", "5"]) for b in (case.queries, case.data))
        assert_close(chosen, queries.margin @ train.log_prob.T)


@pytest.mark.parametrize("cls", GRADIENT)
def test_the_budget_changes_no_score(cls):
    case = make_case("mlp", 90)
    tight = cls(case.model, case.data, memory_gb=1.6e-4)
    inputs, targets = case.queries[0].repeat(20, 1), case.queries[1].repeat(20)
    assert len(tight.gradients.plan.training_passes(tight.gradients.network.row_sizes)) > 1
    assert_close(
        tight.explain(inputs, targets), cls(case.model, case.data).explain(inputs, targets)
    )


@pytest.mark.parametrize("cls", [Influence, EKFAC, KernelTRAK, DataInf, GradCos])
def test_temperature_is_a_model_with_smaller_logits(cls):
    case = make_case("mlp")
    scores = cls(case.model, case.data, temperature=4).explain(*case.queries)
    case.model.register_forward_hook(lambda module, inputs, logits: logits / 4)
    assert_close(scores, cls(case.model, case.data).explain(*case.queries))


@each
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(cls, mode):
    case = make_case("faint_second_use")
    expected = cls(case.model, case.data).explain(*case.queries)
    with mode():
        explainer = cls(case.model, case.data)
        assert torch.equal(explainer.explain(*(x.clone() for x in case.queries)), expected)
    assert torch.equal(explainer.explain(*case.queries), expected)


@each
def test_a_training_input_that_is_nan_is_refused(cls):
    case = make_case("mlp")
    case.data[1][0][0] = torch.nan
    with pytest.raises(ExplainerError, match="not finite"):
        cls(case.model, case.data).explain(*case.queries)


@each
def test_no_queries_give_no_rows(cls):
    case = make_case("mlp")
    assert cls(case.model, case.data).explain(*(x[:0] for x in case.queries)).shape == (0, 11)


@each
def test_a_budget_that_is_too_small_is_refused_at_once(cls):
    case = make_case("mlp")
    with pytest.raises(ExplainerError, match=f"{cls.__name__} needs .* GB .* Raise memory_gb, or"):
        cls(case.model, case.data, memory_gb=1e-7)


def test_exact_influence_on_lenet_is_refused_with_what_to_do():
    data = TensorDataset(
        torch.zeros(1, 1, 28, 28).expand(60_000, -1, -1, -1), torch.zeros(60_000).long()
    )
    with pytest.raises(ExplainerError, match="44,426×44,426 curvature.*layers=, or use EKFAC"):
        Influence(LeNet(), data)


@each
@pytest.mark.parametrize("targets", [[0, 1, 2, 3], [0, 1, 2, -1], [0, 1], [0.0] * 4, [[0]] * 4])
def test_bad_targets_are_refused(cls, targets):
    case = make_case("mlp")
    with pytest.raises(ExplainerError, match="target"):
        cls(case.model, case.data).explain(case.queries[0], torch.tensor(targets))


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (GradDot, {"layers": "iner"}, "no layer 'iner'. Did you mean 'inner'"),
        (GradDot, {"layers": []}, "layers is empty"),
        (GradDot, {"measurement": "logprob"}, "Did you mean 'log_prob'"),
        (GradDot, {"batch_size": 0}, "batch_size must be a positive"),
        (GradDot, {"memory_gb": "1"}, "memory_gb must be a positive"),
        (GradDot, {"precision": "bf16"}, "Unknown precision 'bf16'"),
        (GradDot, {"precision": "bfloat16"}, "float64 model cannot"),
        (Influence, {"solver": "cg", "precision": "bfloat16"}, "do not converge"),
        (KernelTRAK, {"exact": True, "proj_dim": 8}, "Leave out proj_dim"),
        (Influence, {"damping": 0}, "damping must be a positive"),
        (EKFAC, {"damping": float("nan")}, "damping must be a positive"),
        (EKFAC, {"curvature": "exakt"}, "Did you mean 'exact'"),
        (EKFAC, {"rank": 1.5}, "rank must be a whole"),
        (KernelTRAK, {"proj_dim": -4}, "proj_dim must be a positive"),
    ],
)
def test_bad_arguments_are_refused(cls, options, message):
    case = make_case("called_twice")
    with pytest.raises(ExplainerError, match=message):
        cls(case.model, case.data, **options)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.out(x - x.mean(0)), "rest of its batch"),
        (lambda m, x: m.out(x + torch.randn_like(x)), "is random"),
        (lambda m, x: m.out(x)[:, :1], "must be 0 or 1"),
        (lambda m, x: (m.out(x),), "not a tuple"),
        (lambda m, x: m.out(x) / 0, "not finite"),
        (lambda m, x: m.out(x).detach(), "gradient"),
    ],
)
def test_a_model_without_attributions_is_refused(forward, message):
    with pytest.raises(ExplainerError, match=message):
        GradDot(Custom(forward, out=nn.Linear(6, 3).double()), make_case("mlp").data)


def test_a_frozen_model_and_an_empty_training_set_are_refused():
    case = make_case("mlp")
    with pytest.raises(ExplainerError, match="is empty"):
        GradDot(case.model, [])
    with pytest.raises(ExplainerError, match="'1' has no trainable"):
        GradDot(case.model, case.data, layers=["0", "1"])
    with pytest.raises(ExplainerError, match="The model has no trainable"):
        GradDot(case.model.requires_grad_(False), case.data)


@pytest.mark.parametrize(
    ("cls", "options", "n"),
    [
        (EKFAC, {}, 11),
        (EKFAC, {"rank": 1}, 11),
        (DataInf, {}, 11),
        (Influence, {}, 11),
        (Influence, {}, 80),
        (KernelTRAK, {}, 11),
        (KernelTRAK, {"proj_dim": 16}, 11),
    ],
)
def test_another_damping_runs_no_training_row_through_the_model_again(cls, options, n):
    case = make_case("mlp", n)
    explainer, sizes = cls(case.model, case.data, damping=30, **options), []
    explainer.explain(*case.queries)
    explainer.gradients.network.model.register_forward_hook(lambda *x: sizes.append(len(x[2])))
    explainer.set_damping(0.03)
    expected = cls(case.model, case.data, damping=0.03, **options).explain(*case.queries)
    assert_close(explainer.explain(*case.queries), expected)
    assert sizes == [len(case.queries[1])]
