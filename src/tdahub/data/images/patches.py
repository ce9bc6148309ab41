"""Boxes painted on images."""

import torch
from torch import Tensor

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
    if images.ndim != 4:
        raise ConfigError(
            f"A patch needs images, and the rows of {spec} are {list(images.shape[1:])}."
        )
    channels, height, width = images.shape[1:]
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
