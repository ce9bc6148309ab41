"""The rows of a user's own file or image folder, by its format."""

import gzip
import io
import json
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tdahub.config.dataset import FILE_SUFFIXES, TEXT_SUFFIXES, DatasetSpec
from tdahub.data.delimited import SEPARATORS, read_cells, read_delimited
from tdahub.data.roles import LABELS, is_usual_name
from tdahub.data.rows import Rows, check_width, notice_once, plain_name
from tdahub.errors import DataError

MAX_BYTES = 2 * 1024**3
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Of those that a file can be, the first counts.
_IMAGES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
}
# What the libraries raise for a damaged file. Arrow's errors and XML's are among them.
_DAMAGE = (OSError, EOFError, ValueError, TypeError, KeyError, SyntaxError, RuntimeError)


def read_local(spec: DatasetSpec, expected: list[str] | None = None) -> Rows:
    """Read a file or folder. `expected` are the columns of the training data."""
    path, origin = Path(spec.source), spec.source
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    names = {*map(plain_name, spec.columns + (expected or []))}

    def is_name(cell: str) -> bool:
        return plain_name(cell) in names or is_usual_name(cell)

    try:
        if path.is_dir():
            return _image_folder(path)
        if not path.is_file():
            raise DataError(
                f"There is no file or folder {path}. A card's paths start from the card's own "
                "folder, and a Hub data set is named org/name."
            )
        if suffix in TEXT_SUFFIXES:
            lines = _lines(path, spec.encoding)
            if "json" in suffix:
                return _json(lines, origin)
            if lines and len(names) < 2 and not spec.input:  # The model would get every column.
                check_width(max(map(lines[0].count, SEPARATORS)), origin)
            return read_delimited(lines, spec, is_name, spaces=suffix in (".txt", ".data"))
        if suffix == ".xlsx":
            return read_cells(_first_sheet(path), spec, is_name)
        if suffix in (".npy", ".npz"):
            return Rows.of(_arrays(path), origin)
        if suffix == ".parquet":
            with pq.ParquetFile(path) as file:
                return Rows.of(file.read(), origin)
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


def _lines(path: Path, encoding: str | None) -> list[str]:
    from charset_normalizer import from_bytes

    _check_bytes(path, path.stat().st_size)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        content = b"".join(islice(iter(partial(file.read, 2**20), b""), (MAX_BYTES >> 20) + 1))
    _check_bytes(path, len(content))
    if not encoding:
        # Unicode counts however odd its text is, and Windows-1252 only if it reads as a language.
        found = from_bytes(content, cp_isolation=_ENCODINGS, threshold=np.inf)
        fitting = (x for x in found if "utf_8" in x.could_be_from_charset or x.bom or x.chaos < 0.1)
        possible = {name for match in fitting for name in match.could_be_from_charset}
        encoding = next((name for name in _ENCODINGS if name in possible), None)
        if encoding == "cp1252":
            notice_once(f"{path} is read as Windows-1252. If it is not that, give its `encoding`.")
    if not encoding or "\0" in content[:80].decode(encoding, "ignore"):
        raise DataError(
            f"{path} is not UTF-8 text, or has NUL characters. Give its `encoding`, such as "
            'windows-1251, or save it as UTF-8 (in Excel, "CSV UTF-8").'
        )
    return io.StringIO(content.decode(encoding).removeprefix("\ufeff"), None).readlines()


def _first_sheet(path: Path) -> list[list[str]]:
    import openpyxl

    _check_archive(path)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheet, *others = book.worksheets
        if others:
            notice_once(f"Of the sheets of {path}, only the first is read: {sheet.title!r}.")
        sheet.reset_dimensions()  # Some programs state too few rows.
        rows = [["" if cell is None else str(cell) for cell in row] for row in sheet.values]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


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
        elif name.lower() in (*LABELS, "targets") and _is_one_hot(array):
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
    numbers = list(records)
    if len(records) == 1 and all(isinstance(cell, dict) for cell in records[numbers[0]].values()):
        raise DataError(
            f'{origin} holds columns, not rows. In pandas, save it with orient="records".'
        )
    return Rows.of_records([*records.values()], origin, describe=lambda row: f"row {numbers[row]}")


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


def _image_folder(folder: Path) -> Rows:
    """List ``<class>/**/<image>``, or the images of a folder that has no classes."""
    files = [file.relative_to(folder) for file in _files_under(folder, follow=True)]
    images = [file for file in files if file.suffix.lower() in _IMAGES]
    if not images:
        raise DataError(
            f"{folder} holds no images. Lay it out as <class>/<image>.png, or name a table's file."
        )
    in_classes = [file for file in images if len(file.parts) > 1]
    skipped = {*images, *(file for file in files if len(file.parts) > 1)} - {*in_classes}
    if in_classes and skipped:
        notice_once(
            f"Files in {folder} that are no image of a class are left out: {len(skipped):,}, "
            f"such as {min(skipped)}."
        )
    paths = sorted(in_classes or images, key=lambda file: [_composed(x) for x in file.parts])
    cells = [os.fsencode(folder / file) for file in paths]
    columns = {"image": pa.array([{"bytes": b"", "path": cell} for cell in cells])}
    if in_classes:
        columns["label"] = pa.array([_composed(file.parts[0]) for file in paths])
    return Rows.of(
        pa.table(columns), str(folder), describe=lambda row: paths[row].as_posix(), files={*cells}
    )


def _composed(name: str) -> str:
    """macOS spells accents in file names in another way than other systems do."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _files_under(folder: Path, *, follow: bool = False) -> Iterator[Path]:
    """Yield the files that are not a system's own. Only a class's folder may be a link."""
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "Thumbs.db", "desktop.ini"):
            continue
        if entry.is_dir() and (follow or not entry.is_symlink()):
            yield from _files_under(entry)
        else:
            yield entry
