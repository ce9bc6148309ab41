"""A table of named columns as its source holds it, which knows where the user finds each row."""

import json
import re
import unicodedata
from ast import literal_eval
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdahub._progress import notice
from tdahub.errors import DataError, suggest

MAX_WIDTH = 100_000
_SHOWN = 5
# As pandas, R, SQL, Excel and the UCI repository write a missing value.
MISSING = ("", "na", "n/a", "nan", "null", "<na>", "#n/a", "?")
_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
_JSON = json.JSONEncoder(
    ensure_ascii=False,
    default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value),
)
# Several data sets of a card may read the same rows.
notice_once = cache(notice)


class MissingValues(DataError):
    """A data set lacks values, and has no `missing` policy that covers them."""


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows `places` of `table`, in order, which errors call `origin`.

    `describe` names a row of `table`. The path in an image's cell is followed only to one of the
    source's own `files`. The cells of `categorical` columns count exactly as they are written.
    """

    table: pa.Table
    origin: str
    places: np.ndarray
    describe: Callable[[int], str] = "row {} (counted from 0)".format
    files: Collection[Any] = ()
    categorical: Collection[str] = ()
    semicolons: bool = False  # between cells, as where the decimal mark is a comma

    @staticmethod
    def of(table: pa.Table, origin: str, **details: Any) -> "Rows":
        first: dict[str, int] = {}
        for position, name in enumerate(table.column_names, start=1):
            if first.setdefault(name, position) != position:
                raise DataError(
                    f"Columns {first[name]} and {position} of {origin} are both called {name!r}. "
                    "Rename one."
                )
        if not len(table):
            raise DataError(f"{origin} has no rows.")
        return Rows(table, origin, np.arange(len(table)), **details)

    @staticmethod
    def of_records(records: Sequence[Mapping[Any, Any]], origin: str, **details: Any) -> "Rows":
        """Return the rows of dicts, from JSON or from Python."""
        names = dict.fromkeys(name for record in records for name in record)
        columns = {str(name): as_column([record.get(name) for record in records]) for name in names}
        return Rows.of(pa.table(columns), origin, **details)

    def __len__(self) -> int:
        return len(self.places)

    @cached_property
    def names(self) -> list[str]:
        return self.table.column_names

    @cached_property
    def _by_plain_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(plain_name(name), []).append(name)
        return found

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return replace(self, places=self.places[rows])

    def find(self, *names: str) -> str | None:
        """Return the first column of these names, in whichever case and spacing it has."""
        for name in names:
            if self.table.schema.get_field_index(name) >= 0:
                return name
            if len(alike := self._by_plain_name.get(plain_name(name), [])) == 1:
                return alike[0]
        return None

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise DataError(
                f"{self.origin} has no column {name!r}. {suggest(name, self.names):.500} "
                "The card's `input` and `label` name the columns."
            )
        return found

    def columns(self, names: str | Sequence[str] | None) -> list[str]:
        """Return the columns that a card's key names."""
        return [self.column(name) for name in ([names] if isinstance(names, str) else names or ())]

    def is_image(self, name: str) -> bool:
        kind = self.table.schema.field(name).type
        return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0

    def is_nested(self, name: str) -> bool:
        """Say whether cells hold lists or records."""
        kind = self.table.schema.field(name).type
        return pa.types.is_nested(getattr(kind, "storage_type", kind))

    def is_typed(self, name: str) -> bool:
        """Say whether the source itself declares the column to be numbers, or lists of them."""
        kind = self.table.schema.field(name).type
        while hasattr(kind, "value_type") or hasattr(kind, "storage_type"):
            kind = getattr(kind, "storage_type", None) or kind.value_type
        return any(test(kind) for test in _NUMBERS)

    def cells(self, name: str) -> pa.ChunkedArray:
        column = self.table[name]
        column = column if len(self) == len(column) else column.take(self.places)
        kind = column.type
        return column.cast(kind.value_type) if pa.types.is_dictionary(kind) else column

    def strings(self, name: str, *, trimmed: bool = True) -> pa.ChunkedArray:
        """Return a column as text without outer white space, in which a missing value is empty."""
        try:
            cells = self.cells(name)
            if cells.null_count or cells.type != pa.large_string():
                cells = cells.cast(pa.large_string()).fill_null("")
            return pc.utf8_trim_whitespace(cells) if trimmed else cells
        except pa.ArrowException:
            raise DataError(
                f"The column {name!r} of {self.origin} is {self.table[name].type}, which is "
                "neither numbers, text nor images. Name the columns to use with `input`. A label "
                "that lists several classes needs the objective multi_label."
            ) from None

    def values(self, name: str) -> list[Any]:
        """Return each cell as the list or record that it holds or spells, or else as its text."""
        if self.is_nested(name):
            cells = self.cells(name)
            return [_as_written(cell, cells.type) for cell in cells.to_pylist()]
        return [_parsed(text) for text in self.strings(name).to_pylist()]

    def gaps(self, name: str, *, text: bool = False) -> np.ndarray:
        """Return the rows that lack a value, as a mask. In `text`, a word such as NA is a value."""
        if self.is_nested(name):
            return self.cells(name).is_null().to_numpy()
        cells, verbatim = self.strings(name), text or name in self.categorical
        return pc.equal(cells, "").to_numpy() if verbatim else is_missing(cells)

    def refuse_missing(self, name: str, missing: np.ndarray, advice: str = "") -> None:
        if missing.any():
            raise MissingValues(
                f"{self.origin} has no value for {name!r} in {self.where(missing)}. Mend those "
                f"rows, or give the data set `missing: fill` or `missing: drop`. {advice}".strip()
            )

    def ends_with_totals(self) -> DataError:
        return DataError(
            f"{self.origin} ends with a row of totals, {self.where(-1)}. Remove it or, if it is "
            "data, move it up."
        )

    def where(self, rows: int | np.ndarray) -> str:
        """Name a row, or the first few that are true in a mask."""
        found = np.unique(self.places[rows]).tolist()
        named = ", ".join(map(self.describe, found[:_SHOWN]))
        return named + (f" and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else "")


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def is_missing(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(cells), pa.array(MISSING, pa.large_string())).to_numpy()


def check_width(columns: int, origin: str) -> None:
    if columns > MAX_WIDTH:
        raise DataError(
            f"{origin} gives the model {columns:,} columns, over the limit of {MAX_WIDTH:,}. "
            "Name fewer with `input`."
        )


def as_column(cells: list[Any]) -> pa.Array:
    """Keep lists of numbers or of strings. Spell all else as a CSV would, for the same reader.

    Records stay JSON, since Arrow would give them all the same keys, in one order and of one type.
    """
    if all(isinstance(cell, list | None) for cell in cells):
        with suppress(pa.ArrowException, OverflowError):  # they hold values of several types
            if "struct" not in str((lists := pa.array(cells)).type):
                return lists
    return pa.array(map(_as_text, cells), pa.large_string())


def _as_text(cell: Any) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    text = _JSON.encode(cell)
    return None if text in ("NaN", '"<NA>"') else text  # as pandas holds an empty cell


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Undo Arrow's typing: a record gets every key that any has, or else is kept as JSON."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        return {k: _as_written(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _parsed(text: str) -> Any:
    """Return the list or record that `text` spells, in JSON or as pandas writes it, or `text`."""
    for parse in (json.loads, literal_eval) if text.startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := parse(text), list | dict) else text
    return text
