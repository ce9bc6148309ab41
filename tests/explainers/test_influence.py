import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset

from tdahub.explainers import Influence
from tdahub.explainers.influence import _InKernel, _InParameters
from tests.explainers.hard_models import MODELS, make_case
from tests.explainers.naive import Naive, assert_close


def check(case, measurement, in_kernel):
    train, queries = Naive(case.model, case.data), Naive(case.model, case.queries)
    hessian = train.gauss_newton()
    damped = hessian + 0.3 * hessian.diagonal().mean() * torch.eye(len(hessian)).double()
    moves = torch.linalg.solve(damped, train.log_prob.T)
    explainer = Influence(case.model, case.data, damping=0.3, measurement=measurement, batch_size=7)
    explainer._solver = (_InKernel if in_kernel else _InParameters)(explainer.gradients)
    assert_close(explainer.explain(*case.queries), getattr(queries, measurement) @ moves)
    assert_close(explainer.self_influence(), (getattr(train, measurement) @ moves).diagonal())


@pytest.mark.parametrize("name", MODELS)
def test_both_spaces_equal_the_inverted_gauss_newton_matrix(name):
    check(make_case(name), "margin", in_kernel=True)
    check(make_case(name), "log_prob", in_kernel=False)


@pytest.mark.parametrize(("n", "in_kernel"), [(11, True), (80, False)])
def test_the_smaller_space_is_chosen(n, in_kernel):
    case = make_case("mlp", n)
    assert isinstance(Influence(case.model, case.data)._solver, _InKernel) is in_kernel


@pytest.mark.parametrize("classes", [2, 4])
def test_it_predicts_leave_one_out_retraining(classes):
    pixels, labels = load_digits(n_class=classes, return_X_y=True)
    pixels = pixels[:, 16:48] / 16
    x, y, query_x, query_y = pixels[:100], labels[:100], pixels[100:120], labels[100:120]

    def fit(kept):
        # scikit-learn fits two classes as the difference of two rows, which doubles their penalty.
        strength = 2 if classes == 2 else 1
        solver = LogisticRegression(C=strength, fit_intercept=False, solver="newton-cg", tol=1e-9)
        return solver.fit(x[kept], y[kept])

    def margins(fitted):
        p = fitted.predict_proba(query_x)[np.arange(20), query_y]
        return np.log(p / (1 - p))

    full = fit(np.arange(100))
    lost = np.stack([margins(full) - margins(fit(np.arange(100) != i)) for i in range(100)], 1)
    model = nn.Linear(32, classes, bias=False).double()
    weight = torch.tensor(full.coef_)
    model.weight.data = torch.cat([-weight, weight]) / 2 if classes == 2 else weight
    data = (torch.tensor(x), torch.tensor(y))
    unit_penalty = 1 / float(Naive(model, data).gauss_newton().diagonal().mean())
    explainer = Influence(model, TensorDataset(*data), damping=unit_penalty)
    predicted = explainer.explain(torch.tensor(query_x), torch.tensor(query_y)).numpy()
    assert pearsonr(predicted, lost, axis=1).statistic.min() > 0.95
    assert 0.7 < (predicted * lost).sum() / (lost * lost).sum() < 1.1
