"""Each processor's route is held to torch's own product, on whichever processor the tests run."""

import pytest
import torch
from torch import nn

from tdahub.training import products
from tdahub.training.devices import attempt

LARGE = nn.Linear(512, 256)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def counted(monkeypatch, name):
    calls, route = [], getattr(products, name)
    monkeypatch.setattr(products, name, lambda *given: calls.append(1) or route(*given))
    return calls


LAYOUTS = [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat(2, 2)[::2, 1::2]]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
def test_onednn_gives_torchs_products_and_their_two_derivatives(first, second, monkeypatch):
    def results():
        a, b = first(noise(70, 90)).requires_grad_(), second(noise(90, 80)).requires_grad_()
        found = torch.addmm(noise(80), a, b)
        grads = torch.autograd.grad(found.square().sum(), [a, b], create_graph=True)
        again = torch.autograd.grad(grads[0].square().sum(), b)
        return found, *grads, *again, noise(70, 80).addmm_(a, b), torch.addmm(found, a, b, beta=2)

    expected, calls = results(), counted(monkeypatch, "_onednn")
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    with products.fast_products(LARGE):
        found = results()
    assert len(calls) >= 6
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_widened_bfloat16_is_float32_to_its_own_rounding(monkeypatch):
    def results(dtype):
        x, w = noise(2, 2, 9, 8).to(dtype).requires_grad_(), noise(40, 8).to(dtype).requires_grad_()
        hidden = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        hidden = nn.functional.conv2d(hidden @ x.mT @ x, noise(3, 2, 1, 1).to(dtype))
        found = nn.functional.linear(hidden, w, noise(40).to(dtype))
        return found, *torch.autograd.grad(found.square().sum(), [x, w])

    calls = counted(monkeypatch, "_widened")
    monkeypatch.setattr(products, "has_bfloat16", lambda: False)
    monkeypatch.setattr(products, "_TILE", 7)
    with products.fast_products(LARGE, bfloat16=True):
        found = results(torch.bfloat16)
    assert len(calls) == 3
    for ours, theirs in zip(found, results(torch.float32), strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize(
    ("name", "avx512", "exists", "chosen"),
    [
        ("AMD EPYC", True, True, True),
        ("AMD EPYC", True, False, False),
        ("AMD EPYC", False, True, False),
        ("Intel Xeon", True, True, False),
    ],
)
def test_the_processor_decides_and_onednn_may_be_absent(name, avx512, exists, chosen, monkeypatch):
    monkeypatch.setattr(products, "_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512})
    operators = type("Operators", (), {"_linear_pointwise": None} if exists else {})
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    assert products.prefers_onednn.__wrapped__() is chosen


def test_an_attempt_never_hides_a_lack_of_memory():
    with attempt(RuntimeError):
        torch.ones(2) @ torch.ones(3)
    with pytest.raises(RuntimeError, match="allocate"), attempt(RuntimeError):
        torch.empty(2**60, dtype=torch.uint8)
