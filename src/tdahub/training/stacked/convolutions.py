"""The convolutions of several LeNets, with their activations and pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.training.stacked.batch_last import SwappedConvolution, first_pooled


class Convolutions(nn.Module):
    """Maps images ``[K or 1, B, 1, H, W]`` to the inputs ``[K, B, 256]`` of the linear layers."""

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self._size = len(members)
        self.first = Filters([member.conv_1 for member in members])
        self.second = Filters([member.conv_2 for member in members])
        _, self.activation, self.pooling, *_ = members[0].children()
        # Once glibc has freed a block this large, it no longer hands a step's memory back to the
        # system, which would make the next step fault on every page. The block is never touched.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        kinds = type(self.activation), type(self.pooling)
        self._sharp, self._smooth = (
            kinds == (nn.ReLU, nn.MaxPool2d),
            kinds == (nn.GELU, nn.AvgPool2d),
        )

    def forward(self, images: Tensor) -> Tensor:
        first, second, size, batch = self.first, self.second, self._size, images.shape[1]
        if images.is_cpu and images.shape[2:] == (1, 28, 28) and (self._sharp or self._smooth):
            maps = first_pooled(images, first.weight, first.bias, self._smooth)
            maps = SwappedConvolution.apply(maps, second.weight, size)
            maps = self._pooled(maps + second.bias.view(-1, 1, 1, 1))
            return maps.movedim(1, 3).reshape(size, -1, batch).mT
        maps = images.transpose(0, 1).flatten(1, 2).contiguous(memory_format=torch.channels_last)
        for layer, groups in (first, len(images)), (second, size):
            maps = self._pooled(nn.functional.conv2d(maps, layer.weight, layer.bias, groups=groups))
        return maps.reshape(batch, size, -1).transpose(0, 1)

    def _pooled(self, maps: Tensor) -> Tensor:
        if self._sharp:
            # ReLU commutes with the maximum, and after it has a quarter of the work.
            return self.pooling(maps).relu_()
        # GELU is fast only on a tensor whose axes are in the order of its memory.
        return self.pooling(self.activation(maps.movedim(1, 3)).movedim(3, 1))


class Filters(nn.Module):
    """The weights of one convolution of each member, end to end."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self._layers = layers
        filters = torch.cat([layer.weight.detach() for layer in layers])
        self.weight = nn.Parameter(filters.clone(memory_format=torch.channels_last))
        self.bias = nn.Parameter(torch.cat([layer.bias.detach() for layer in layers]))

    def write_back(self) -> None:
        size = len(self._layers)
        for layer, weight, bias in zip(
            self._layers, self.weight.chunk(size), self.bias.chunk(size), strict=True
        ):
            layer.weight.copy_(weight)
            layer.bias.copy_(bias)
