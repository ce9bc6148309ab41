import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from tdahub._randomness import seeded
from tdahub.explainers import EKFAC
from tdahub.gradients.curvature.bases import Eigenbasis, bases_for
from tests.explainers.hard_models import MODELS, make_case, rows
from tests.explainers.naive import Naive, assert_close, run
from tests.explainers.test_engine import LEFT_TO_AUTOGRAD
from tests.explainers.textbook_ekfac import (
    arrange,
    correct_eigenvalues,
    directions,
    kronecker,
    textbook_basis,
)

# A weight that is an embedding too, and one whose bias has another use.
ALSO_DIAGONAL = {"tied_embedding": "embed.", "faint_second_use": "inner."}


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
def test_its_eigenvalues_and_scores_equal_autograd_in_the_textbook_basis(name):
    case = make_case(name)
    # An expert has factors only in a batch whose rows all go through it.
    train, size = Naive(case.model, case.data), 1 if name == "routed" else 4
    explainer = EKFAC(case.model, case.data, damping=0.3, curvature="exact", batch_size=size)
    model, (inputs, labels) = case.model.eval(), default_collate(case.data)

    def losses(row):
        logits = run(model, copy.deepcopy(rows(inputs, slice(row, row + 1))))
        return directions(logits, lambda z: F.cross_entropy(z, labels[row]), True)

    plain = (LEFT_TO_AUTOGRAD | ALSO_DIAGONAL).get(name, ())
    basis = textbook_basis(model, explainer.gradients.layers, losses, len(labels), plain)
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
    assert cut._ranks
    assert_close(cut.explain(x[:9], y[:9]), whole, 0.01)
    assert_close(cut.self_influence()[:9], cut.explain(x[:9], y[:9]).diagonal())
    assert_close(EKFAC(model, data).explain(x[:9], y[:9]), whole, 0.1)


def test_layers_that_do_not_fit_at_once_take_turns_and_give_the_same_scores():
    with seeded(0):
        model = nn.Sequential(*(nn.Linear(20, 20) for _ in range(12)), nn.Linear(20, 3)).double()
        x, y = torch.randn(50, 20).double(), torch.randint(3, (50,))
    tight, ample = (EKFAC(model, TensorDataset(x, y), memory_gb=size) for size in (1e-4, None))
    assert len(tight._fit._turns) > 2
    assert len(ample._fit._turns) == 1
    assert_close(tight.explain(x[:5], y[:5]), ample.explain(x[:5], y[:5]))
    assert_close(tight.self_influence(), ample.self_influence())


def test_an_adapters_wide_side_gets_an_orthogonal_basis_that_leads_with_the_eigenvectors():
    assert type(bases_for("q_proj.weight", (8, 4096))[1]) is Eigenbasis
    narrow, wide = bases_for("q_proj.lora_A.default.weight", (8, 1100))
    assert type(narrow) is Eigenbasis
    with seeded(0):
        factors = torch.randn(500, 1100).double() * 0.8 ** torch.arange(1100)
        factors = factors @ torch.linalg.qr(torch.randn(1100, 1100).double())[0]
    for part in factors.split(200):
        wide.add(part)
    wide.finish()
    assert sum(x.numel() for x in wide.tensors) == 128 * (1100 + 128)
    units = torch.eye(1100).double()
    basis = wide.rotate(units, back=False)
    assert (basis.T @ basis).allclose(units, atol=1e-9)
    assert wide.rotate(basis, back=True).allclose(units, atol=1e-9)
    leading = torch.linalg.eigh(factors.T @ factors).eigenvectors.flip(1)[:, :8]
    assert (basis[:, :8] * leading).sum(0).abs().min() > 0.999
