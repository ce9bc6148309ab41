"""Columns of text and of categories, and the values that they lack."""

import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdahub.data.rows import Rows
from tdahub.errors import DataError

# As pandas, R, SQL, Excel and the UCI repository write a missing value.
_MISSING = pa.array(["", "na", "n/a", "nan", "null", "<na>", "#n/a", "?"], pa.large_string())
FEW_ROWS = 20  # With fewer, any column may well differ in every row.
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}([.,]0*)?")


class MissingValues(DataError):
    """A data set lacks values, and has no `missing` policy that covers them."""


def is_nested(rows: Rows, name: str) -> bool:
    """Say whether cells hold lists or records."""
    kind = rows.table.schema.field(name).type
    return pa.types.is_nested(getattr(kind, "storage_type", kind)) or rows.is_image(name)


def strings(rows: Rows, name: str, *, trimmed: bool = True) -> pa.ChunkedArray:
    """Return a column as text without outer white space, in which a missing value is empty."""
    try:
        cells = rows.cells(name)
        if cells.null_count or cells.type != pa.large_string():
            cells = cells.cast(pa.large_string()).fill_null("")
        return pc.utf8_trim_whitespace(cells) if trimmed else cells
    except pa.ArrowException:
        raise DataError(
            f"The column {name!r} of {rows.origin} is {rows.table[name].type}, which is neither "
            "numbers, text nor images. Name the columns to use with `input`. A label that lists "
            "several classes needs the objective multi_label."
        ) from None


def is_missing(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(cells), _MISSING).to_numpy()


def gaps(rows: Rows, name: str, *, verbatim: bool) -> np.ndarray:
    """Return the rows that lack a value, as a mask. If `verbatim`, a word such as NA is one."""
    if is_nested(rows, name):
        return rows.cells(name).is_null().to_numpy()
    cells = strings(rows, name)
    return pc.equal(cells, "").to_numpy() if verbatim else is_missing(cells)


def refuse_missing(rows: Rows, name: str, missing: np.ndarray, advice: str = "") -> None:
    if missing.any():
        raise MissingValues(
            f"{rows.origin} has no value for {name!r} in {rows.where(missing)}. Mend those rows, "
            f"or give the data set `missing: fill` or `missing: drop`. {advice}".strip()
        )


def read_categories(rows: Rows, name: str, *, verbatim: bool, fill: bool = False) -> np.ndarray:
    """Return ``[N]`` strings, empty where missing. Unless `verbatim`, 1.0 is 1 and TRUE is true."""
    cells, missing = strings(rows, name), gaps(rows, name, verbatim=verbatim)
    if not fill:
        advice = "If a word such as NA is a value there, list the column under `categorical`."
        refuse_missing(rows, name, missing, advice * (not verbatim))
    cells = pc.if_else(missing, "", cells)
    distinct = cells.unique()
    values = [category(value, verbatim=verbatim) for value in distinct.to_pylist()]
    column = np.array(values, dtype=object)[pc.index_in(cells, distinct).to_numpy()]
    if not verbatim:
        require_one_spelling(rows, name, values, lambda value: column == value)
    return column


def category(value: str, *, verbatim: bool) -> str:
    return unicodedata.normalize("NFC", value) if verbatim else _canonical(value)


def require_one_spelling(
    rows: Rows, name: str, values: Iterable[str], having: Callable[[str], np.ndarray]
) -> None:
    """Refuse `values` that differ only in case or a full stop. `having` masks a value's rows."""
    spellings: dict[str, str] = {}
    for value in filter(None, values):
        if (first := spellings.setdefault(_letters(value), value)) != value:
            raise DataError(
                f"{name!r} in {rows.origin} has both {first!r}, in "
                f"{rows.where(int(having(first).argmax()))}, and {value!r}, in "
                f"{rows.where(having(value))}. Spell them alike or, if they do differ, list the "
                "column under `categorical`."
            )


def is_mostly_distinct(distinct: int, count: int, share: float = 0.5) -> bool:
    return count >= FEW_ROWS and distinct > share * count


def _letters(value: str) -> str:
    return "".join(filter(str.isprintable, value.casefold())).rstrip(".")


def _canonical(value: str) -> str:
    value = unicodedata.normalize("NFKC", value)
    if _WHOLE.fullmatch(value):
        return str(int(re.split("[.,]", value)[0]))
    if re.fullmatch(r"-?\d\.\d{18}e\+0\d", value) and float(value).is_integer():  # as of savetxt
        return str(int(float(value)))
    return value.lower() if value.lower() in ("true", "false") else " ".join(value.split())


def whole_number(value: str) -> int | None:
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else None


def in_order(values: np.ndarray) -> list[str]:
    """Return the distinct values: whole numbers by size, then the others by code point."""

    def rank(value: str) -> tuple[bool, int, str]:
        number = whole_number(value)
        return number is None, number or 0, value

    return sorted(set(values), key=rank)
