"""Boxes painted on images."""

import torch
from torch import Tensor, nn

from tdahub.config.dataset import DatasetSpec
from tdahub.data.transforms import normalize
from tdahub.errors import ConfigError


def paint_box(
    images: Tensor,
    rows: Tensor,
    spec: DatasetSpec,
    size: int,
    position: tuple[int, int] | None,
    color: float | tuple[float, float, float],
) -> None:
    """Paint `rows` of prepared `images` in place, with `color` as before normalization."""
    channels, height, width = _shape(images, spec)
    top, left = position or ((height - size) // 2, (width - size) // 2)
    if min(top, left) < 0 or top + size > height or left + size > width:
        raise ConfigError(
            f"A {size}×{size} patch{f' at {list(position)}' if position else ''} does not fit on "
            f"{height}×{width} images. Change task_args.size or task_args.position."
        )
    pixel = torch.tensor(color).reshape(1, -1, 1, 1)
    if pixel.shape[1] > channels:
        raise ConfigError(f"The images of {spec} are grey, so task_args.color must be one number.")
    for step in spec.transforms:
        if step.normalize:
            pixel = normalize(pixel.expand(1, channels, 1, 1), step.normalize, spec)
    images[rows, :, top : top + size, left : left + size] = pixel


def quiet_places(images: Tensor, spec: DatasetSpec, size: int, count: int) -> Tensor:
    """Return the top and left ``[count, 2]`` of the cells of a grid in which `images` vary least.

    There a box hides little, and no image looks as if it had one.
    """
    _, height, width = _shape(images, spec)
    cells = (height // size) * (width // size)
    if count > cells:
        raise ConfigError(
            f"{height}×{width} images have room for {cells} patches of {size}×{size}, and the "
            f"triggers and decoys are {count}. Lower task_args.size, or ask for fewer."
        )
    spread = nn.functional.avg_pool2d(images.var(0, correction=0), size).sum(0)
    quietest = spread.flatten().argsort(stable=True)[:count]
    return size * torch.stack(torch.unravel_index(quietest, spread.shape), 1)


def _shape(images: Tensor, spec: DatasetSpec) -> torch.Size:
    if images.ndim != 4:
        raise ConfigError(
            f"A patch needs images, and the rows of {spec} are {list(images.shape[1:])}."
        )
    return images.shape[1:]
