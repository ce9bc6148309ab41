"""The convolutions of several LeNets, with their activations and pooling."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, gelu, pad
from torch.nn.grad import conv2d_input, conv2d_weight

# Padding that puts a 5×5 filter in each corner of the 6×6 patch behind one pooled value.
_CORNERS = ((0, 1, 0, 1), (1, 0, 0, 1), (0, 1, 1, 0), (1, 0, 1, 0))


def first_pooled(images: Tensor, weight: Tensor, bias: Tensor, smooth: bool) -> Tensor:
    """Convolve, activate and pool `images` ``[K or 1, B, 1, 28, 28]`` to ``[6, K·B, 12, 12]``.

    It takes the maximum of ReLU or, if `smooth`, the mean of GELU. Each filter is applied in the
    four corners of a patch, which puts the values that are pooled on an axis of their own. Each
    two rows of a patch's pixels are followed by a 1, and the first of these meets the bias.
    """
    pixels = pad(images.flatten(2).mT, (0, 0, 0, 1), value=1)
    corners = torch.stack([pad(weight, corner) for corner in _CORNERS], 1).reshape(-1, 4, 3, 12)
    biases = pad(bias.view(-1, 1, 1, 1), (0, 0, 0, 2)).expand(-1, 4, 3, 1)
    filters = torch.cat([corners, biases], 3).view(-1, 6 * 4, 3 * 13)
    return _PooledProducts.apply(pixels, filters, smooth).flatten(3).movedim(3, 1)


class _PooledProducts(torch.autograd.Function):
    """It works member by member and keeps little, so that the work stays in the cache."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, filters: Tensor, smooth: bool) -> Tensor:
        size, batch = len(filters), pixels.shape[2]
        ctx.pixels, ctx.smooth, ctx.kept = pixels, smooth, []
        pooled, numbers = pixels.new_empty(size, 12, 6, 1, 12 * batch), _numbers(pixels)
        each = zip(
            filters[:, None].expand(-1, 12, -1, -1), _patches(pixels, size), pooled, strict=True
        )
        for own, patches, out in each:
            windows = own.bmm(patches).view(12, 6, 4, -1)
            if smooth:
                torch.sum(gelu(windows), 2, keepdim=True, out=out).div_(4)
                ctx.kept.append(windows)
            else:
                torch.amax(windows, 2, keepdim=True, out=out).relu_()
                if ctx.needs_input_grad[1]:
                    # Which value won, or 0 for none. Masks of booleans would not be vectorised.
                    ctx.kept.append(windows.eq_(out).mul_(numbers).amax(2, keepdim=True))
        return pooled.view(size, 12, 6, 12, batch).permute(2, 1, 3, 0, 4).contiguous()

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[None, Tensor, None]:
        size, batch = slopes.shape[3:]
        spread, numbers = slopes.new_empty(12, 6, 4, 12, batch), _numbers(slopes)
        flat, columns, sums = spread.flatten(3), spread.view(12, 24, -1).mT, []
        each = zip(
            slopes[:, :, None].permute(4, 1, 0, 2, 3, 5),
            _patches(ctx.pixels, size),
            ctx.kept,
            strict=True,
        )
        for own, patches, kept in each:
            if ctx.smooth:
                spread.copy_(own)
                torch.ops.aten.gelu_backward(flat, kept, grad_input=flat)
            else:
                torch.eq(kept, numbers, out=flat)
                spread.mul_(own)
            sums.append(patches.bmm(columns))
        return None, torch.stack(sums).sum(1).mT / (4 if ctx.smooth else 1), None


def _numbers(like: Tensor) -> Tensor:
    return like.new_tensor([[1], [2], [3], [4]])


def _patches(pixels: Tensor, size: int) -> Iterator[Tensor]:
    """Yield each member's patches ``[12, 39, 12·B]``, in one buffer.

    They are copied out across the image only. Down it, they are views that overlap.
    """
    places = torch.arange(784).view(28, 28).unfold(1, 6, 2).mT.reshape(14, 12, 12)
    places = pad(places, (0, 0, 0, 1), value=784).flatten()
    rows = pixels.new_empty(len(places), pixels.shape[2])
    patches = rows.view(14 * 13, -1).unfold(0, 3 * 13, 13).mT
    for member in range(size):
        if member < len(pixels):
            torch.index_select(pixels[member], 0, places, out=rows)
        yield patches


class SwappedConvolution(torch.autograd.Function):
    """Convolves `maps` ``[6, K·B, 12, 12]`` to ``[K·16, B, 8, 8]``.

    With the first two axes swapped, a convolution and its weights' gradient change places: each
    is computed by the other's kernel, which takes the batch for its channels.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, size: int) -> Tensor:
        weight = weight.transpose(0, 1).contiguous(memory_format=torch.channels_last)
        ctx.save_for_backward(maps, weight)
        ctx.size, shape = size, (size * 16, maps.shape[1] // size, 8, 8)
        return conv2d_weight(maps, shape, weight, groups=size)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, Tensor, None]:
        maps, weight = ctx.saved_tensors
        of_maps = conv2d_input(maps.shape, slopes, weight, groups=ctx.size)
        return of_maps, conv2d(maps, slopes, groups=ctx.size).transpose(0, 1), None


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
