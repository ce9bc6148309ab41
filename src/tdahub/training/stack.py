"""Several models of one architecture, computed and trained as one.

A stack maps inputs ``[K, B, ...]``, a batch for each member, or ``[1, B, ...]``, one batch for
all, to logits ``[K, B, C]``. No operation mixes the members.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.models.architectures import MLP, LeNet, Linear
from tdahub.objectives.base import FullObjective, widened
from tdahub.training.batches import epoch_batches, noise_seed, resident
from tdahub.training.devices import repeatable
from tdahub.training.optimization import Optimization
from tdahub.training.precision import Precision
from tdahub.training.predict import check_fit, predict
from tdahub.training.single import converged

# Floats of weights and inputs in one stack. A CPU gains only while a stack fits its caches.
_FLOATS = {"cpu": 2**20, "cuda": 2**27}
_SIZES = {"cpu": (20, 10, 5, 2), "cuda": (100, 50, 20, 10, 5, 2)}
_CPU_LENETS = 8
# What one image fills in LeNet's layers, in multiples of the image.
_LENET_ACTIVATIONS = 16
# Few enough images that a stack of LeNets stays in the cache.
_PREDICTED_ROWS = 64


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
        and not recipe.micro_batch_size  # It says that memory is short.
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
        is_lenet = isinstance(members[0], LeNet)
        self.features = _Convolutions(members) if is_lenet else nn.Identity()
        # Examples as columns suit what the convolutions give, and a batch that all share.
        self._size, self._columns = len(members), is_lenet or not generators
        self.head = nn.Sequential()
        for layers in zip(*(member.children() for member in members), strict=True):
            if isinstance(layers[0], nn.Linear):
                self.head.append((_OnColumns if self._columns else _OnRows)(layers))
            elif isinstance(layers[0], nn.ReLU | nn.GELU) and len(self.head):
                self.head.append(layers[0])
            elif isinstance(layers[0], nn.Dropout) and layers[0].p:
                self.head.append(_Dropouts(layers[0].p, generators))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.features(inputs)
        hidden = hidden.reshape(*hidden.shape[:2], -1)
        if self._columns:
            return self.head(hidden.mT).mT
        return self.head(hidden.expand(self._size, -1, -1))

    @torch.no_grad()
    def write_back(self) -> None:
        """Give each member its trained weights."""
        for module in self.modules():
            if isinstance(module, _OnColumns | _Filters):
                module.write_back()


class _Convolutions(nn.Module):
    """LeNets' lower layers, from images ``[K or 1, B, 1, H, W]`` to ``[K, B, 256]``."""

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self._size = len(members)
        self.first = _Filters([member.conv_1 for member in members])
        self.second = _Filters([member.conv_2 for member in members])
        _, self.activation, self.pooling, *_ = members[0].children()
        # Once glibc has freed a block this large, it no longer hands a step's memory back to the
        # system, which would make the next step fault on every page. The block is never touched.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

    def forward(self, images: Tensor) -> Tensor:
        first, second, size = self.first, self.second, self._size
        if len(images) == 1:  # A convolution of one channel is slower than this product.
            patches = images[0, :, 0].unfold(1, 5, 1).unfold(2, 5, 1).flatten(3)
            maps = F.linear(patches, first.weight.flatten(1), first.bias).movedim(3, 1)
        else:
            maps = images[:, :, 0].transpose(0, 1).contiguous(memory_format=torch.channels_last)
            maps = F.conv2d(maps, first.weight, first.bias, groups=size)
        maps = self._pooled(F.conv2d(self._pooled(maps), second.weight, second.bias, groups=size))
        return maps.reshape(len(maps), size, -1).transpose(0, 1)

    def _pooled(self, maps: Tensor) -> Tensor:
        if isinstance(self.activation, nn.ReLU) and isinstance(self.pooling, nn.MaxPool2d):
            # ReLU commutes with the maximum, and after it has a quarter of the work.
            return self.pooling(maps).relu_()
        # GELU is fast only on a tensor whose axes are in the order of its memory.
        return self.pooling(self.activation(maps.movedim(1, 3)).movedim(3, 1))


class _Filters(nn.Module):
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


class _OnColumns(nn.Module):
    """Linear layers from ``[K or 1, in, B]`` to ``[K, out, B]``."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self._layers = layers
        self.weight = nn.Parameter(torch.stack([self._turned(layer.weight) for layer in layers]))
        self.bias = None
        if layers[0].bias is not None:
            biases = [self._turned(layer.bias[:, None]) for layer in layers]
            self.bias = nn.Parameter(torch.stack(biases))

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.weight @ inputs.squeeze(0)  # on a shared batch, one large product
        return outputs if self.bias is None else outputs + self.bias

    def write_back(self) -> None:
        for member, layer in enumerate(self._layers):
            layer.weight.copy_(self._turned(self.weight[member]))
            if self.bias is not None:
                layer.bias.copy_(self.bias[member].flatten())


class _OnRows(_OnColumns):
    """From ``[K, B, in]`` to ``[K, B, out]``, by weights that neither pass transposes in memory."""

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix.T

    def forward(self, inputs: Tensor) -> Tensor:
        if self.bias is None:
            return inputs.bmm(self.weight)
        return self.bias.baddbmm(inputs, self.weight)


class _Dropouts(nn.Module):
    """On a CPU these are the very masks that `nn.Dropout` draws from the same seed."""

    def __init__(self, share: float, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._share = share
        self._generators = generators

    def forward(self, hidden: Tensor) -> Tensor:
        if not self._generators:
            ones = hidden.new_ones(hidden.mT.shape[1:])
            return hidden * F.dropout(ones, self._share).T
        masks, keep = torch.empty_like(hidden), 1 - self._share
        for mask, generator in zip(masks, self._generators, strict=True):
            mask.bernoulli_(keep, generator=generator)
        return hidden * masks.div_(keep or 1)


def train_stack(
    models: Sequence[nn.Module],
    data: Examples,
    rows: Tensor,
    recipe: Training,
    seeds: Sequence[int],
    *,
    device: str | torch.device = "cpu",
    objective: FullObjective | None = None,
) -> list[bool]:
    """Train `models` in place, and return for each whether it converged.

    Model ``k`` takes the steps of ``train_model`` on the examples ``rows[k]`` under ``seeds[k]``.
    The optimizers work element by element, so one optimizer serves the whole stack.
    """
    device = torch.device(device)
    size, count = rows.shape
    generators = [torch.Generator(device).manual_seed(noise_seed(seed)) for seed in seeds]
    stack = Stack([model.to(device).eval() for model in models], generators)
    objective = objective or check_fit(models[0], data)
    data, rows = resident(data, device), rows.to(device)
    precision = Precision(stack, recipe.bfloat16)
    with repeatable(device), precision.products, torch.enable_grad():
        optimization = Optimization(stack.parameters(), recipe, count)
        untrained = None
        for epoch in range(1, recipe.epochs + 1):
            totals = torch.zeros(size, device=device)
            for places in epoch_batches(count, recipe, seeds, epoch, device):
                batch = rows.gather(1, places)
                inputs, labels = data.take(batch.flatten())
                with precision.forward():
                    outputs = widened(stack(inputs.unflatten(0, batch.shape)))
                losses = objective.stacked_losses(outputs, labels.unflatten(0, batch.shape))
                untrained = losses.detach() if untrained is None else untrained
                optimization.step(losses.sum())
                totals.add_(losses.detach(), alpha=batch.shape[1] / count)
            optimization.end_epoch()
    stack.write_back()
    assert untrained is not None
    return list(map(converged, models, totals.tolist(), untrained.tolist()))


def predict_each(models: Sequence[nn.Module], data: Examples, objective: FullObjective) -> Tensor:
    """Return ``[K, N, ...]``, as `predict` would. Only LeNets gain by running as a stack."""
    if len(models) == 1 or type(models[0]) is not LeNet:
        return torch.stack([predict(model, data, objective) for model in models])
    stack, device = Stack(models, []), next(models[0].parameters()).device
    batches = (data.take(rows)[0] for rows in torch.arange(len(data)).split(_PREDICTED_ROWS))
    with repeatable(device), torch.no_grad():
        return torch.cat([stack(inputs[None].to(device)).cpu() for inputs in batches], 1)
