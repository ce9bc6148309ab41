import pytest
import torch

from tdahub.gradients import blocks
from tdahub.gradients.blocks import Blocks, Outer
from tdahub.gradients.budget import Budget
from tdahub.gradients.engine import Engine
from tdahub.gradients.factory import derivatives_for
from tdahub.gradients.network import Network
from tests.explainers.hard_models import MODELS, make_case
from tests.explainers.naive import assert_close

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
    engine = Engine(derivatives_for(Network(case.model, case.data)), None, None, Budget("test", 1))
    trainable = [key for key, p in case.model.named_parameters() if p.requires_grad]
    assert engine._ruled == [
        k for k in trainable if not k.startswith(LEFT_TO_AUTOGRAD.get(name, ()))
    ]
    run = engine.forward(case.queries[0])
    factored = run.gradients(run.logits, engine.layers, factored=True)
    assert_close(factored.flat(), run.gradients(run.logits, engine.layers).flat())


def test_every_pairing_of_forms_gives_the_matrices_products(monkeypatch):
    monkeypatch.setattr(blocks, "_EXPANDED_ENTRIES", 100)
    monkeypatch.setattr(blocks, "_PRODUCT_ENTRIES", 100)
    random = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(300, *shape, generator=random).double()

    forms = [
        noise(5, 4),
        *(Outer(noise(t, 5), noise(t, 4), 5) for t in (1, 3)),
        *(Outer(torch.randint(5, (300, t), generator=random), noise(t, 4), 5) for t in (1, 2)),
    ]
    for a in (Blocks([form]) for form in forms):
        for b in (Blocks([form]) for form in forms):
            torch.testing.assert_close(a.dot(b[:7]), a.flat() @ b.flat()[:7].T)
            torch.testing.assert_close(a.paired_dot(b), (a.flat() * b.flat()).sum(1))
            assert torch.equal(Blocks.cat([a, b]).flat(), torch.cat([a.flat(), b.flat()]))
