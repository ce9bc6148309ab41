"""Columns of text and of categories, and the values that they lack."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdahub.data.rows import Rows
from tdahub.errors import DataError

# As pandas, R, SQL, Excel and the UCI repository write a missing value.
_MISSING = pa.array(["", "na", "n/a", "nan", "null", "<na>", "#n/a", "?"])
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}([.,]0*)?")


def is_nested(rows: Rows, name: str) -> bool:
    """Say whether cells hold lists or records."""
    kind = rows.table.schema.field(name).type
    return pa.types.is_nested(getattr(kind, "storage_type", kind)) or rows.is_image(name)


def strings(rows: Rows, name: str, *, trimmed: bool = True) -> pa.ChunkedArray:
    """Return a column as text without outer white space, in which a missing value is empty."""
    try:
        cells = rows.cells(name).cast(pa.large_string()).fill_null("")
        return pc.utf8_trim_whitespace(cells) if trimmed else cells
    except pa.ArrowException:
        raise DataError(
            f"The column {name!r} of {rows.origin} is {rows.table[name].type}, which is neither "
            "numbers, text nor images. Name the columns to use with `input`."
        ) from None


def is_missing(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(cells), _MISSING.cast(cells.type)).to_numpy()


def refuse_missing(rows: Rows, name: str, missing: np.ndarray, advice: str = "") -> None:
    if missing.any():
        raise DataError(
            f"{rows.origin} has no value for {name!r} in {rows.where(missing)}. "
            f"Fill in what is missing, or remove those rows or that column. {advice}".strip()
        )


def read_categories(rows: Rows, name: str, *, verbatim: bool) -> np.ndarray:
    """Return ``[N]`` strings. Unless `verbatim`, 1.0 is 1, TRUE is true, and NA is missing."""
    cells = strings(rows, name)
    refuse_missing(rows, name, pc.equal(cells, "").to_numpy())
    if not verbatim:
        advice = "If a word such as NA is a value there, list the column under `categorical`."
        refuse_missing(rows, name, is_missing(cells), advice)
    distinct = cells.unique()
    values = [unicodedata.normalize("NFC", value) for value in distinct.to_pylist()]
    values = values if verbatim else [_canonical(value) for value in values]
    column = np.array(values, dtype=object)[pc.index_in(cells, distinct).to_numpy()]
    spellings: dict[str, str] = {}
    for value in () if verbatim else values:
        if (first := spellings.setdefault(_letters(value), value)) != value:
            raise DataError(
                f"{name!r} in {rows.origin} has both {first!r}, in "
                f"{rows.where(int((column == first).argmax()))}, and {value!r}, in "
                f"{rows.where(column == value)}. Spell them alike or, if they do differ, list the "
                "column under `categorical`."
            )
    return column


def _letters(value: str) -> str:
    return "".join(filter(str.isprintable, value.casefold())).rstrip(".")


def _canonical(value: str) -> str:
    value = unicodedata.normalize("NFKC", value)
    if _WHOLE.fullmatch(value):
        return str(int(re.split("[.,]", value)[0]))
    return value.lower() if value.lower() in ("true", "false") else " ".join(value.split())


def whole_number(value: str) -> int | None:
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else None


def in_order(values: np.ndarray) -> list[str]:
    """Return the distinct values: whole numbers by size, then the others by code point."""

    def rank(value: str) -> tuple[bool, int, str]:
        number = whole_number(value)
        return number is None, number or 0, value

    return sorted(set(values), key=rank)
