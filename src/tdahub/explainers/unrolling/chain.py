"""`Hessian` for a model that is a chain of common layers, several times quicker than autograd's.

Each query's change in a layer's output is carried up the chain, and the change in its gradient
down again (Pearlmutter, 1994).
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.explainers.unrolling.links import (
    Affine,
    AveragePooling,
    Convolution,
    Link,
    MaxPooling,
    Pointwise,
    Weights,
)
from tdahub.training.fixed_run import Batch, FixedRun, State

_POINTWISE = (nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU, nn.Sigmoid, nn.Dropout)
_KNOWN = (nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.Flatten, *_POINTWISE)
# The loss's Hessian has this number squared for each example.
_MOST_OUTPUTS = 128


def may_be_chain(model: nn.Module) -> bool:
    """Whether the layers would do. Only a trial shows that the model calls them in order."""
    layers = list(model.children())
    return (
        all(type(layer) in _KNOWN for layer in layers)
        and all(weight.requires_grad for weight in model.parameters())
        and any(
            isinstance(last, nn.Linear) and last.out_features <= _MOST_OUTPUTS
            for last in layers[-1:]
        )
    )


class ChainHessian:
    """Has the attributes of `Hessian`."""

    def __init__(self, run: FixedRun, state: State, batch: Batch) -> None:
        ((self.rows, inputs, targets, _),) = batch.parts
        self.grads: dict[str, Tensor] = {}
        self._links: list[Link] = []
        layers = run.model.named_children()
        for pointwise, group in groupby(layers, lambda pair: isinstance(pair[1], _POINTWISE)):
            if pointwise:
                self._links.append(Pointwise([layer for _, layer in group]))
                continue
            for name, layer in group:
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    kind = Affine if isinstance(layer, nn.Linear) else Convolution
                    self._links.append(
                        kind(name, layer, state.weights, self.grads, not self._links)
                    )
                elif not isinstance(layer, nn.Flatten):
                    is_max = isinstance(layer, nn.MaxPool2d)
                    self._links.append(MaxPooling(layer) if is_max else AveragePooling(layer))
        hidden: Any = inputs
        with run.drawing_from(state):
            for link in self._links:
                hidden = link.forward(hidden)
        outputs = hidden.requires_grad_()
        loss = run.objective.mean_loss(outputs, targets)
        (grad,) = torch.autograd.grad(loss, outputs, create_graph=True)
        units = torch.eye(grad.shape[1]).to(grad)[:, None].expand(-1, *grad.shape)
        (curvature,) = torch.autograd.grad(grad, outputs, units, is_grads_batched=True)
        grad = grad.detach()
        # For each example, the loss's gradient and then its Hessian: [B, C, 1 + C].
        self._top = torch.cat([grad[None], curvature]).permute(1, 2, 0).contiguous()
        for link in reversed(self._links):
            grad = link.backward(grad)

    def pull(self, vectors: Weights, totals: Weights) -> Tensor:
        change = self._top.new_empty(0)  # the inputs do not change
        for link in self._links:
            change = link.up(change, vectors)
        products = change @ self._top
        scores, change = products[:, :, 0].T, products[:, :, 1:].contiguous()
        for link in reversed(self._links):
            change = link.down(change, vectors, totals)
        return scores
