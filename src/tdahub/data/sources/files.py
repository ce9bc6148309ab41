"""The user's own files, by their format."""

import gzip
import io
import json
import zipfile
import zlib
from contextlib import closing, suppress
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tdahub.config.dataset import FILE_SUFFIXES, TEXT_SUFFIXES
from tdahub.data.rows import Rows, check_width, notice_once
from tdahub.data.sources.delimited import SEPARATORS, read_delimited, read_sheet
from tdahub.data.sources.image_folder import read_image_folder
from tdahub.errors import DataError

MAX_BYTES = 2 * 1024**3
_ENCODINGS = ("utf-8", "windows-1252")
# What the libraries raise for a damaged file. Arrow's errors and XML's are among them.
_DAMAGE = (OSError, EOFError, ValueError, TypeError, KeyError, SyntaxError, RuntimeError)


def read_local(path: Path, header: bool | None = None, *, every_column: bool = False) -> Rows:
    """Read a file or folder. If the model is to get `every_column`, they are counted first."""
    origin, suffix = str(path), Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if path.is_dir():
            return read_image_folder(path)
        if not path.is_file():
            raise DataError(
                f"There is no file or folder {path}. A card's paths start from the card's own "
                "folder, and a Hub data set is named org/name."
            )
        if suffix in TEXT_SUFFIXES:
            lines = _lines(path)
            if "json" in suffix:
                return _json(lines, origin)
            if every_column and lines:
                check_width(max(map(lines[0].count, SEPARATORS)), origin)
            return read_delimited(lines, origin, header, spaces=suffix in (".txt", ".data"))
        if suffix == ".xlsx":
            return read_sheet(_first_sheet(path), origin, header)
        if suffix in (".npy", ".npz"):
            return Rows.of(_arrays(path), origin)
        if suffix == ".parquet":
            with pq.ParquetFile(path) as file:
                return Rows.of(file.read(), origin)
    except DataError:
        raise
    except (*_DAMAGE, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"Cannot read {path} as {suffix or 'a folder'}: {error}.") from error
    formats = ", ".join(known for known in FILE_SUFFIXES if known != ".gz")
    raise DataError(f"Cannot read {path}. Save it as one of {formats}.")


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{path} holds more than the limit of {MAX_BYTES >> 30} GiB. Save it as Parquet."
        )


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _check_bytes(path, sum(member.file_size for member in archive.infolist()))


def _lines(path: Path) -> list[str]:
    from bs4 import UnicodeDammit

    _check_bytes(path, path.stat().st_size)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        content = b"".join(islice(iter(partial(file.read, 2**20), b""), (MAX_BYTES >> 20) + 1))
    _check_bytes(path, len(content))
    # A byte-order mark decides, and else the first of the encodings that fits.
    decoded = UnicodeDammit(content or b"\n", user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if (
        decoded.contains_replacement_characters
        or "\0" in text[:80]
        or (not encoding.startswith(("utf", *_ENCODINGS)))
    ):
        raise DataError(f'{path} is not UTF-8 text. Save it as that (in Excel, "CSV UTF-8").')
    if encoding == "windows-1252":
        notice_once(f"{path} is read as Windows-1252. If it is not that, save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8").readlines()


def _first_sheet(path: Path) -> list[list[str]]:
    import openpyxl

    _check_archive(path)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheet, *others = book.worksheets
        if others:
            notice_once(f"Of the sheets of {path}, only the first is read: {sheet.title!r}.")
        sheet.reset_dimensions()  # Some programs state too few rows.
        return [["" if cell is None else str(cell) for cell in row] for row in sheet.values]


def _arrays(path: Path) -> pa.Table:
    """Make a column of a vector or of images, and one of each of a matrix's columns."""
    if zipfile.is_zipfile(path):
        _check_archive(path)
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"column": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    if len({array.shape[:1] for array in arrays.values()}) != 1:
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        raise DataError(f"The arrays of {path} must have as many rows each, and are {shapes}.")
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.dtype.names:
            columns |= {field: array[field] for field in array.dtype.names}
        elif name.lower() in ("y", "label", "labels", "target", "targets") and _is_one_hot(array):
            columns[name] = array.argmax(1)
        elif array.ndim == 2 and array.shape[1] > 1:
            columns |= {f"{name}_{k}": column for k, column in enumerate(array.T, start=1)}
        else:
            columns[name] = array.ravel() if array.ndim == 2 else array
    return pa.table({name: _nested(column) for name, column in columns.items()})


def _is_one_hot(array: np.ndarray) -> bool:
    flags = array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all()
    return bool(flags and (array.sum(1) == 1).all())


def _nested(array: np.ndarray) -> pa.Array:
    flat = pa.array(array.ravel())
    return reduce(pa.FixedSizeListArray.from_arrays, array.shape[:0:-1], flat)


def _json(lines: list[str], origin: str) -> Rows:
    """Read JSON Lines, or one array of objects."""
    numbered = {number: line for number, line in enumerate(lines, start=1) if line.strip()}
    if next(iter(numbered.values()), "").lstrip().startswith("["):
        records = dict(enumerate(_parsed("".join(lines), origin), start=1))
    else:
        records = {k: _parsed(line, f"line {k} of {origin}") for k, line in numbered.items()}
    if other := next((k for k, record in records.items() if not isinstance(record, dict)), 0):
        raise DataError(f'Row {other} of {origin} must be like {{"text": "good", "label": 1}}.')
    columns, numbers = {}, list(records)
    if len(records) == 1 and all(isinstance(cell, dict) for cell in records[numbers[0]].values()):
        raise DataError(
            f'{origin} holds columns, not rows. In pandas, save it with orient="records".'
        )
    for name in dict.fromkeys(name for record in records.values() for name in record):
        cells = [record.get(name) for record in records.values()]
        columns[name] = _lists(cells) or pa.array(map(_as_text, cells), pa.large_string())
    return Rows.of(pa.table(columns), origin, describe=lambda row: f"row {numbers[row]}")


def _parsed(text: str, where: str) -> Any:
    try:
        parsed = json.loads(text)
        if "\\ud" in text.lower():  # Half a surrogate pair is JSON, but no text.
            json.dumps(parsed, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"Cannot read {where} as JSON: {error}. Give one array of objects, or one whole object "
            "on each line."
        ) from None
    return parsed


def _lists(cells: list[Any]) -> pa.Array | None:
    if all(isinstance(cell, list | None) for cell in cells):
        with suppress(pa.ArrowException, OverflowError):  # they hold values of several types
            return pa.array(cells)
    return None


def _as_text(cell: Any) -> str | None:
    """Spell a value as a CSV would, so that both are read by the same rules."""
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell)
