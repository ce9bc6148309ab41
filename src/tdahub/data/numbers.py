"""Columns of numbers, however their source types or spells them."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdahub.data.rows import Rows, is_missing
from tdahub.errors import DataError

# With units, currency and any grouping too: such a column is refused, and not taken for categories.
_NUMBER_LIKE = (
    r"(?i)^([-+−($€£¥\s]*[.,]?\d[\d.,'’\s\x{a0}\x{202f}]*(e[-+]?\d+)?[-%)$€£\s\x{a0}]*"
    r"|-?\d+[.,]\d+ ?[\pL°/²³]{1,5}|true|false)$"
)
FEW_ROWS = 20  # With fewer, any column may well differ in every row.


def is_mostly_distinct(distinct: int, count: int, share: float = 0.5) -> bool:
    return count >= FEW_ROWS and distinct > share * count


def is_numeric(rows: Rows, name: str) -> bool:
    """Say whether most of a column's values are numbers. The others are then faults."""
    if (typed := rows.is_typed(name)) or rows.is_nested(name):
        return typed
    cells = rows.strings(name)
    if _plain(pc.replace_substring(cells, ",", ".")) is not None:
        return True
    present = cells.filter(~is_missing(cells))
    words = present.filter(~_matches(present, _NUMBER_LIKE))
    # Many different words are no slips: the column holds codes, such as a ticket's.
    return 2 * len(words) < len(present) and not is_mostly_distinct(len(words.unique()), len(words))


def read_numbers(
    rows: Rows, names: Sequence[str], decimal: str | None = None, *, fill: bool = False
) -> dict[str, np.ndarray]:
    """Return each column as float64 ``[N, ...]``. A value that is left to `fill` is NaN."""
    values = {name: _typed(rows, name) for name in names if rows.is_typed(name)}
    texts = [name for name in names if name not in values]
    for name in () if rows.semicolons or decimal == "," else texts:
        if (column := _plain(rows.strings(name))) is None:
            break
        values[name] = column
    if len(values) < len(names):
        values |= zip(texts, _spelt(rows, texts, decimal), strict=True)
    for name, column in values.items():
        if column.ndim == 1 and not fill:
            rows.refuse_missing(name, np.isnan(column))
        large = np.abs(column) > np.finfo(np.float32).max
        if (unfit := large | np.isnan(column) if column.ndim > 1 else large).any():
            raise DataError(
                f"{rows.origin} has NaN, infinity or a number too large for float32 for {name!r} "
                f"in {rows.where(unfit.reshape(len(rows), -1).any(1))}. Mend or remove those rows."
            )
    return values


def _typed(rows: Rows, name: str) -> np.ndarray:
    cells, shape = rows.cells(name), [len(rows)]
    if pa.types.is_float32(cells.type):
        # By way of its digits, so that 5.1 is the number that it is in a CSV.
        cells = cells.cast(pa.string())
    while pa.types.is_fixed_size_list(cells.type) and not cells.null_count:
        cells, shape = pc.list_flatten(cells), [*shape, cells.type.list_size]
    if not pa.types.is_nested(getattr(cells.type, "storage_type", cells.type)):
        return cells.cast(pa.float64(), safe=False).to_numpy().reshape(shape)
    rows.refuse_missing(name, rows.cells(name).is_null().to_numpy())
    lists = rows.cells(name).to_pylist()
    try:
        return np.array(lists, dtype=np.float64)
    except (ValueError, TypeError):
        other = np.array([len(cell) != len(lists[0]) for cell in lists])
        place = f", as in {rows.where(other)}" if other.any() else ""
        raise DataError(
            f"The lists of {name!r} in {rows.origin} differ in length{place}."
        ) from None


def _plain(cells: pa.ChunkedArray) -> np.ndarray | None:
    """Return the numbers, with NaN where one is missing, if all are spelt as in a program."""
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy()
    with suppress(pa.ArrowInvalid):
        return pc.if_else(is_missing(cells), None, cells).cast(pa.float64()).to_numpy()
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


def _spelt(rows: Rows, names: list[str], decimal: str | None) -> np.ndarray:
    """Return ``[len(names), N]``. The decimal mark is found from cells that allow only one."""
    # As one array, since a pattern is compiled anew for each.
    chunks = [chunk for name in names for chunk in rows.strings(name).chunks]
    cells = pa.chunked_array([pa.concat_arrays(chunks)])

    def example(mask: np.ndarray) -> str:
        column, row = divmod(place := int(mask.argmax()), len(rows))
        return f"{cells[place].as_py()!r:.60} for {names[column]!r} in {rows.where(row)}"

    fits = {mark: _fits(cells, mark) for mark in decimal or ".,"}
    if not decimal:
        point, comma = fits["."] & ~fits[","], fits[","] & ~fits["."]
        if point.any() and comma.any():
            raise DataError(
                f"{rows.origin} mixes decimal points and commas: {example(point)}, and "
                f"{example(comma)}. Use one of the two throughout."
            )
        either = fits["."] & _matches(cells, "[.,]" if rows.semicolons else ",")
        if either.any() and not (point | comma).any():
            raise DataError(
                f"In {rows.origin}, the mark in {example(either)} may be for decimals or for "
                'thousands. Give the decimal mark: `decimal: ","` or `decimal: "."`.'
            )
        decimal = "," if comma.any() else "."
    if (bad := ~fits[decimal] & ~(missing := is_missing(cells))).any():
        raise DataError(
            f"In {rows.origin}, {example(bad)} is not a number. Mend it, or name the column in "
            "`ignore` or `categorical` (--ignore, --categorical for init)."
        )
    cells = pc.utf8_lower(pc.if_else(missing, None, cells))
    cells = pc.replace_substring_regex(cells, _grouping(decimal), "")
    for old, new in ((",", "."), ("−", "-"), ("true", "1"), ("false", "0")):
        cells = pc.replace_substring(cells, old, new)
    return cells.cast(pa.float64()).to_numpy().reshape(len(names), -1)
