import pytest
import torch

from tdahub.explainers import Gradients
from tdahub.gradients import factors, inner_products
from tdahub.gradients.factors import Factors, Term, dense
from tests.explainers.hard_models import MODELS, make_case

# Every other model is differentiated by the rules alone.
LEFT_TO_AUTOGRAD = {
    "unused_layer": "inner.",
    "weight_without_module": "inner.bias",
    "weight_in_matmul": "inner.weight",
    "aliased_parameter": "scale",
    "scalar_parameter": "t",
    "weight_norm": ("0.parametrizations", "1."),
    "positions_first": "inner.",
    "position_embedding": "place.",
    "routed": "rare.",
    "attention": "0.self_attn.",
    "recurrent": "rnn.",
}


@pytest.mark.parametrize("name", MODELS)
def test_the_rules_serve_every_layer_that_has_one(name):
    """A wrong rule would otherwise go unnoticed, as autograd takes over from it."""
    case = make_case(name)
    engine = Gradients(case.model, case.data).engine
    trainable = [key for key, p in case.model.named_parameters() if p.requires_grad]
    assert engine._ruled == [
        k for k in trainable if not k.startswith(LEFT_TO_AUTOGRAD.get(name, ()))
    ]
    run = engine.forward(case.queries[0])
    backward, layers = run.backward(run.logits), list(engine.layers.values())
    factored, usual = (backward.gradients(layers, factored=each) for each in (True, False))
    for name in usual:
        torch.testing.assert_close(dense(factored[name]), dense(usual[name]))


def forms(rows):
    """Return one layer's gradients in every form, each with its matrices by plain loops."""
    random = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=random).double()

    def term(counts, one_hot):
        ids = torch.randint(5, (sum(counts),), generator=random)
        return Term(ids if one_hot else noise(sum(counts), 5), noise(sum(counts), 4), counts)

    def matrices(term):
        left = torch.eye(5).double()[term.left] if term.one_hot else term.left
        pairs = zip(left.split(term.counts), term.right.split(term.counts), strict=True)
        return torch.stack([g.T @ x for g, x in pairs])

    ragged = [tuple(torch.randint(most, (rows,), generator=random).tolist()) for most in (2, 6)]
    terms = [term(x, hot) for x in [(1,) * rows, (3,) * rows, *ragged] for hot in (False, True)]
    found = [(Factors((each,), 5), matrices(each)) for each in terms]
    tied = (Factors(tuple(terms[-2:]), 5), sum(map(matrices, terms[-2:])))
    return [*found, tied, (noise(rows, 5, 4),) * 2]


@pytest.mark.parametrize("by_position", [False, True])
def test_every_pairing_of_forms_gives_the_matrices_products(by_position, monkeypatch):
    monkeypatch.setattr(inner_products, "_factored", lambda a, b: by_position)
    monkeypatch.setattr(inner_products, "_TILE_POSITIONS", 4)
    monkeypatch.setattr(inner_products, "_TILE_ENTRIES", 100)
    monkeypatch.setattr(inner_products, "_LEAST_WINDOW", 6)
    weights = torch.linspace(1, 2, 20).double().view(5, 4)
    for a, whole_a in forms(9):
        squares = torch.zeros(5, 4).double()
        inner_products.add_squares(squares, a)
        torch.testing.assert_close(squares, whole_a.square().sum(0))
        for b, whole_b in forms(9):
            assert dense(factors.cat([a, b])).allclose(torch.cat([whole_a, whole_b]))
            assert dense(factors.add([a, b])).allclose(whole_a + whole_b)
            for given, scale in ((None, 1), (weights, weights)):
                found, expected = torch.zeros(9, 9).double(), (whole_a * scale).flatten(1)
                expected = expected @ whole_b.flatten(1).T
                inner_products.add_dots(found, a, b, given)
                assert found.allclose(expected)
                assert inner_products.paired_dots(a, b, given).allclose(expected.diagonal())
