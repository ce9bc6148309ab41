import pytest
import torch
from torch.nn.functional import normalize

from tdahub.explainers import GradCos, GradDot
from tdahub.explainers.gradient_explainer import as_cosines
from tests.explainers.hard_models import MODELS, make_case
from tests.explainers.naive import Naive, assert_close


@pytest.mark.parametrize("name", MODELS)
def test_products_and_cosines_equal_autograd(name):
    case = make_case(name)
    train, queries = Naive(case.model, case.data), Naive(case.model, case.queries)
    for measurement, batch_size in (("margin", None), ("log_prob", 3)):
        dot = GradDot(case.model, case.data, measurement=measurement, batch_size=batch_size)
        assert_close(dot.explain(*case.queries), getattr(queries, measurement) @ train.log_prob.T)
        assert_close(dot.self_influence(), (getattr(train, measurement) * train.log_prob).sum(1))
    cosine = GradCos(case.model, case.data)
    expected = normalize(queries.margin) @ normalize(train.log_prob).T
    assert_close(cosine.explain(*case.queries), expected)
    assert torch.equal(cosine.self_influence(), torch.ones(len(case.data)).double())


def test_a_temperature_gives_the_gradients_of_divided_logits():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(4, 3).double(), torch.randn(9, 4).double(), torch.arange(9) % 3
    found = GradDot(model, (x, y), temperature=3.0, measurement="log_prob").explain(x, y)
    errors = torch.eye(3)[y] - (model(x) / 3).softmax(1)
    expected = (errors @ errors.T * (x @ x.T + 1)).detach()
    torch.testing.assert_close(found / found.norm(), expected / expected.norm())


def test_only_a_rounding_error_is_rounded_to_a_cosine_of_one():
    cosines = as_cosines(torch.tensor([1 - 1e-6, -1 - 1e-6, 0.9999, -0.9999]))
    assert torch.equal(cosines, torch.tensor([1, -1, 0.9999, -0.9999]))
