"""The methods that invert a curvature, on transformers."""

import copy

import pytest
import torch

from tdahub.errors import ExplainerError
from tdahub.explainers import BM25, EKFAC, GradDot, Influence, KernelTRAK, Random, Similarity
from tdahub.explainers.influence import _InKernel
from tests.explainers.naive import Naive, assert_close
from tests.explainers.text_models import alone, autograd, make_text_case, padded, prepadded
from tests.explainers.textbook_ekfac import correct_eigenvalues, kronecker, textbook_basis

each = pytest.mark.parametrize("name", ["bert", "gpt2"])


def gauss_newton(case):
    return sum(Naive(case.model, padded([item])).gauss_newton() for item in case.data)


@each
@pytest.mark.parametrize("frozen", [False, True])
def test_ekfac_equals_autograd_in_the_textbook_basis(name, frozen):
    case = make_text_case(name, frozen)
    explainer = EKFAC(case.model, prepadded(case.data, "left"), curvature="empirical", batch_size=4)

    def losses(row):
        inputs, target = case.data[row]
        log_p = alone(case.model, inputs).logits[0].log_softmax(-1)
        if not case.generates:
            return [log_p[target]]
        return [log_p[:-1][target[1:] >= 0, target[1:][target[1:] >= 0]].sum()]

    layers = explainer.gradients.layers
    basis = textbook_basis(case.model, layers, losses, len(case.data), plain="transformer.wte")
    rotated = case.train_log_prob @ basis
    eigenvalues = rotated.square().sum(0)
    moves = basis @ (rotated / (eigenvalues + 0.3 * eigenvalues.mean())).T
    assert_close(explainer.explain(*padded(case.queries, "both")), case.query_measure @ moves)
    assert_close(explainer.self_influence(), (case.train_measure @ moves).diagonal())


def test_ekfacs_basis_comes_from_the_real_tokens_alone():
    case = make_text_case("gpt2")
    model = copy.deepcopy(case.model).requires_grad_(False)
    layer, seen = model.transformer.h[1].mlp.c_fc, []
    layer.weight.requires_grad_()
    with layer.register_forward_hook(lambda _, args, output: seen.append((args[0][0], output))):
        losses = [
            alone(model, x).logits[0, :-1].log_softmax(1)[y[1:] >= 0, y[1:][y[1:] >= 0]].sum()
            for x, y in case.data
        ]
    inputs = torch.cat([x for x, _ in seen])
    grads = torch.cat([g[0] for g in torch.autograd.grad(sum(losses), [out for _, out in seen])])
    basis = kronecker(*(torch.linalg.eigh(x.T @ x).eigenvectors for x in (inputs, grads)))
    train = autograd(model, case.data)[0]
    expected = autograd(model, case.queries)[1] @ correct_eigenvalues(basis, train.T @ train)
    explainer = EKFAC(model, prepadded(case.data, "left"), curvature="empirical")
    assert_close(explainer.explain(*padded(case.queries)), expected @ train.T, 1e-6)


@each
def test_ekfacs_random_directions_ignore_the_batch_and_the_padding(name):
    case = make_text_case(name, True)
    whole = EKFAC(case.model, case.data).explain(*padded(case.queries))
    parts = EKFAC(case.model, prepadded(case.data, "left"), batch_size=3)
    assert_close(parts.explain(*padded(case.queries, "left")), whole, 1e-5)


def test_ekfac_cuts_only_layers_that_one_token_reaches():
    case = make_text_case("bert", True)
    queries = padded(case.queries)
    cut = EKFAC(case.model, case.data, rank=1)
    names = list(cut._ranks)
    assert names
    assert not any("key" in name or "value" in name for name in names)
    whole = EKFAC(case.model, case.data, rank=None)
    whole._prepare(), cut._prepare()
    for name in names:
        whole._fit.layers[name].inverse = cut._fit.layers[name].inverse
    assert_close(cut.explain(*queries), whole.explain(*queries))
    assert_close(cut.self_influence(), cut.explain(*padded(case.data)).diagonal())


@each
@pytest.mark.parametrize("frozen", [False, True])
def test_kernel_trak_equals_its_formula(name, frozen):
    case = make_text_case(name, frozen)
    kernel = case.train_measure @ case.train_measure.T
    inverse = torch.linalg.inv(kernel + kernel.diagonal().mean() * torch.eye(13))
    misses = case.train_log_prob.norm(dim=1) / case.train_measure.norm(dim=1)
    explainer = KernelTRAK(case.model, case.data, batch_size=4)
    expected = case.query_measure @ case.train_measure.T @ inverse * misses
    assert_close(explainer.explain(*padded(case.queries, "left")), expected, 1e-6)
    assert_close(explainer.self_influence(), (kernel @ inverse).diagonal() * misses, 1e-6)
    projected = KernelTRAK(case.model, case.data, proj_dim=500)
    assert_close(projected.explain(*padded(case.data)).diagonal(), projected.self_influence())


@each
def test_sketching_tokens_is_sketching_their_matrices(name):
    case = make_text_case(name)
    gradients = GradDot(case.model, case.data).gradients
    ((_, batch),) = gradients.training()
    assert_close(batch.project(31), gradients.from_dense(batch.dense()).project(31))


@pytest.mark.parametrize("in_kernel", [False, True])
def test_influence_on_a_classifier_equals_its_formula(in_kernel):
    case = copy.deepcopy(make_text_case("bert", True))
    if not in_kernel:
        case.model.bert.requires_grad_(False)
    curvature = gauss_newton(case)
    damped = curvature + curvature.diagonal().mean() * torch.eye(len(curvature))
    log_prob, margin = autograd(case.model, case.data)
    moves = torch.linalg.solve(damped, log_prob.T)
    explainer = Influence(case.model, case.data, batch_size=5)
    assert isinstance(explainer._solver, _InKernel) == in_kernel
    expected = autograd(case.model, case.queries)[1] @ moves
    assert_close(explainer.explain(*padded(case.queries, "left")), expected, 1e-6)
    assert_close(explainer.self_influence(), (margin @ moves).diagonal(), 1e-6)


def test_influence_on_a_tiny_language_model_equals_a_dense_solve():
    case = make_text_case("gpt2")
    model, data = copy.deepcopy(case.model).requires_grad_(False), case.data[:4]
    weights = list(model.transformer.h[0].mlp.c_fc.requires_grad_().parameters())
    curvature = 0
    for inputs, targets in data:
        logits = alone(model, inputs).logits[0, :-1][targets[1:] != -100]
        units = torch.eye(logits.numel()).view(-1, *logits.shape)
        grads = torch.autograd.grad(logits, weights, units, is_grads_batched=True)
        jacobian = torch.cat([g.flatten(1) for g in grads], 1)
        hessians = (p.diag() - p.outer(p) for p in logits.detach().softmax(1))
        curvature += jacobian.T @ torch.block_diag(*hessians) @ jacobian
    damped = curvature + curvature.diagonal().mean() * torch.eye(len(curvature))
    moves = torch.linalg.solve(damped, autograd(model, data)[0].T)
    found = Influence(model, data).explain(*padded(case.queries))
    assert_close(found, autograd(model, case.queries)[1] @ moves, 1e-6)


def test_an_exact_curvature_is_refused_for_a_real_vocabulary():
    case = make_text_case("gpt2")
    model = copy.deepcopy(case.model)
    model.resize_token_embeddings(5001, mean_resizing=False)
    with pytest.raises(ExplainerError, match="5,000 for each predicted token"):
        EKFAC(model, case.data, curvature="exact")
    with pytest.raises(ExplainerError, match="the limit is 10,000"):
        Influence(model, case.data)


@pytest.mark.parametrize("name", ["bert", "gpt2_classifier"])
def test_a_text_may_have_several_numbers_as_its_target(name):
    case = make_text_case(name, frozen=True)
    targets = torch.randn(13, 3, generator=torch.Generator().manual_seed(0)).double()
    data = [(inputs, y) for (inputs, _), y in zip(case.data, targets, strict=True)]
    rows = [Naive(case.model, padded([item])) for item in case.data]
    jacobian = torch.cat([row.jacobian for row in rows])
    errors = targets - torch.cat([row.logits for row in rows])
    asked, descent = (torch.einsum("nc,ncp->np", d, jacobian) for d in (errors.sign(), 2 * errors))
    curvature = 2 * torch.einsum("ncp,ncq->pq", jacobian, jacobian)
    damped = curvature + curvature.diagonal().mean() * torch.eye(len(curvature))
    queries = padded(case.data, "left")[0], targets
    for cls, moves in ((GradDot, descent.T), (Influence, torch.linalg.solve(damped, descent.T))):
        explainer = cls(case.model, data, objective="regression", batch_size=5)
        assert_close(explainer.explain(*queries), asked @ moves, 1e-6)
        assert_close(explainer.self_influence(), (asked @ moves).diagonal(), 1e-6)
    for cls in (Random, BM25, Similarity):
        explainer = cls(case.model, data)
        assert_close(explainer.self_influence(), explainer.explain(*queries).diagonal(), 1e-6)
