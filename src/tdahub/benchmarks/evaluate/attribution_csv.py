"""Attributions as text. The shape that is expected says which rows and columns are labels."""

import csv
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tdahub.metrics.frames import is_id_name

_SEPARATORS = "\t;, "  # of two in a line, the later is the more usual within a cell


def read_csv(path: Path, n_queries: int, n_train: int) -> Any:
    """Return a DataFrame with a row for each query or, for one query, for each training row."""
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
