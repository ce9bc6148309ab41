"""From coded images to bytes ``[N, C, H, W]``."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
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


def decode_images(rows: Rows, name: str, spec: DatasetSpec, channels: int | None) -> Tensor:
    """Decode a column. Where modes vary it gets `channels`, unless `spec` asks for others."""
    if not spec.is_local:
        # Most of the Hub's images are alike, and then need no survey and are kept as they are.
        images = _decoded(rows, name, spec, _header(rows, name, 0, spec), alike=True)
        if len(images):
            return images
    headers = [_header(rows, name, row, spec) for row in range(len(rows))]
    sizes, modes = [shape[1:] for shape in headers], {shape[0] for shape in headers}
    # A bundle embeds local images, so it keeps them only as large as the model sees them.
    resize = next((step.size for step in spec.transforms if step.size), None)
    if not resize and (other := next((k for k, s in enumerate(sizes) if s != sizes[0]), 0)):
        raise DataError(
            f"The images of {rows.origin} differ in height and width: {rows.where(0)} is "
            f"{list(sizes[0])} and {rows.where(other)} is {list(sizes[other])}. "
            "Add `transforms: [{resize: [height, width]}]`."
        )
    asked = next((step.channels for step in spec.transforms if step.channels), channels)
    shape = (asked or max(modes), *(resize or sizes[0]))
    images = _decoded(rows, name, spec, shape, alike=False)
    if not asked and len(modes) > 1 and is_grey(images):
        return images[:, :1].contiguous()
    return images


def _decoded(rows: Rows, name: str, spec: DatasetSpec, shape: _Shape, *, alike: bool) -> Tensor:
    """Return the images in `shape`. If they must be `alike` and one is not, return none."""
    images = allocate([len(rows), *shape], torch.uint8, rows.origin)
    target, is_local = images.numpy(), spec.is_local
    with progress(f"Decoding {rows.origin}", len(rows)) as advance:
        for row in range(len(rows)):
            with _opened(rows, name, row) as image:
                if alike and _shape(image) != shape:
                    return torch.empty(0)
                target[row] = _pixels(_as_seen(image) if is_local else image, shape)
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


def _header(rows: Rows, name: str, row: int, spec: DatasetSpec) -> _Shape:
    """Return the shape of an image as it is shown, without decoding it."""
    with _opened(rows, name, row) as image:
        turned = spec.is_local and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        channels, height, width = _shape(image)
        return (channels, width, height) if turned else (channels, height, width)


def _shape(image: Image) -> _Shape:
    return 1 if image.mode in _GREY_MODES else 3, image.height, image.width


def _as_seen(image: Image) -> Image:
    """Return an image as a viewer shows it: upright, and on white where it is transparent."""
    PIL.ImageOps.exif_transpose(image, in_place=True)
    if not image.has_transparency_data:
        return image
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA"))


def image_bytes(image: Image) -> Tensor:
    """Return an image that is open already as bytes ``[C, H, W]``."""
    return torch.tensor(_pixels(image, _shape(image)))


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
