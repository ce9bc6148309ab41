import pytest
import torch

from tdahub.errors import ExplainerError
from tdahub.explainers import KernelTRAK
from tdahub.gradients.factors import Factors, Term, dense
from tdahub.gradients.projections import sketch
from tests.explainers.hard_models import MODELS, make_case, save_history
from tests.explainers.naive import Naive, assert_close


def trak(models, data, batch, measurement="margin"):
    products, misses = [], []
    for model in models:
        train = Naive(model, data)
        gram = train.margin.T @ train.margin
        gram += 0.2 * gram.trace() / min(train.margin.shape) * torch.eye(len(gram)).double()
        products.append(getattr(Naive(model, batch), measurement) @ gram.inverse() @ train.margin.T)
        misses.append(train.miss)
    return torch.stack(products).mean(0) * torch.stack(misses).mean(0)


@pytest.mark.parametrize("name", MODELS)
def test_kernel_and_features_equal_the_formula(name):
    case = make_case(name)
    expected = trak([case.model], case.data, case.queries)
    own = trak([case.model], case.data, case.data).diagonal()
    for proj_dim in (None, 500):  # more than any of the models has parameters
        explainer = KernelTRAK(case.model, case.data, damping=0.2, proj_dim=proj_dim)
        assert_close(explainer.explain(*case.queries), expected)
        assert_close(explainer.self_influence(), own)


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("source", ["checkpoints", "ensemble"])
def test_several_models_are_averaged_as_in_trak(tmp_path, source, keep):
    case = make_case("mlp", 90)
    models, paths = save_history(case.model, tmp_path, [1, 1, 1])
    options = {"checkpoints": paths[:1], source: paths, "average_checkpoints": True}
    explainer = KernelTRAK(case.model, case.data, damping=0.2, measurement="log_prob", **options)
    explainer._keep = keep
    for _ in range(2):
        expected = trak(models, case.data, case.queries, "log_prob")
        assert_close(explainer.explain(*case.queries), expected)
    own = trak(models, case.data, case.data, "log_prob").diagonal()
    assert_close(explainer.self_influence(), own)


def test_checkpoints_can_be_left_out(tmp_path):
    case = make_case("mlp")
    _, paths = save_history(case.model, tmp_path, [1])
    explainer = KernelTRAK(case.model, case.data, paths, damping=0.2, average_checkpoints=False)
    assert_close(explainer.explain(*case.queries), trak([case.model], case.data, case.queries))


def outer(left, right):
    return Factors((Term(left, right, (1,) * len(left)),), left.shape[1])


@pytest.mark.parametrize("size", [16, 17])
def test_the_sketch_is_one_map_for_factors_and_matrices(size):
    random = torch.Generator().manual_seed(0)
    left, right = (torch.randn(5, n, generator=random).double() for n in (7, 40))
    layers = [outer(left, right), outer(right, left)]
    factored, whole = (sketch(x, left.new_zeros(5, size), 0) for x in (layers, map(dense, layers)))
    assert_close(factored, whole)


def test_the_sketch_keeps_inner_products_on_average():
    random = torch.Generator().manual_seed(0)
    left, right = (torch.rand(4, n, generator=random) for n in (7, 40))
    layers = [outer(left, right), torch.rand(4, 3, 9, generator=random)]
    sketches = [sketch(layers, torch.zeros(4, 64), seed) for seed in range(300)]
    flat = torch.cat([dense(x).flatten(1) for x in layers], 1)
    assert_close(torch.stack([x @ x.T for x in sketches]).mean(0), flat @ flat.T, 0.05)


def test_a_projection_approaches_the_exact_scores():
    case = make_case("convolutions", 20)
    exact = trak([case.model], case.data, case.queries)
    errors = []
    for size in (16, 300):
        projected = KernelTRAK(case.model, case.data, damping=0.2, proj_dim=size)
        errors.append((projected.explain(*case.queries) - exact).norm() / exact.norm())
    assert errors[1] < errors[0] / 3  # the error falls as 1 ÷ √size, here by 4.3


def test_the_problems_size_decides_whether_it_projects_and_memory_never_does():
    model, data = torch.nn.Linear(300, 20), [(torch.ones(300), 0)] * 20_000
    assert KernelTRAK(model, data, memory_gb=1000)._size == 2048
    assert KernelTRAK(model, data, memory_gb=1000, exact=True)._size == 6020
    with pytest.raises(ExplainerError, match="5,000 gradients and their kernel"):
        KernelTRAK(model, data[:5000], memory_gb=0.15)
    with pytest.raises(ExplainerError, match="projected to 2048.*lower proj_dim"):
        KernelTRAK(model, data, memory_gb=0.1)
