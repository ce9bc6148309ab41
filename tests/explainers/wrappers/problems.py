import copy
from functools import cache
from types import SimpleNamespace

import torch
from sklearn.datasets import load_digits
from torch import nn

from tdahub._randomness import seeded
from tdahub.data.examples import Examples
from tdahub.models.architectures import MLP


def _trained(hidden):
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    inputs, labels = nn.functional.avg_pool2d(images, 2).flatten(1), torch.tensor(digits.target)
    with seeded(0):
        model = MLP(16, hidden, 10)
    optimizer, states = torch.optim.Adam(model.parameters(), 0.03, weight_decay=2e-3), {}
    for name, rate in (("early", 0.5), ("late", 0.1)):
        for _ in range(100):
            nn.functional.cross_entropy(model(inputs[:300]), labels[:300]).backward()
            optimizer.step()
            optimizer.zero_grad()
        states[name] = copy.deepcopy(model.state_dict()), rate

    def load(target, name):
        target.load_state_dict(states[name][0])
        return states[name][1]

    given = model.eval(), Examples(inputs[:300], labels[:300]), list(states), load
    return SimpleNamespace(given=given, queries=(inputs[300:310], labels[300:310]))


@cache
def mlp():
    """An explainer's four arguments and ten queries: a 16-12-10 MLP on 300 shrunk digits."""
    return _trained([12])


@cache
def linear():
    return _trained([])
