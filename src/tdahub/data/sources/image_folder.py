"""A folder of images, with a subfolder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from tdahub.data.rows import Rows, notice_once
from tdahub.errors import DataError

_IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
)


def read_image_folder(folder: Path) -> Rows:
    """List ``<class>/**/<image>``, or the images of a folder that has no classes."""
    classes = [entry for entry in folder.iterdir() if entry.is_dir() and _is_content(entry.name)]
    files = [file.relative_to(folder) for entry in classes for file in _files_under(entry)]
    images = [file for file in files if file.suffix.lower() in _IMAGE_SUFFIXES]
    loose = [
        Path(entry.name)
        for entry in folder.iterdir()
        if _is_content(entry.name) and entry.suffix.lower() in _IMAGE_SUFFIXES
    ]
    if not (images or loose):
        raise DataError(
            f"{folder} holds no images. Lay it out as <class>/<image>.png, or name a table's file."
        )
    if images and (skipped := sorted({*files, *loose} - {*images})):
        notice_once(
            f"Files in {folder} that are no image of a class are left out: {len(skipped):,}, "
            f"such as {skipped[0]}."
        )
    # macOS spells accents in file names in another way than other systems do.
    paths = sorted(images or loose, key=lambda file: [_composed(part) for part in file.parts])
    columns = {"image": pa.array([os.fsencode(file) for file in paths], pa.binary())}
    if images:
        columns["label"] = pa.array([_composed(file.parts[0]) for file in paths])
    return Rows.of(
        pa.table(columns), str(folder), describe=lambda row: paths[row].as_posix(), folder=folder
    )


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if not _is_content(entry.name):
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from _files_under(entry)
        else:
            yield entry
