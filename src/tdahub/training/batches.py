"""The batches of a run. Training alone, in a stack and by the pure step all take these."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tdahub._randomness import derive_seed, permutation
from tdahub.config.training import Augmentation, Training
from tdahub.data.batches import Inputs, to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError

# Tokens that a text model takes at once in float32. Few, so that little is padding and a vocabulary
# fits.
_TOKENS = {"cpu": 384, "cuda": 8192}


class BatchPart(NamedTuple):
    """The `rows` of a batch that run together. The whole batch has `batch_size` rows."""

    rows: Tensor
    inputs: Inputs
    targets: Tensor
    batch_size: int

    def share_of(self, mean_loss: Tensor) -> Tensor:
        """Return what the part's `mean_loss` adds to that of its batch."""
        if len(self.rows) == self.batch_size:
            return mean_loss
        return mean_loss * len(self.rows) / self.batch_size


def epoch_batches(
    data_rows: int, recipe: Training, seeds: Sequence[int], epoch: int, device: torch.device
) -> tuple[Tensor, ...]:
    """Return the rows ``[len(seeds), B]`` of each step of an epoch. Epochs count from 1."""
    orders = torch.stack([permutation(data_rows, seed, "order", epoch) for seed in seeds])
    return orders.to(device).split(recipe.batch_size, dim=1)


def row_groups(
    model: nn.Module,
    data: Examples,
    rows: Tensor,
    device: torch.device,
    size: int | None = None,
    bfloat16: bool = False,
) -> Sequence[Tensor]:
    """Split `rows` into passes of at most `size`. Text goes by length, so as to pad little."""
    if not isinstance(data, TextExamples):
        return rows.split(size) if size else [rows]
    if size:
        return [part for alike in data.by_length(rows, 2**62, model) for part in alike.split(size)]
    tokens = _TOKENS.get(device.type, _TOKENS["cpu"])
    return data.by_length(rows, 2 * tokens if bfloat16 else tokens, model)


def parts_of(
    model: nn.Module,
    data: Examples,
    rows: Tensor,
    recipe: Training,
    changes: torch.Generator,
    device: torch.device,
) -> Iterator[BatchPart]:
    """Yield a batch on `device`, in the parts that the recipe alone decides."""
    for group in row_groups(model, data, rows, device, recipe.micro_batch_size, recipe.bfloat16):
        inputs, targets = data.take(group)
        if recipe.augmentation:
            inputs = augment(inputs, recipe.augmentation, changes)
        yield BatchPart(group.to(device), to_device(inputs, device), targets.to(device), len(rows))


def noise_seed(seed: int) -> int:
    """Return the seed of what a model draws while it trains, such as dropout masks."""
    return derive_seed(seed, "noise")


def resident(data: Examples, device: torch.device) -> Examples:
    """Return `data` on `device`, so that no step waits for a transfer. Text is sent by batch."""
    if device.type == "cpu" or isinstance(data, TextExamples):
        return data
    inputs, labels = data.take(torch.arange(len(data)))
    return Examples(to_device(inputs, device), labels.to(device))


def augment(images: Tensor, augmentation: Augmentation, generator: torch.Generator) -> Tensor:
    """Change each of `images` ``[B, C, H, W]`` on its own. A shift is filled by reflection."""
    shift = augmentation.shift
    if images.ndim != 4 or shift >= min(images.shape[2:]):
        raise ConfigError(
            f"training.augmentation needs images [channels, height, width] larger than its shift "
            f"of {shift}, not inputs of shape {list(images.shape[1:])}."
        )
    count, _, height, width = images.shape
    top, left = torch.randint(2 * shift + 1, (2, count, 1), generator=generator)
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    if augmentation.flip:
        mirrored = torch.rand(count, 1, generator=generator) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = nn.functional.pad(images, (shift,) * 4, mode="reflect")
    crops = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return crops.permute(0, 3, 1, 2).contiguous()
