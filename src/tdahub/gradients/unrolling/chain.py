"""`Hessian` for a model that is a chain of common layers, several times quicker than autograd's.

Each query's change in a layer's output is carried up the chain, and the change in its gradient
down again (Pearlmutter, 1994).
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from tdahub.training.fixed_run import Batch, FixedRun, State

Weights = Mapping[str, Tensor]
_POINTWISE = (nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU, nn.Sigmoid, nn.Dropout)
_KNOWN = (nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.Flatten, *_POINTWISE)
# The loss's Hessian has this number squared for each example.
_MOST_OUTPUTS = 128


class Link(Protocol):
    """`forward` and `backward` run once, on the batch, and then `up` and `down` for each block."""

    def forward(self, inputs: Tensor) -> Tensor: ...

    def backward(self, grad: Tensor) -> Tensor: ...

    def up(self, change: Tensor, vectors: Weights) -> Tensor:
        """Return the outputs' change, if the inputs `change` and the weights move by `vectors`."""

    def down(self, change: Tensor, vectors: Weights, totals: Weights) -> Tensor:
        """Return the change in the inputs' gradient, and add that in the weights' to `totals`."""


class Affine:
    """A linear layer, which flattens its inputs. Nothing is passed down from the `first` link."""

    def __init__(
        self, name: str, layer: Any, weights: Weights, grads: dict[str, Tensor], first: bool
    ) -> None:
        self._layer, self._grads, self._first = layer, grads, first
        self._names = f"{name}.weight", f"{name}.bias"
        self._weight, self._bias = (weights[each] for each in self._names)

    def _rows(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(1)

    def _outputs(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(inputs, weight, bias)

    def _to_inputs(self, grad: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def _to_weight(self, grad: Tensor, inputs: Tensor) -> Tensor:
        return grad.T @ inputs

    def _add_to_weight(self, total: Tensor, grad: Tensor, inputs: Tensor) -> None:
        total.addmm_(grad.T, inputs)

    def _add_to_inputs(self, total: Tensor, grad: Tensor) -> None:
        total.addmm_(grad, self._weight)

    def forward(self, inputs: Tensor) -> Tensor:
        self._shape, self._inputs = inputs.shape, self._rows(inputs)
        return self._outputs(self._inputs, self._weight, self._bias)

    def backward(self, grad: Tensor) -> Tensor:
        self._grad = grad
        found = self._to_weight(grad, self._inputs), grad.sum([0, *range(2, grad.ndim)])
        self._grads.update(zip(self._names, found, strict=True))
        return grad if self._first else self._to_inputs(grad, self._weight).view(self._shape)

    def up(self, change: Tensor, vectors: Weights) -> Tensor:
        weight, bias = (vectors[name] for name in self._names)
        shape = (len(self._inputs), len(weight), *self._grad.shape[1:])
        found = self._outputs(self._inputs, weight.flatten(0, 1), bias.flatten()).view(shape)
        if not self._first:
            self._change = change.reshape(*shape[:2], *self._inputs.shape[1:])
            found += self._outputs(self._change.flatten(0, 1), self._weight, None).view(shape)
        return found

    def down(self, change: Tensor, vectors: Weights, totals: Weights) -> Tensor:
        (weight, bias), (size, queries) = (totals[name] for name in self._names), change.shape[:2]
        self._add_to_weight(weight.view(-1, *weight.shape[2:]), change.flatten(1, 2), self._inputs)
        bias += change.sum([0, *range(3, change.ndim)])
        if self._first:
            return change
        wide = self._to_weight(self._grad, self._change.flatten(1, 2))
        weight += wide.unflatten(1, (queries, -1)).transpose(0, 1)
        del self._change
        shape = (size, queries, *self._shape[1:])
        found = self._to_inputs(self._grad, vectors[self._names[0]].transpose(0, 1).flatten(1, 2))
        self._add_to_inputs(found.view(-1, *self._inputs.shape[1:]), change.flatten(0, 1))
        return found.view(shape)


class Convolution(Affine):
    @property
    def _steps(self) -> tuple[Any, ...]:
        return self._layer.stride, self._layer.padding, self._layer.dilation

    def _rows(self, inputs: Tensor) -> Tensor:
        return inputs

    def _outputs(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(inputs, weight, bias, *self._steps)

    def _to_inputs(self, grad: Tensor, weight: Tensor) -> Tensor:
        shape = (len(grad), weight.shape[1], *self._shape[2:])
        return conv2d_input(shape, weight, grad, *self._steps)

    def _to_weight(self, grad: Tensor, inputs: Tensor) -> Tensor:
        shape = (grad.shape[1], inputs.shape[1], *self._weight.shape[2:])
        return conv2d_weight(inputs, shape, grad, *self._steps)

    def _add_to_weight(self, total: Tensor, grad: Tensor, inputs: Tensor) -> None:
        total += self._to_weight(grad, inputs)

    def _add_to_inputs(self, total: Tensor, grad: Tensor) -> None:
        total += self._to_inputs(grad, self._weight)


class Pointwise:
    """Activations and dropout in a row, as one function of each number."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = (leaf := inputs.detach().requires_grad_()).clone()
        for layer in self._layers:
            outputs = layer(outputs)
        curved = not all(isinstance(layer, nn.ReLU | nn.Dropout) for layer in self._layers)
        (slope,) = torch.autograd.grad(outputs.sum(), leaf, create_graph=curved)
        self._bend = torch.autograd.grad(slope.sum(), leaf)[0] if curved else None
        self._slope = slope.detach()[:, None]
        return outputs.detach()

    def backward(self, grad: Tensor) -> Tensor:
        if self._bend is not None:
            self._bend = (self._bend * grad)[:, None]
        return grad * self._slope[:, 0]

    def up(self, change: Tensor, vectors: Weights) -> Tensor:
        if self._bend is None:
            return change.mul_(self._slope)
        self._change = change
        return change * self._slope

    def down(self, change: Tensor, vectors: Weights, totals: Weights) -> Tensor:
        change.mul_(self._slope)
        if self._bend is not None:
            change.addcmul_(self._change, self._bend)
            del self._change
        return change


class MaxPooling:
    """Near its inputs, it is a choice of the places that were largest."""

    def __init__(self, layer: Any) -> None:
        self._sizes = layer.kernel_size, layer.stride, layer.padding

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, places = F.max_pool2d_with_indices(inputs, *self._sizes)
        self._places, self._image = places.flatten(2)[:, None], inputs.shape[2:]
        self._pooled = outputs.shape[2:]
        return outputs

    def backward(self, grad: Tensor) -> Tensor:
        return self.down(grad[:, None], {}, {})[:, 0]

    def up(self, change: Tensor, vectors: Weights) -> Tensor:
        places = self._places.expand(*change.shape[:3], -1)
        return change.flatten(3).gather(3, places).unflatten(3, self._pooled)

    def down(self, change: Tensor, vectors: Weights, totals: Weights) -> Tensor:
        found = change.new_zeros(*change.shape[:3], *self._image)
        found.flatten(3).scatter_add_(
            3, self._places.expand(*change.shape[:3], -1), change.flatten(3)
        )
        return found


class AveragePooling:
    """One product takes each strip of an image to a row, much quicker than torch's pooling."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._height = layer, layer.kernel_size

    def forward(self, inputs: Tensor) -> Tensor:
        self._width = inputs.shape[-1]
        units = torch.eye(self._height * self._width).to(inputs)
        self._matrix = self._layer(units.view(-1, self._height, self._width)).flatten(1)
        return self.up(inputs, {})

    def backward(self, grad: Tensor) -> Tensor:
        return self.down(grad, {}, {})

    def up(self, change: Tensor, vectors: Weights) -> Tensor:
        return change.reshape(*change.shape[:-2], -1, len(self._matrix)) @ self._matrix

    def down(self, change: Tensor, vectors: Weights, totals: Weights) -> Tensor:
        return (change @ self._matrix.T).view(*change.shape[:-2], -1, self._width)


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
