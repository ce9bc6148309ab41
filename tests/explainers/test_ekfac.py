import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from tdahub._randomness import seeded
from tdahub.explainers import EKFAC
from tests.explainers.hard_models import MODELS, make_case
from tests.explainers.naive import Naive, assert_close


def correct_eigenvalues(basis, curvature, damping=0.3):
    """EK-FAC's inverse: the curvature's own diagonal in an orthogonal `basis` [P, P]."""
    eigenvalues = (basis.T @ curvature @ basis).diagonal()
    return basis / (eigenvalues + damping * eigenvalues.mean()) @ basis.T


def arrange(model, layers, bases):
    """Return the block-diagonal basis, with its rows in the order of the model's parameters."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    sizes = [p.numel() for p in trainable.values()]
    index = dict(zip(trainable, torch.arange(sum(sizes)).split(sizes), strict=True))
    order = [
        torch.cat([index[n].view(len(torch.atleast_1d(trainable[n])), -1) for n in layer], 1)
        for layer in layers
    ]
    return torch.block_diag(*bases)[torch.cat([o.flatten() for o in order]).argsort()]


def kronecker(left, right):
    return torch.kron(left.contiguous(), right.contiguous())


@pytest.mark.parametrize("curvature", ["exact", "empirical"])
def test_it_equals_the_textbook_method(curvature):
    with seeded(0):
        model = nn.Sequential(
            nn.Conv2d(2, 3, 3, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4), nn.Linear(4, 3)
        ).double()
    case = make_case("convolutions", 40)
    train, (inputs, labels) = Naive(model, case.data), default_collate(case.data)
    bases = []
    for depth in (0, 3, 4):
        entering = model[:depth](inputs)
        leaving = model[depth](entering)
        log_p = model[depth + 1 :](leaving).log_softmax(1)
        shares = train.p if curvature == "exact" else F.one_hot(labels).double()
        outputs = 0
        for c in range(3):
            (g,) = torch.autograd.grad(log_p[:, c].sum(), leaving, retain_graph=True)
            g = g.reshape(40, g.shape[1], -1)
            outputs += torch.einsum("n,not,npt->op", shares[:, c], g, g)
        a = F.unfold(entering, 3, stride=2).mT.flatten(0, 1) if depth == 0 else entering.detach()
        a = F.pad(a, (0, 1), value=1)
        bases.append(kronecker(*(torch.linalg.eigh(m).eigenvectors for m in (outputs, a.T @ a))))
    basis = arrange(model, [(f"{d}.weight", f"{d}.bias") for d in (0, 3, 4)], bases)
    fisher = train.gauss_newton() if curvature == "exact" else train.log_prob.T @ train.log_prob
    expected = Naive(model, case.queries).margin @ correct_eigenvalues(basis, fisher)
    explainer = EKFAC(model, case.data, damping=0.3, curvature=curvature, batch_size=16)
    assert_close(explainer.explain(*case.queries), expected @ train.log_prob.T)


@pytest.mark.parametrize("name", MODELS)
def test_its_eigenvalues_and_scores_equal_autograd_in_its_own_basis(name):
    case = make_case(name)
    train = Naive(case.model, case.data)
    explainer = EKFAC(case.model, case.data, damping=0.3, curvature="exact", batch_size=4)
    bases = [
        kronecker(*layer._bases) if layer._bases else torch.eye(layer.eigenvalues.numel()).double()
        for layer in explainer._layers
    ]
    basis = arrange(case.model, explainer._engine.layers, bases)
    moves = correct_eigenvalues(basis, train.gauss_newton()) @ train.log_prob.T
    assert_close(explainer.explain(*case.queries), Naive(case.model, case.queries).margin @ moves)
    assert_close(explainer.self_influence(), (train.margin @ moves).diagonal())


def test_the_default_shortcuts_stay_close_to_the_whole_method():
    with seeded(0):
        model = nn.Sequential(nn.Linear(80, 70), nn.ReLU(), nn.Linear(70, 3)).double()
        x, y = torch.randn(600, 80).double() * torch.rand(80), torch.randint(3, (600,))
    data = TensorDataset(x, y)
    whole = EKFAC(model, data, curvature="exact", rank=None).explain(x[:9], y[:9])
    cut = EKFAC(model, data, curvature="exact", rank=4)
    assert cut._fit.ranks[0]
    assert_close(cut.explain(x[:9], y[:9]), whole, 0.01)
    assert_close(cut.self_influence()[:9], cut.explain(x[:9], y[:9]).diagonal())
    assert_close(EKFAC(model, data).explain(x[:9], y[:9]), whole, 0.1)
