"""Attributions made elsewhere: a tensor, an array, a frame, a file or a folder, in blocks."""

import csv
import math
import tempfile
from collections.abc import Generator, Iterable, Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.lib.format import open_memmap
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from tdahub._progress import notice
from tdahub.benchmarks.evaluate.score_folders import read_score_folder
from tdahub.errors import ConfigError, MetricError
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
from tdahub.store import disk
from tdahub.store.tensors import UNREADABLE, load_pt

_SEPARATORS = "\t;, "  # of two in a line, the later is the more usual within a cell
_ORDERS = (
    "Set query_ids (--query-ids) to 'eval_dataset' if they are that data set's rows in its order, "
    "or to 'queries' if they are in the order of bench.queries() and tdahub export."
)
_MAX_ROWS = 10_000_000
_CAVEATS, _MAX_CAVEATS, _CAVEAT_LENGTH = "tdahub_caveats", 5, 250


def given_blocks(
    attributions: Any,
    query_ids: Any,
    wanted: list[int],
    shape: tuple[int, ...],
    runs: Sequence[slice],
    negate: bool | None = None,
    n_train: int | None = None,
) -> Generator[Tensor, None, None]:
    """Yield the rows of the queries `wanted`, in that order, in `runs`. They make up `shape`.

    Where its columns are tokens, the attributions may have the `n_train` rows in their place.
    """
    passed = query_ids is not None
    if negate not in (None, True, False):
        raise MetricError(f"negate must be True or False, not {negate!r}.")
    with tempfile.TemporaryDirectory(prefix="tdahub-", ignore_cleanup_errors=True) as scratch:
        values, stored_ids = attributions, None
        if isinstance(attributions, str | PathLike):
            if (path := Path(attributions).expanduser()).is_dir():
                values, negate = _read_folder(path, passed, negate)
            else:
                values, stored_ids = _read(path, shape, Path(scratch))
        if isinstance(query_ids, str):
            count = len(values[0] if len(shape) == 3 else values)
            query_ids = {"eval_dataset": range(count), "queries": wanted}.get(query_ids)
            if query_ids is None:
                raise MetricError(f"That is no order of the queries. {_ORDERS}")
        if is_labelled_column(values):
            values = as_vector(values)
        elif is_frame(values):
            values, stored_ids = split_ids(values, _as_ids(query_ids) if passed else wanted, passed)
        matrix, ids = as_matrix(values), _agreed_ids(query_ids, stored_ids)
        if n_train and matrix.shape[-1:] == (n_train,):
            shape = (*shape[:-1], n_train)
        # Self-influence is one row, and may come as the vector that explainers return.
        if shape[:-1] == (1,) and tuple(matrix.shape) in (shape[1:], shape[::-1]):
            matrix = as_vector(matrix)[None]
        check_shape(matrix.shape, shape if ids is None else (*shape[:-2], len(ids), shape[-1]))
        if ids is None and len(wanted) > 1 and not isinstance(attributions, Tensor | np.ndarray):
            notice("With no query_ids, the rows are taken to be in the order of the queries.")
        rows = list(range(len(wanted))) if ids is None else _rows_of(wanted, ids)
        for run in runs:
            block = as_float(matrix[..., rows[run], :])
            yield -block if negate else block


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
    if math.prod(ids.shape) > _MAX_ROWS:
        raise MetricError(f"There are more than {_MAX_ROWS:,} query_ids.")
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


def _read_folder(path: Path, has_ids: bool, negate: bool | None) -> tuple[Tensor, bool]:
    """Return another library's scores and whether to negate them. Ask for what it does not say."""
    try:
        scores, recorded = read_score_folder(path)
    except (*UNREADABLE, ConfigError) as error:
        raise MetricError(f"Cannot read attributions from {path}: {error}") from error
    if scores.ndim > 1 and not has_ids:
        raise MetricError(f"{path} does not record which queries it scores. {_ORDERS}")
    if recorded is None and negate is None:
        raise MetricError(
            f"{path} does not record its sign. Give negate=False (--no-negate) if a high score "
            "marks a row that helps the query, as when a kronfluence Task measures a loss or a "
            "negative margin. If it marks a row that harms, give negate=True (--negate)."
        )
    if {recorded, negate} == {True, False}:
        raise MetricError(f"{path} records its sign, and negate={negate} contradicts it.")
    return scores, bool(recorded or negate)


def _read(path: Path, shape: tuple[int, ...], scratch: Path) -> tuple[Any, Any]:
    """Return the attributions of a file, and its query ids or None. Arrays are only mapped."""
    saved: Any
    try:
        match path.suffix.lower():
            case ".safetensors":
                saved = load_file(path)
            case ".npz":
                saved = _unpacked(path, scratch)
            case ".npy":
                saved = open_memmap(path, "r")
            case ".pt" | ".pth":
                saved = load_pt(path)
            case ".csv" | ".tsv":
                saved = _read_csv(path, *shape[-2:])
            case _:
                raise MetricError(
                    f"{path} must be a .safetensors, .npz, .npy, .pt or .csv file, or the folder "
                    "of a finished run of bergson or kronfluence."
                )
    except UNREADABLE as error:
        raise MetricError(f"Cannot read attributions from {path}: {error}") from error
    if not isinstance(saved, Mapping):
        return saved, None
    return saved[_matrix_key(path, list(saved))], saved.get("query_ids")


def _matrix_key(path: Path, keys: Sequence[str]) -> str:
    """Return the name of the attributions, which may be any if there is one array besides ids."""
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


def _unpacked(path: Path, folder: Path) -> dict[str, np.ndarray]:
    """Unpack the attributions and the ids of an ``.npz`` into `folder`, and map them."""
    with ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        names = {key: f"{key}.npy" for key in (_matrix_key(path, keys), "query_ids") if key in keys}
        size = sum(archive.getinfo(name).file_size for name in names.values())
        if size > disk.MAX_BYTES:
            raise ValueError(
                f"it unpacks to {size:,} bytes, over the limit of {disk.MAX_BYTES >> 30} GiB. "
                "Save it as .safetensors, which is read in place"
            )
        disk.check_room(folder, size)
        return {key: open_memmap(archive.extract(name, folder), "r") for key, name in names.items()}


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
