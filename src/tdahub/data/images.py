"""From coded images to bytes ``[N, C, H, W]``."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from PIL.Image import Image
from torch import Tensor

from tdahub._progress import progress
from tdahub.config.dataset import DatasetSpec
from tdahub.data.memory import allocate
from tdahub.data.rows import Rows
from tdahub.errors import DataError

_GREY_MODES = ("1", "L", "LA", "I;16")
_ORIENTATION = 0x0112
_Shape = tuple[int, int, int]


class _Unlike(Exception):
    """An image differs from the first in size or mode."""


def decode_images(rows: Rows, name: str, spec: DatasetSpec, channels: int | None) -> Tensor:
    """Decode a column. Where modes vary it gets `channels`, unless `spec` asks for others."""
    if not spec.is_local:
        # Most of the Hub's images are alike, and then need no survey and are kept as they are.
        size, grey = _header(rows, name, 0, spec)
        with suppress(_Unlike):
            return _decoded(rows, name, (1 if grey else 3, *size), _as_it_is)
    headers = [_header(rows, name, row, spec) for row in range(len(rows))]
    sizes, greys = [size for size, _ in headers], {grey for _, grey in headers}
    # A bundle embeds local images, so it keeps them only as large as the model sees them.
    resize = next((step.size for step in spec.transforms if step.size), None)
    if not resize and (other := next((k for k, s in enumerate(sizes) if s != sizes[0]), 0)):
        raise DataError(
            f"The images of {rows.origin} differ in height and width: {rows.where(0)} is "
            f"{list(sizes[0])} and {rows.where(other)} is {list(sizes[other])}. "
            "Add `transforms: [{resize: [height, width]}]`."
        )
    asked = next((step.channels for step in spec.transforms if step.channels), channels)
    shape = (asked or (1 if all(greys) else 3), *(resize or sizes[0]))
    images = _decoded(rows, name, shape, _as_seen if spec.is_local else lambda image, _: image)
    if not asked and len(greys) > 1 and is_grey(images):
        return images[:, :1].contiguous()
    return images


def _decoded(
    rows: Rows, name: str, shape: _Shape, view: Callable[[Image, _Shape], Image]
) -> Tensor:
    images = allocate([len(rows), *shape], torch.uint8, rows.origin)
    target = images.numpy()
    with progress(f"Decoding {rows.origin}", len(rows)) as advance:
        for row in range(len(rows)):
            with _opened(rows, name, row) as image:
                target[row] = _pixels(view(image, shape), shape)
            advance(1)
    return images


def is_grey(images: Tensor) -> bool:
    return all(bool((image == image[:1]).all()) for image in images)


def image_keys(rows: Rows, name: str) -> list[bytes]:
    """Return what copies of one image file have in common."""
    return [hashlib.sha256(_coded(rows, name, row)).digest() for row in range(len(rows))]


def _coded(rows: Rows, name: str, row: int) -> bytes:
    cell = rows.table[name][int(rows.places[row])].as_py()
    if not (cell and (cell["bytes"] or cell.get("path"))):
        raise DataError(f"{rows.origin} has no value for {name!r} in {rows.where(row)}.")
    if not cell["bytes"] and cell["path"] not in rows.files:
        raise DataError(
            f"{rows.origin} has only a path for {name!r} in {rows.where(row)}, and it leads "
            "to none of its own image files. Store the images' bytes, or use an image folder."
        )
    try:
        return cell["bytes"] or Path(os.fsdecode(cell["path"])).read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {rows.where(row)} of {rows.origin}: {error}.") from error


@contextmanager
def _opened(rows: Rows, name: str, row: int) -> Iterator[Image]:
    try:
        with PIL.Image.open(io.BytesIO(_coded(rows, name, row))) as image:
            yield image
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        cause = "it is no image" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise DataError(
            f"Cannot decode the image in {rows.where(row)} of {rows.origin}: {cause}. "
            "Replace or remove it."
        ) from error


def _header(rows: Rows, name: str, row: int, spec: DatasetSpec) -> tuple[tuple[int, int], bool]:
    """Return an image's height and width, and whether its mode is grey."""
    with _opened(rows, name, row) as image:
        turned = spec.is_local and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        width, height = image.size
        return (width, height) if turned else (height, width), image.mode in _GREY_MODES


def _as_it_is(image: Image, shape: _Shape) -> Image:
    if (1 if image.mode in _GREY_MODES else 3, image.height, image.width) != shape:
        raise _Unlike
    return image


def _as_seen(image: Image, _: _Shape) -> Image:
    """Return an image as a viewer shows it: upright, and on white where it is transparent."""
    PIL.ImageOps.exif_transpose(image, in_place=True)
    if not image.has_transparency_data:
        return image
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA"))


def image_bytes(image: Image) -> Tensor:
    """Return an image that is open already as bytes ``[C, H, W]``."""
    shape = (1 if image.mode in _GREY_MODES else 3, image.height, image.width)
    return torch.tensor(_pixels(image, shape))


def _pixels(image: Image, shape: _Shape) -> np.ndarray:
    channels, height, width = shape
    if image.mode == "I;16":
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode.startswith(("I", "F")):
        raise ValueError(f"its mode, {image.mode}, has no known range")
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = image.resize((width, height), PIL.Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
