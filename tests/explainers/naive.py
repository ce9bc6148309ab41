"""Slow, obvious gradients, which share no code with the explainers."""

import copy

import torch
from torch.utils.data import default_collate

from tests.explainers.hard_models import rows


def run(model, inputs):
    output = model(**inputs) if isinstance(inputs, dict) else model(inputs.clone())
    return getattr(output, "logits", output).reshape(-1)


def jacobians(model, inputs, targets, layers=None):
    """Return the logits [B, C] and, for each trainable parameter, their gradients [B, C, ...]."""
    model = copy.deepcopy(model).eval()
    parameters = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and (layers is None or name.rpartition(".")[0] in layers)
    }
    logits = [run(model, rows(inputs, slice(i, i + 1))) for i in range(len(targets))]
    grads = [
        torch.autograd.grad(z, list(parameters.values()), retain_graph=True, materialize_grads=True)
        for row in logits
        for z in row
    ]
    return torch.stack(logits).detach(), {
        name: torch.stack([g[k].to_dense() for g in grads]).view(len(targets), -1, *p.shape)
        for k, (name, p) in enumerate(parameters.items())
    }


class Naive:
    """The flat gradients [B, P] of a batch."""

    def __init__(self, model, batch, layers=None):
        inputs, self.targets = default_collate(batch) if isinstance(batch, list) else batch
        self.logits, self.by_name = jacobians(model, inputs, self.targets, layers)
        self.jacobian = torch.cat(
            [j.reshape(*self.logits.shape, -1) for j in self.by_name.values()], 2
        )
        self.p = self.logits.softmax(1)
        self.miss = 1 - self.p.gather(1, self.targets[:, None])[:, 0]
        self.log_prob = self._gradient(lambda p: p.log())
        self.margin = self._gradient(lambda p: p.log() - (1 - p).log())

    def _gradient(self, function):
        logits = self.logits.clone().requires_grad_()
        function(logits.softmax(1).gather(1, self.targets[:, None])).sum().backward()
        return torch.einsum("bc,bcp->bp", logits.grad, self.jacobian)

    def gauss_newton(self):
        """The sum over the examples, [P, P]."""
        inner = torch.diag_embed(self.p) - self.p[:, :, None] * self.p[:, None]
        return torch.einsum("bcp,bcq->pq", self.jacobian, inner @ self.jacobian)


def assert_close(found, expected, tolerance=1e-8):
    """Each row is within `tolerance` of its own largest entry."""
    assert found.shape == expected.shape
    error = (found - expected).abs().amax(-1) / expected.abs().amax(-1)
    assert error.max() < tolerance, error.max()


def last_features(model, inputs):
    """Return the input of the last linear layer to run, and the logits."""
    model, seen = copy.deepcopy(model).eval(), []
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
    logits = run(model, inputs).detach()
    return seen[-1], logits.view(len(seen[-1]), -1)
