"""Each method under each objective, beside per-example autograd."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tdahub._randomness import seeded
from tdahub.errors import ExplainerError
from tdahub.explainers import (
    EKFAC,
    GradCos,
    GradDot,
    Influence,
    InputSimilarity,
    KernelTRAK,
    Random,
    RepresenterPoints,
    SameLabel,
    Similarity,
    TracIn,
)
from tdahub.explainers.influence import _InKernel, _InParameters
from tdahub.gradients.factory import derivatives_for
from tdahub.gradients.network import Network
from tdahub.objectives import Objective
from tdahub.testing import check_explainer
from tests.explainers.naive import assert_close, jacobians
from tests.explainers.textbook_ekfac import correct_eigenvalues, directions, textbook_basis
from tests.objectives.cases import CASES, Case, numbers


class Cauchy(Objective):
    """Not convex."""

    def loss(self, outputs, targets):
        return (outputs - targets).square().sum(1).log1p()

    def measure(self, outputs, targets):
        return outputs.prod(1)


CASES = CASES | {
    "cauchy": Case(Cauchy(), 2, numbers(2), Cauchy().loss, {"measure": Cauchy().measure})
}
each_objective = pytest.mark.parametrize("name", CASES)


class Problem:
    """14 training examples, whose first 5 are the queries with other targets."""

    def __init__(self, case):
        with seeded(0):
            self.model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, case.outputs))
            self.model.double()
            self.inputs = 2 * torch.randn(14, 4).double()
        targets = case.targets(19, torch.Generator().manual_seed(1))
        self.targets, asked = (targets.double() if targets.is_floating_point() else targets).split(
            14
        )
        self.case, self.data = case, TensorDataset(self.inputs, self.targets)
        self.queries = self.inputs[:5], asked
        self.outputs, by_name = jacobians(self.model, self.inputs, self.targets)
        self.jacobian = torch.cat([j.flatten(2) for j in by_name.values()], 2)
        self.slopes = -self.in_outputs(case.loss, self.targets)
        self.descent = self.in_parameters(self.slopes)

    def in_outputs(self, function, targets):
        return torch.func.grad(lambda z: function(z, targets).sum())(self.outputs[: len(targets)])

    def in_parameters(self, gradients):
        return torch.einsum("bc,bcp->bp", gradients, self.jacobian[: len(gradients)])

    def hessians(self):
        """[N, C, C], without their negative eigenvalues."""
        whole = torch.autograd.functional.hessian(
            lambda z: self.case.loss(z, self.targets).sum(), self.outputs
        )
        values, axes = torch.linalg.eigh(torch.einsum("ncnd->ncd", whole))
        return axes * values.clamp_min(0)[:, None] @ axes.mT

    def gauss_newton(self):
        return torch.einsum("ncp,ncq->pq", self.jacobian, self.hessians() @ self.jacobian)

    def make(self, cls, **options):
        return cls(self.model, self.data, objective=self.case.objective, batch_size=4, **options)

    def check(self, explainer, moves, measurement=None, form=lambda gradients: gradients):
        """The scores are the measurement's gradients times `moves` [P, N]."""
        measure = self.case.measures[measurement or next(iter(self.case.measures))]
        asked, own = (
            form(self.in_parameters(self.in_outputs(measure, targets)))
            for targets in (self.queries[1], self.targets)
        )
        assert_close(explainer.explain(*self.queries), asked @ moves, 1e-6)
        assert_close(explainer.self_influence(), (own @ moves).diagonal(), 1e-6)


@cache
def problem(name):
    return Problem(CASES[name])


def damped(matrix, rank):
    return matrix + 0.3 * matrix.trace() / rank * torch.eye(len(matrix))


@each_objective
def test_grad_dot_equals_per_example_autograd(name):
    p = problem(name)
    for measurement in p.case.measures:
        p.check(p.make(GradDot, measurement=measurement), p.descent.T, measurement)


@each_objective
def test_grad_cos_and_tracin_equal_per_example_autograd(name):
    p = problem(name)
    p.check(p.make(GradCos), F.normalize(p.descent).T, form=F.normalize)
    tracin = p.make(TracIn, checkpoints=[0.5, 2], checkpoints_load_func=lambda _, rate: rate)
    p.check(tracin, 2.5 * p.descent.T)


@each_objective
@pytest.mark.parametrize("in_kernel", [False, True])
def test_influence_equals_a_dense_solve(name, in_kernel):
    p = problem(name)
    explainer, curvature = p.make(Influence, damping=0.3), p.gauss_newton()
    explainer._solver = (_InKernel if in_kernel else _InParameters)(explainer.gradients)
    p.check(explainer, torch.linalg.solve(damped(curvature, len(curvature)), p.descent.T))


@each_objective
@pytest.mark.parametrize("curvature", ["exact", "empirical"])
def test_ekfac_equals_autograd_in_the_textbook_basis(name, curvature):
    p = problem(name)
    explainer, exact = p.make(EKFAC, curvature=curvature), curvature == "exact"

    def losses(row):
        inputs, target = p.data[row]
        outputs = p.model(inputs[None])
        return directions(outputs, lambda z: p.case.loss(z, target[None]).sum(), exact)

    basis = textbook_basis(p.model, explainer.gradients.layers, losses, len(p.data))
    matrix = p.gauss_newton() if exact else p.descent.T @ p.descent
    p.check(explainer, correct_eigenvalues(basis, matrix) @ p.descent.T)


@each_objective
def test_the_sampled_curvature_is_the_hessian_on_average(name):
    p = problem(name)
    derivatives = derivatives_for(Network(p.model, p.data), p.case.objective)
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1]).double()] * p.case.outputs)
    roots = torch.stack(
        [
            derivatives.random_hessian_factor(p.outputs, p.targets, s.repeat(len(p.outputs), 1))
            for s in signs
        ]
    )
    torch.testing.assert_close(
        torch.einsum("snc,snd->ncd", roots, roots) / len(signs), p.hessians()
    )


@pytest.mark.parametrize("name", [name for name in CASES if name != "classification"])
@pytest.mark.parametrize("proj_dim", [None, 99])
def test_kernel_trak_regresses_on_the_direction_in_which_the_loss_falls(name, proj_dim):
    p = problem(name)
    features = p.in_parameters(F.normalize(p.slopes))
    moves = torch.linalg.solve(damped(features.T @ features, 14), p.descent.T)
    p.check(p.make(KernelTRAK, damping=0.3, proj_dim=proj_dim), moves)


def test_influence_agrees_with_leaving_a_row_out_of_ridge_regression():
    x, y = load_diabetes(return_X_y=True)
    x, y = x / x.std(0), (y - y.mean()) / y.std()
    x, y, query_x, query_y = x[:400], y[:400], x[400:], y[400:]
    weights = Ridge(5, fit_intercept=False).fit(x, y).coef_
    inverse = np.linalg.inv(x.T @ x + 5 * np.eye(10))
    leverages = np.einsum("ni,ij,nj->n", x, inverse, x)
    lost = query_x @ inverse @ x.T * (y - x @ weights) / (1 - leverages)
    without_first = Ridge(5, fit_intercept=False).fit(x[1:], y[1:]).coef_
    np.testing.assert_allclose(lost[:, 0], query_x @ (weights - without_first))

    model = nn.Linear(10, 1, bias=False).double()
    model.weight.data = torch.tensor(weights)[None]
    # The columns' mean sum of squares is the mean eigenvalue.
    explainer = Influence(
        model,
        TensorDataset(torch.tensor(x), torch.tensor(y)),
        objective="regression",
        measurement="output",
        damping=5 / (x**2).sum(0).mean(),
    )
    predicted = explainer.explain(torch.tensor(query_x), torch.tensor(query_y)).numpy()
    np.testing.assert_allclose(predicted, lost * (1 - leverages), atol=1e-12)
    assert pearsonr(predicted, lost, axis=1).statistic.min() > 0.999


class Reshaped(nn.Module):
    def __init__(self, model, shape):
        super().__init__()
        self.model, self.shape = model, shape

    def forward(self, inputs):
        return self.model(inputs).view(-1, *self.shape)


@pytest.mark.parametrize("name", ["regression", "binary"])
@pytest.mark.parametrize(("outputs", "targets"), [((), ()), ((), (1,)), ((1,), (1,))])
def test_one_output_gives_the_same_scores_with_and_without_its_axis(name, outputs, targets):
    p = problem(name)
    data = TensorDataset(p.inputs, p.targets.double().view(-1, *targets))
    found = Influence(Reshaped(p.model, outputs), data, objective=name).explain(*p.queries)
    assert_close(found, p.make(Influence).explain(*p.queries))


@pytest.mark.parametrize("cls", [Influence, RepresenterPoints])
def test_one_logit_is_binary_and_scores_as_two_logits_do(cls):
    p = problem("binary")
    two = nn.Sequential(*p.model[:2], nn.Linear(5, 2).double())
    for name, value in p.model[2].named_parameters():
        getattr(two[2], name).data = torch.cat([-value, value]) / 2
    options = {"layers": "0", "temperature": 2} if cls is Influence else {}
    found, expected = (cls(m, p.data, **options).explain(*p.queries) for m in (p.model, two))
    assert_close(found, expected, 1e-5)


def test_loss_fn_replaces_the_loss_and_leaves_the_measurement():
    p = problem("smoothed")
    for loss_fn in (p.case.loss, nn.CrossEntropyLoss(label_smoothing=0.2)):
        p.check(GradDot(p.model, p.data, loss_fn=loss_fn), p.descent.T)


def test_with_loss_fn_alone_on_numbers_the_measurement_is_minus_the_loss():
    p = problem("regression of three")
    p.check(GradDot(p.model, p.data, loss_fn=nn.MSELoss()), p.descent.T, "neg_squared_error")


@pytest.mark.parametrize("name", ["regression", "regression of three"])
@pytest.mark.parametrize("cls", [Random, Similarity, InputSimilarity])
def test_methods_without_a_loss_take_numbers_as_targets(cls, name):
    p = problem(name)
    explainer = cls(p.model, p.data)
    assert_close(explainer.self_influence(), explainer.explain(*p.data.tensors).diagonal())


def test_a_torch_loss_pairs_each_output_with_its_own_target():
    p = problem("regression")
    module, by_hand = (
        GradDot(p.model, p.data, objective="regression", loss_fn=loss).explain(*p.queries)
        for loss in (nn.MSELoss(), lambda z, y: (z[:, 0] - y) ** 2)
    )
    torch.testing.assert_close(module, by_hand)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("cls", "name", "options", "message"),
    [
        (GradDot, "regression", {"objective": None}, "set the objective to regression"),
        (GradDot, "regression of three", {"objective": None}, "name their objective="),
        (GradDot, "regression", {"objective": "generation"}, "for a language model"),
        (GradDot, "regression", {"measurement": "log_prob"}, "Unknown measurement"),
        (GradDot, "regression", {"loss_fn": F.mse_loss}, "one number for each example"),
        (GradDot, "regression", {"loss_fn": lambda z, y: (z - y).sum(1)}, "rest of its batch"),
        (GradDot, "regression", {"loss_fn": nn.MSELoss}, "an instance of a torch loss"),
        (GradDot, "regression", {"loss_fn": lambda z, y: (z[:, 0] > y) * 1.0}, "no gradient"),
        (GradDot, "regression", {"loss_fn": lambda z, y: (z - z).sqrt()}, "NaN or infinite"),
        (Influence, "regression", {"temperature": 2}, "temperature divides logits"),
        (Influence, "huber", {"loss_fn": nn.L1Loss()}, "no positive curvature"),
        (EKFAC, "huber", {"loss_fn": nn.L1Loss()}, "no positive curvature"),
        (RepresenterPoints, "regression", {}, "does not apply to regression"),
        (SameLabel, "regression", {}, "targets are numbers"),
        (SameLabel, "regression", {"objective": None}, "compares class labels"),
    ],
)
def test_what_does_not_apply_says_why(cls, name, options, message):
    p = problem(name)
    with pytest.raises(ExplainerError, match=message):
        cls(p.model, p.data, **{"objective": p.case.objective} | options).explain(*p.queries)


@pytest.mark.parametrize("cls", [GradDot, EKFAC, KernelTRAK])
def test_the_contract_holds_for_regression(cls):
    p = problem("regression of three")
    check_explainer(cls, {"objective": "regression"}, model=p.model, train_dataset=p.data)


def test_a_binary_query_of_a_third_class_is_refused():
    p = problem("binary")
    with pytest.raises(ExplainerError, match="must be 0 or 1"):
        p.make(GradDot).explain(p.inputs[:5], torch.tensor([0, 1, 0, 1, 2]))
