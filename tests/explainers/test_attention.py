"""Attention with very large logits, whose gradients the fused kernels get wrong."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tdahub.explainers import GradDot
from tdahub.training.devices import repeatable


class Attends(nn.Module):
    """Its queries and keys share an offset, as Pythia's do, which the softmax mostly cancels."""

    def __init__(self, packaged):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)
        self.attention = nn.MultiheadAttention(8, 1, batch_first=True) if packaged else None
        if packaged:
            self.attention.in_proj_weight.data = torch.eye(8).repeat(3, 1)
            self.attention.requires_grad_(False)

    def forward(self, x):
        hidden = self.first(x)
        query, key = hidden + 10, hidden / 30 + 3000
        if self.attention:
            return self.last(self.attention(query, key, hidden, need_weights=False)[0].mean(1))
        parts = (part[:, None] for part in (query, key, hidden))
        return self.last(nn.functional.scaled_dot_product_attention(*parts).mean((1, 2)))


def setting(packaged):
    torch.manual_seed(0)
    return Attends(packaged).eval(), torch.randn(6, 12, 8), torch.arange(6) % 3


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.mark.parametrize("packaged", [False, True])
def test_scores_in_float32_are_those_in_float64(packaged):
    model, x, y = setting(packaged)
    found = GradDot(model, TensorDataset(x, y), layers=["first"]).explain(x, y)
    wide = copy.deepcopy(model).double()
    exact = GradDot(wide, TensorDataset(x.double(), y), layers=["first"]).explain(x.double(), y)
    assert error(found, exact) < 0.01


def test_training_has_the_gradients_of_float64():
    model, x, y = setting(False)

    def gradient(model, x):
        return torch.autograd.grad(nn.functional.cross_entropy(model(x), y), model.first.weight)[0]

    with repeatable(torch.device("cpu")):
        found = gradient(model, x)
    assert error(found, gradient(copy.deepcopy(model).double(), x.double())) < 0.01
