"""Several models of one architecture, computed as one.

A stack maps inputs ``[K, B, ...]``, a batch for each member, or ``[1, B, ...]``, one batch for
all, to logits ``[K, B, C]``. No operation mixes the members.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.config.training import Training
from tdahub.models.lenet import LeNet
from tdahub.models.linear import Linear
from tdahub.models.mlp import MLP

# Floats of weights and inputs in one stack. A CPU gains only while a stack fits its caches.
_FLOATS = {"cpu": 2**20, "cuda": 2**27}
_SIZES = {"cpu": (20, 10, 5, 2), "cuda": (100, 50, 20, 10, 5, 2)}
_CPU_LENETS = 4
# What one image fills in LeNet's layers, in multiples of the image.
_LENET_ACTIVATIONS = 16


def stack_size(
    model: nn.Module, recipe: Training, input_shape: Sequence[int], device: torch.device
) -> int:
    """Return how many such models train at once. It never depends on how many are wanted."""
    stackable = (
        type(model) in (Linear, MLP, LeNet)
        and device.type in _SIZES
        and all(weight.requires_grad for weight in model.parameters())
        # These would treat the members as one model.
        and not (recipe.augmentation or recipe.max_grad_norm)
        and recipe.scheduler != "reduce_on_plateau"
    )
    if not stackable:
        return 1
    batch = recipe.batch_size * math.prod(input_shape)
    if isinstance(model, LeNet):
        if device.type == "cpu":
            return _CPU_LENETS
        batch *= _LENET_ACTIVATIONS
    floats = batch + sum(weight.numel() for weight in model.parameters())
    return next((size for size in _SIZES[device.type] if size * floats <= _FLOATS[device.type]), 1)


class Stack(nn.Module):
    """Copies of `members`' weights, which `forward` reads from its parameters alone.

    Each member draws dropout from its own one of `generators`. With none, all share the mask that
    a single model would draw from torch's global generator.
    """

    def __init__(self, members: Sequence[nn.Module], generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self.features, self.head = nn.Sequential(), nn.Sequential()
        self._size = len(members)
        for layers in zip(*(member.children() for member in members), strict=True):
            if isinstance(layers[0], nn.Conv2d):
                self.features.append(_Convolutions(layers))
            elif isinstance(layers[0], nn.Linear):
                self.head.append(_Linears(layers))
            elif not isinstance(layers[0], nn.Dropout):
                (self.head or self.features).append(layers[0])
            elif layers[0].p:
                self.head.append(_Dropouts(layers[0].p, generators))
        if [type(layer) for layer in self.features[1:3]] == [nn.ReLU, nn.MaxPool2d]:
            # ReLU commutes with the maximum, and after it has a quarter of the work.
            self.features = nn.Sequential(*(self.features[i] for i in (0, 2, 1, 3, 5, 4)))

    def forward(self, inputs: Tensor) -> Tensor:
        size, batch = self._size, inputs.shape[1]
        if len(self.features):
            images = inputs.transpose(0, 1).flatten(1, 2)
            maps = self.features(images.contiguous(memory_format=torch.channels_last))
            inputs = maps.reshape(batch, size, -1).transpose(0, 1)
        return self.head(inputs.reshape(len(inputs), batch, -1).expand(size, -1, -1))

    @torch.no_grad()
    def write_back(self) -> None:
        """Give each member its trained weights."""
        for module in self.modules():
            if isinstance(module, _Linears | _Convolutions):
                module.write_back()


class _Linears(nn.Module):
    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self._layers = layers
        # [K, in, out]: in this layout neither pass transposes the weights in memory.
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))
        self.bias = None
        if layers[0].bias is not None:
            self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.bias is None:
            return inputs.bmm(self.weight)
        return self.bias.baddbmm(inputs, self.weight)

    def write_back(self) -> None:
        for member, layer in enumerate(self._layers):
            layer.weight.copy_(self.weight[member].T)
            if self.bias is not None:
                layer.bias.copy_(self.bias[member, 0])


class _Convolutions(nn.Module):
    """On ``[B, K·channels, H, W]``, a group a member, or on shared ``[B, channels, H, W]``."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self._layers = layers
        filters = torch.cat([layer.weight.detach() for layer in layers])
        self.weight = nn.Parameter(filters.clone(memory_format=torch.channels_last))
        self.bias = nn.Parameter(torch.cat([layer.bias.detach() for layer in layers]))

    def forward(self, images: Tensor) -> Tensor:
        groups = images.shape[1] // self.weight.shape[1]
        return nn.functional.conv2d(images, self.weight, self.bias, groups=groups)

    def write_back(self) -> None:
        size = len(self._layers)
        for layer, weight, bias in zip(
            self._layers, self.weight.chunk(size), self.bias.chunk(size), strict=True
        ):
            layer.weight.copy_(weight)
            layer.bias.copy_(bias)


class _Dropouts(nn.Module):
    """On a CPU these are the very masks that `nn.Dropout` draws from the same seed."""

    def __init__(self, share: float, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._share = share
        self._generators = generators

    def forward(self, hidden: Tensor) -> Tensor:
        if not self._generators:
            return hidden * nn.functional.dropout(hidden.new_ones(hidden.shape[1:]), self._share)
        masks, keep = torch.empty_like(hidden), 1 - self._share
        for mask, generator in zip(masks, self._generators, strict=True):
            mask.bernoulli_(keep, generator=generator)
        return hidden * masks.div_(keep or 1)
