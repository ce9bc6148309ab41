"""No wrapper falls back on cross-entropy: it follows the objective, or refuses it."""

import pytest
from torch.utils.data import TensorDataset

from tdahub.errors import ExplainerError
from tdahub.explainers import EKFAC, GradDot
from tdahub.explainers.wrappers import TRAK, CaptumSimilarity, CaptumTracInCP, Dattri, Kronfluence
from tests.explainers.naive import assert_close
from tests.explainers.test_objectives import problem

each_objective = pytest.mark.parametrize("name", ["smoothed", "binary", "regression", "huber"])


@each_objective
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (CaptumTracInCP, {}),
        (Dattri, {"attributor": "grad_dot"}),
        (Kronfluence, {"factor_args": {"strategy": "identity"}}),
    ],
)
def test_a_wrappers_inner_products_follow_the_objective(name, cls, options):
    p = problem(name)
    found = cls(p.model, p.data, objective=p.case.objective, **options).explain(*p.queries)
    assert_close(found.double(), p.make(GradDot).explain(*p.queries), 1e-4)


def test_kronfluence_samples_the_curvature_of_regression():
    p = problem("regression")  # With one output, the sign that is drawn makes no difference.
    native = p.make(EKFAC)
    expected = native.explain(*p.queries)
    eigenvalues = sum(float(layer.eigenvalues.sum()) for layer in native._fit.layers.values())
    damping = {"damping_factor": 0.3 * eigenvalues / native.gradients.n_parameters / len(p.data)}
    wrapper = Kronfluence(p.model, p.data, objective="regression", score_args=damping)
    assert_close(wrapper.explain(*p.queries).double() / len(p.data), expected, 1e-3)


@each_objective
@pytest.mark.parametrize(
    ("cls", "options"),
    [(TRAK, {}), (Dattri, {"attributor": "trak"}), (Dattri, {"attributor": "rps"})],
)
def test_a_library_that_assumes_cross_entropy_refuses_other_objectives(name, cls, options):
    p = problem(name)
    with pytest.raises(ExplainerError, match="only for the objective classification"):
        cls(p.model, p.data, objective=p.case.objective, **options)


def test_captums_similarity_needs_no_objective():
    p = problem("regression of three")
    explainer = CaptumSimilarity(p.model, TensorDataset(p.inputs, p.targets))
    assert explainer.explain(*p.queries).argmax(1).tolist() == [0, 1, 2, 3, 4]
