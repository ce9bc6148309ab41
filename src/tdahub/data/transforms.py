"""A card's transforms, which are applied as rows are read, and boxes painted on images."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tdahub.config.dataset import DatasetSpec, Normalize
from tdahub.data.memory import allocate, check_size
from tdahub.errors import ConfigError, DataError

_CHUNK_VALUES = 1024**2
# So few rows are transformed at once, since small models would feel the cost in every step.
_SMALL_BYTES = 32 * 1024**2


class Transformed:
    """Rows ``[N, ...]`` that are kept as they were `decoded`, and read as the model's float32."""

    dtype = torch.float32

    def __init__(self, decoded: Tensor, spec: DatasetSpec) -> None:
        self.decoded, self.spec = decoded, spec
        shapes = [list(decoded.shape[1:])]
        for step in (step for step in spec.transforms if not step.normalize):
            if decoded.ndim != 4:
                raise DataError(
                    f"resize and channels need images, and the rows of {spec} are {shapes[0]}."
                )
            channels, *size = shapes[-1]
            shapes.append([step.channels or channels, *(step.size or size)])
        largest = max(shapes, key=math.prod)
        check_size([len(decoded), *largest], self.dtype, str(spec))
        self.shape = torch.Size([len(decoded), *shapes[-1]])
        self._chunk = max(1, _CHUNK_VALUES // max(1, math.prod(largest)))
        self._scales = [_scales(step.normalize, decoded.ndim) for step in spec.transforms]
        self.applied(decoded[:1])  # What does not fit is refused now, not in training.

    def applied(self, rows: Tensor) -> Tensor:
        """Return some of the `decoded` rows as the model reads them, in a new tensor."""
        inputs = rows.float().div_(255) if rows.dtype == torch.uint8 else rows.clone()
        for step, scales in zip(self.spec.transforms, self._scales, strict=True):
            if scales:
                _normalize(inputs, scales, self.spec)
            elif step.size and step.size != inputs.shape[2:]:
                inputs = nn.functional.interpolate(
                    inputs, step.size, mode="bilinear", antialias=True
                )
            elif step.channels == 1 and inputs.shape[1] == 3:
                red, green, blue = inputs.split(1, dim=1)
                inputs = 0.299 * red + 0.587 * green + 0.114 * blue  # ITU-R BT.601
            elif step.channels:
                inputs = inputs.expand(-1, step.channels, -1, -1).contiguous()
        return inputs.contiguous()

    def __iter__(self) -> Iterator[Tensor]:
        """Yield all rows, in chunks."""
        return map(self.applied, self.decoded.split(self._chunk))

    def whole(self) -> Tensor:
        inputs = allocate(self.shape, self.dtype, str(self.spec))
        for target, chunk in zip(inputs.split(self._chunk), self, strict=True):
            target.copy_(chunk)
        return inputs


def transformed(decoded: Tensor, spec: DatasetSpec) -> Tensor | Transformed:
    """Return rows with image bytes scaled to [0, 1], and the card's transforms applied."""
    rows = Transformed(decoded, spec)
    size = rows.shape.numel() * rows.dtype.itemsize
    return rows.whole() if size <= _SMALL_BYTES or size < decoded.nbytes else rows


def _scales(step: Normalize | None, axes: int) -> list[Tensor]:
    """Return the mean and the deviation, shaped to fit the channels of a batch."""
    values = [step.mean, step.std] if step else []
    return [torch.tensor(value).reshape(-1, *[1] * (axes - 2)) for value in values]


def _normalize(inputs: Tensor, scales: list[Tensor], spec: DatasetSpec) -> None:
    mean, std = scales
    if not {len(mean), len(std)} <= {1, inputs.shape[1]}:
        raise DataError(
            f"normalize gives {len(mean)} means and {len(std)} deviations, and {spec} has "
            f"{inputs.shape[1]} channels. Give one value, or one for each channel."
        )
    inputs.sub_(mean).div_(std)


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
    pixel = pixel.expand(1, channels, 1, 1).clone()
    for step in spec.transforms:
        if step.normalize:
            _normalize(pixel, _scales(step.normalize, 4), spec)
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
