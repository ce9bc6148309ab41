"""The user's own files: tables, and folders of images."""

import json
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tdahub._progress import notice
from tdahub.config.dataset import FILE_SUFFIXES
from tdahub.data.rows import Rows
from tdahub.data.sources.delimited import read_delimited
from tdahub.errors import DataError

MAX_TEXT_BYTES = 2 * 1024**3
_IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
)
_notice_once = cache(notice)


def read_local(path: Path) -> Rows:
    try:
        if path.is_dir():
            return _image_folder(path)
        if not path.is_file():
            raise DataError(
                f"There is no file or folder {path}. A card's paths start from the card's own "
                "folder, and a Hub data set is named org/name."
            )
        suffix = path.suffix.lower()
        if suffix not in FILE_SUFFIXES:
            raise DataError(f"Cannot read {path}. Save it as .csv, .tsv, .jsonl or .parquet.")
        if suffix == ".parquet":
            return Rows.of(read_parquet(path), str(path))
        read = read_delimited if suffix in (".csv", ".tsv") else _json_lines
        return read(_lines(path), str(path))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error}.") from error


def read_parquet(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read()
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from error


def _lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise DataError(
            f"{path} is larger than the limit of {MAX_TEXT_BYTES // 1024**3} GiB. "
            "Save it as Parquet."
        )
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.readlines()
    except UnicodeDecodeError:
        raise DataError(
            f'{path} is not UTF-8 text. Save it again as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None


def _json_lines(lines: list[str], origin: str) -> Rows:
    numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]
    records = [_record(lines[number - 1], f"line {number} of {origin}") for number in numbers]
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [record.get(name) for record in records]
        columns[name] = _lists(cells) or pa.array(map(_as_text, cells), pa.large_string())
    return Rows.of(pa.table(columns), origin, lambda row: f"row {numbers[row]}")


def _record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
        if "\\ud" in line.lower():  # Half a surrogate pair is JSON, but no text.
            json.dumps(record, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise DataError(
            f"Cannot read {where} as JSON: {cause}. JSON Lines has one whole object on each line."
        ) from None
    if not isinstance(record, dict):
        raise DataError(f'Expected one row on {where}, such as {{"text": "good", "label": 1}}.')
    return record


def _lists(cells: list[Any]) -> pa.Array | None:
    if all(isinstance(cell, list | None) for cell in cells):
        with suppress(pa.ArrowException, OverflowError):  # they hold values of several types
            return pa.array(cells)
    return None


def _as_text(cell: Any) -> str | None:
    """Spell a value as a CSV would, so that both are read by the same rules."""
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell)


def _image_folder(folder: Path) -> Rows:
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
        _notice_once(
            f"Files in {folder} that are no image of a class are left out: {len(skipped):,}, "
            f"such as {skipped[0]}."
        )
    # macOS spells accents in file names in another way than other systems do.
    paths = sorted(images or loose, key=lambda file: [_composed(part) for part in file.parts])
    columns = {"image": pa.array([os.fsencode(file) for file in paths], pa.binary())}
    if images:
        columns["label"] = pa.array([_composed(file.parts[0]) for file in paths])
    return Rows.of(pa.table(columns), str(folder), lambda row: paths[row].as_posix(), folder)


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
