"""Attributions made elsewhere: a tensor, an array, a frame or a file, read a block at a time."""

import csv
import io
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from numpy.lib.format import open_memmap
from safetensors import safe_open
from torch import Tensor

from tdahub._progress import notice
from tdahub.errors import MetricError
from tdahub.metrics.blocks import (
    as_float,
    as_matrix,
    as_vector,
    check_shape,
    is_frame,
    is_id_name,
    is_labelled_column,
    split_ids,
)
from tdahub.store import room
from tdahub.store.array_files import UNREADABLE, load_pt

_HEADER_BYTES = 2**16
_MAX_ROWS = 10_000_000
_CAVEATS, _MAX_CAVEATS, _CAVEAT_LENGTH = "tdahub_caveats", 5, 250


@dataclass(frozen=True)
class _Matrix:
    """Attributions of some `shape`; ``read(rows)`` returns those queries' rows."""

    shape: Sequence[int]
    query_ids: Any
    read: Callable[[list[int]], Any]


def given_blocks(
    attributions: Any,
    query_ids: Any,
    wanted: list[int],
    shape: tuple[int, ...],
    runs: Sequence[slice],
) -> Generator[Tensor, None, None]:
    """Yield the rows of the queries `wanted`, in that order, in `runs`. They make up `shape`."""
    passed = query_ids is not None
    split = partial(split_ids, wanted=_as_ids(query_ids) if passed else wanted, passed=passed)
    with _opened(attributions, shape, split) as given:
        ids = _agreed_ids(query_ids, given.query_ids)
        # Self-influence is one row, and may come as the vector that explainers return.
        flat = shape[:-1] == (1,) and tuple(given.shape) in (shape[1:], shape[::-1])
        expected = shape if ids is None else (*shape[:-2], len(ids), shape[-1])
        check_shape(shape if flat else given.shape, expected)
        if ids is None and len(wanted) > 1 and not isinstance(attributions, Tensor | np.ndarray):
            notice("With no query_ids, the rows are taken to be in the order of the queries.")
        rows = list(range(len(wanted))) if ids is None else _rows_of(wanted, ids)
        for run in runs:
            yield as_vector(given.read([]))[None] if flat else as_float(given.read(rows[run]))


def caveats_as_metadata(caveats: Iterable[str]) -> dict[str, str] | None:
    """Return what lets a safetensors file carry the caveats of its attributions."""
    lines = [" ".join(text.split())[:_CAVEAT_LENGTH] for text in dict.fromkeys(caveats)]
    return {_CAVEATS: "\n".join(lines[:_MAX_CAVEATS])} if lines else None


def stored_caveats(source: Any) -> list[str]:
    if not isinstance(source, str | PathLike) or Path(source).suffix.lower() != ".safetensors":
        return []
    with safe_open(Path(source).expanduser(), framework="pt") as file:
        lines = (file.metadata() or {}).get(_CAVEATS, "").splitlines()
    return [line[:_CAVEAT_LENGTH] for line in lines[:_MAX_CAVEATS]]


def _agreed_ids(passed: Any, stored: Any) -> list[int] | None:
    first, second = (None if ids is None else _as_ids(ids) for ids in (passed, stored))
    if first is not None and second is not None and first != second:
        raise MetricError(
            "query_ids differ from those in the file or frame. Leave the argument out."
        )
    return second if first is None else first


def _as_ids(ids: Any) -> list[int]:
    ids = as_matrix(ids)
    listed: list[Any] = ids.tolist() if ids.ndim == 1 else [None]
    if not all(type(i) is int or (type(i) is float and i.is_integer()) for i in listed):
        raise MetricError(
            f"query_ids must be a list of whole numbers, one a row, not {ids.dtype} of shape "
            f"{list(ids.shape)}. Take them from bench.queries().ids. A frame's index, and a "
            "table's extra first column, count as query_ids."
        )
    return [int(i) for i in listed]


def _rows_of(wanted: list[int], ids: list[int]) -> list[int]:
    row_of: dict[int, int] = {}
    for row, query in enumerate(ids):
        if row_of.setdefault(query, row) != row:
            raise MetricError(f"Query {query} is in query_ids twice: rows {row_of[query]}, {row}.")
    if missing := [query for query in wanted if query not in row_of]:
        raise MetricError(
            f"There are no attributions for {len(missing)} of the {len(wanted)} queries, such as "
            f"query {missing[0]}. Give score the max_eval_n, eval_seed and split that made them."
        )
    if len(ids) > len(wanted):
        notice(f"Scoring the {len(wanted)} queries asked for, of the {len(ids)} rows given.")
    return [row_of[query] for query in wanted]


def _take(matrix: Any, rows: list[int]) -> Any:
    return matrix[..., rows, :] if rows else matrix[:]


@contextmanager
def _opened(source: Any, shape: tuple[int, ...], split: Callable[[Any], Any]) -> Iterator[_Matrix]:
    if not isinstance(source, str | PathLike):
        yield _in_memory(source, split)
        return
    path = Path(source).expanduser()
    try:
        match path.suffix.lower():
            case ".safetensors":
                yield _safetensors(path)
            case ".npz":
                with tempfile.TemporaryDirectory(prefix="tdahub-") as folder:
                    yield _npz(path, Path(folder))
            case ".npy":
                yield _Matrix(open_memmap(path, "r").shape, None, partial(_read_npy, path))
            case ".pt" | ".pth":
                yield _pt(path, split)
            case ".csv" | ".tsv":
                yield _in_memory(_read_csv(path, *shape[-2:]), split)
            case _:
                raise MetricError(f"{path} must be a .safetensors, .npz, .npy, .pt or .csv file.")
    except UNREADABLE as error:
        raise MetricError(f"Cannot read attributions from {path}: {error}") from error


def _in_memory(values: Any, split: Callable[[Any], Any], ids: Any = None) -> _Matrix:
    if is_labelled_column(values):
        values = as_vector(values)
    elif is_frame(values):
        values, ids = split(values)
    matrix = as_matrix(values)
    return _Matrix(matrix.shape, ids, partial(_take, matrix))


def _matrix_key(path: Path, keys: Sequence[str]) -> str:
    """Return the name of the attributions, which may be any if there is no doubt."""
    others = [key for key in keys if key != "query_ids"]
    if len(others) == 1:
        return others[0]
    # A misspelt query_ids must not pass for none, as the rows would be matched by position.
    if not {"attributions", "query_ids"} <= set(keys):
        raise MetricError(
            f"{path} must hold one array, or arrays named attributions and query_ids, but holds "
            f"{', '.join(sorted(map(str, keys))[:10]) or 'nothing'}."
        )
    return "attributions"


def _pt(path: Path, split: Callable[[Any], Any]) -> _Matrix:
    saved = load_pt(path)
    if not isinstance(saved, Mapping):
        return _in_memory(saved, split)
    return _in_memory(saved[_matrix_key(path, list(saved))], split, saved.get("query_ids"))


def _check_count(shape: Sequence[int]) -> None:
    if np.prod(shape, dtype=float) > _MAX_ROWS:
        raise ValueError(f"it has more than {_MAX_ROWS:,} query_ids")


# These readers map the file anew for each block, so that the pages read do not stay resident.
def _safetensors(path: Path) -> _Matrix:
    def read(rows: list[int]) -> Tensor:
        with safe_open(path, framework="pt") as file:
            matrix = file.get_slice(key)
            if not rows:
                return matrix[:].clone()
            lead = (slice(None),) * (len(shape) - 2)
            return torch.cat([matrix[*lead, row : row + 1] for row in rows], -2)

    with safe_open(path, framework="pt") as file:
        key = _matrix_key(path, keys := file.keys())
        shape = file.get_slice(key).get_shape()
        ids = None
        if "query_ids" in keys:
            _check_count(file.get_slice("query_ids").get_shape())
            ids = file.get_tensor("query_ids").clone()
    return _Matrix(shape, ids, read)


def _read_npy(path: Path, rows: list[int]) -> np.ndarray:
    return np.array(_take(open_memmap(path, "r"), rows))


def _npz(path: Path, folder: Path) -> _Matrix:
    @cache  # and so only once the shape in its header has been accepted
    def unpacked() -> Path:
        with ZipFile(path) as archive:
            if (size := archive.getinfo(f"{key}.npy").file_size) > room.MAX_BYTES:
                raise ValueError(
                    f"it unpacks to {size:,} bytes, over the limit of {room.MAX_BYTES >> 30} "
                    "GiB. Save it as .safetensors, which is read in place"
                )
            room.check_room(folder, size)
            return Path(archive.extract(f"{key}.npy", folder))

    with ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        key = _matrix_key(path, keys)
        shape, ids = _npy_shape(archive, key), None
        if "query_ids" in keys:
            _check_count(_npy_shape(archive, "query_ids"))
            with archive.open("query_ids.npy") as member:
                ids = np.lib.format.read_array(member, allow_pickle=False)
    return _Matrix(shape, ids, lambda rows: _read_npy(unpacked(), rows))


def _npy_shape(archive: ZipFile, key: str) -> tuple[int, ...]:
    with archive.open(f"{key}.npy") as member:
        header = io.BytesIO(member.read(_HEADER_BYTES))  # whatever length it claims
    if np.lib.format.read_magic(header) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(header)
    size = header.tell() + np.prod(shape, dtype=object) * dtype.itemsize
    if dtype.kind not in "biuf":
        raise ValueError(f"{key} must be real numbers, not {dtype}")
    if archive.getinfo(f"{key}.npy").file_size != size:
        raise ValueError(f"{key} does not have the size of its shape, {list(shape)}")
    return shape


_SEPARATORS = "\t;, "  # of two in a line, the later is the more usual within a cell


def _read_csv(path: Path, n_queries: int, n_train: int) -> Any:
    """Return a DataFrame with a row for each query or, for one query, for each training row.

    The shape that is expected says which rows and columns are labels.
    """
    import pandas as pd

    try:
        first, body = _cells(path)
        width = len(first)
        rows, columns = (n_train, 1) if n_queries == 1 and width <= 2 else (n_queries, n_train)
        numbers = pd.to_numeric(np.array(first, dtype=object), errors="coerce")
        if _is_header(numbers, surplus=len(body) >= rows):
            frame = pd.DataFrame(body, columns=first, copy=False)
        else:
            frame = pd.DataFrame(np.vstack([[float(cell) for cell in first], body]), copy=False)
    except ValueError as error:
        raise ValueError(
            f"{str(error)[:200].rstrip('.')}. Save it as UTF-8 with a plain number in every cell, "
            "below at most one row of labels."
        ) from None
    if width != columns + 1 or any(map(is_id_name, first)):
        return frame
    labels = frame.iloc[:, 0]
    if labels.duplicated().any() or (labels % 1).any():
        raise ValueError("it has one column more than expected, but the first holds no ids")
    return frame.iloc[:, 1:].set_index(labels.to_numpy())


def _cells(path: Path) -> tuple[list[str], np.ndarray]:
    """Return the first row as text, and the others as numbers."""
    with path.open(encoding="utf-8-sig") as file:
        lines = (line.rstrip("\n" + _SEPARATORS) for line in file)
        lines = (line for line in lines if line and not line.startswith("#"))
        if not (line := next(lines, "")):
            raise ValueError("it is empty")
        separator = next((each for each in _SEPARATORS if each in line.lstrip(" ")), ",")
        # Spreadsheets write semicolons where the comma is the decimal mark.
        lines = (x.replace(",", ".") if separator == ";" else x for x in chain([line], lines))
        first = next(csv.reader([next(lines)], delimiter=separator, skipinitialspace=True))
        if not (second := next(lines, "")):
            return first, np.empty((0, len(first)))
        rest = chain([second], lines)
        body = np.loadtxt(rest, delimiter=separator.strip(" ") or None, quotechar='"', ndmin=2)
    if body.shape[1] != len(first):
        raise ValueError(f"its first row has {len(first):,} cells, and the next {body.shape[1]:,}")
    return first, body


def _is_header(row: np.ndarray, *, surplus: bool) -> bool:
    """In `row`, text is NaN. `surplus` says that the table is long enough without it."""
    if np.isnan(row).any():
        return all(cell.is_integer() for cell in row[~np.isnan(row)].tolist())
    # Ranks look like shuffled column numbers, so those count only in a row too many.
    counting = list(range(len(row)))
    return (row.tolist() == counting and len(row) > 2) or (surplus and sorted(row) == counting)
