"""Columns of numbers, however their source types or spells them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdahub.data.rows import Rows
from tdahub.data.tabular.text_columns import is_missing, is_nested, refuse_missing, strings
from tdahub.errors import DataError

# With units, currency and any grouping too: such a column is refused, and not taken for categories.
_NUMBER_LIKE = (
    r"(?i)^([-+−($€£¥\s]*[.,]?\d[\d.,'’\s\x{a0}\x{202f}]*(e[-+]?\d+)?[-%)$€£\s\x{a0}]*"
    r"|-?\d+[.,]\d+ ?[\pL°/²³]{1,5}|true|false)$"
)
_TYPED = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)


def is_typed(rows: Rows, name: str) -> bool:
    """Say whether the source itself declares the column to be numbers, or lists of them."""
    kind = rows.table.schema.field(name).type
    while hasattr(kind, "value_type") or hasattr(kind, "storage_type"):
        kind = getattr(kind, "storage_type", None) or kind.value_type
    return any(test(kind) for test in _TYPED)


def is_numeric(rows: Rows, name: str) -> bool:
    """Say whether most of a column's values are numbers. The others are then faults."""
    if is_typed(rows, name) or is_nested(rows, name):
        return is_typed(rows, name)
    cells = strings(rows, name)
    if _plain(cells) is not None:
        return True
    present = ~is_missing(cells)
    return 2 * int((_matches(cells, _NUMBER_LIKE) & present).sum()) > present.sum()


def read_numbers(
    rows: Rows, names: Sequence[str], decimal: str | None = None
) -> dict[str, np.ndarray]:
    """Return each column as float64 ``[N, ...]``."""
    values = {name: _typed(rows, name) for name in names if is_typed(rows, name)}
    texts = {name: strings(rows, name) for name in names if name not in values}
    plain = {name: None if decimal == "," else _plain(cells) for name, cells in texts.items()}
    if rows.semicolons or any(column is None for column in plain.values()):
        decimal = decimal or _decimal_mark(rows, texts)
        plain = {name: _spelt(rows, name, cells, decimal) for name, cells in texts.items()}
    values |= {name: column for name, column in plain.items() if column is not None}
    for name, column in values.items():
        fits = np.abs(column.reshape(len(rows), -1)) <= np.finfo(np.float32).max
        if not fits.all():
            raise DataError(
                f"{rows.origin} has NaN, infinity or a number too large for float32 for {name!r} "
                f"in {rows.where(~fits.all(1))}. Mend or remove those rows."
            )
    return values


def _typed(rows: Rows, name: str) -> np.ndarray:
    cells = rows.cells(name)
    refuse_missing(rows, name, cells.is_null().to_numpy())
    if pa.types.is_float32(cells.type):
        # By way of its digits, so that 5.1 is the number that it is in a CSV.
        return cells.cast(pa.string()).cast(pa.float64()).to_numpy()
    if not is_nested(rows, name):
        return cells.cast(pa.float64(), safe=False).to_numpy()
    lists = cells.to_pylist()
    try:
        return np.array(lists, dtype=np.float64)
    except (ValueError, TypeError):
        other = np.array([len(cell) != len(lists[0]) for cell in lists])
        place = f", as in {rows.where(other)}" if other.any() else ""
        raise DataError(
            f"The lists of {name!r} in {rows.origin} differ in length{place}."
        ) from None


def _plain(cells: pa.ChunkedArray) -> np.ndarray | None:
    try:
        return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def _matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy()


def _grouping(decimal: str) -> str:
    """Return the pattern of what may stand between thousands."""
    return f"[{',' if decimal == '.' else '.'}'’ \u00a0\u202f]"


def _fits(cells: pa.ChunkedArray, decimal: str) -> np.ndarray:
    mark, group = re.escape(decimal), _grouping(decimal)
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return _matches(cells, rf"(?i)^([-+−]?({whole}({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?|true|false)$")


def _decimal_mark(rows: Rows, texts: dict[str, pa.ChunkedArray]) -> str:
    """Find the mark from the cells that can be read in one way only."""
    proofs: dict[str, str] = {}
    doubt, doubtful = None, "[.,]" if rows.semicolons else ","
    for name, cells in texts.items():
        point, comma = _fits(cells, "."), _fits(cells, ",")
        for mark, only in ((".", point & ~comma), (",", comma & ~point)):
            if only.any() and mark not in proofs:
                proofs[mark] = _example(rows, name, cells, only)
        if not doubt and (either := point & comma & _matches(cells, doubtful)).any():
            doubt = _example(rows, name, cells, either)
    if len(proofs) > 1:
        raise DataError(
            f"{rows.origin} mixes decimal points and commas: {proofs['.']}, and {proofs[',']}. "
            "Use one of the two throughout."
        )
    if doubt and not proofs:
        raise DataError(
            f"In {rows.origin}, the mark in {doubt} may be for decimals or for thousands. "
            'Give the decimal mark: `decimal: ","` or `decimal: "."`.'
        )
    return next(iter(proofs), ".")


def _spelt(rows: Rows, name: str, cells: pa.ChunkedArray, decimal: str) -> np.ndarray:
    refuse_missing(rows, name, is_missing(cells))
    if (bad := ~_fits(cells, decimal)).any():
        raise DataError(
            f"In {rows.origin}, {_example(rows, name, cells, bad)} is not a number. Mend it, "
            "or name the column in `ignore` or `categorical` (--ignore, --categorical for init)."
        )
    cells = pc.replace_substring_regex(pc.utf8_lower(cells), _grouping(decimal), "")
    for old, new in ((",", "."), ("−", "-"), ("true", "1"), ("false", "0")):
        cells = pc.replace_substring(cells, old, new)
    return cells.cast(pa.float64()).to_numpy()


def _example(rows: Rows, name: str, cells: pa.ChunkedArray, mask: np.ndarray) -> str:
    row = int(mask.argmax())
    return f"{cells[row].as_py()!r:.60} for {name!r} in {rows.where(row)}"
