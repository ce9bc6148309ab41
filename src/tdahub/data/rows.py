"""Rows as their source holds them, which know where the user will find them."""

import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tdahub._progress import notice
from tdahub.config.names import suggest
from tdahub.errors import DataError

MAX_WIDTH = 100_000
_SHOWN = 5
# Several data sets of a card may read the same rows.
notice_once = cache(notice)


def _from_zero(row: int) -> str:
    return f"row {row} (counted from 0)"


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows `places` of `table`, in order, which errors call `origin`.

    `describe` names a row of `table`. In an image folder, the column ``image`` holds paths under
    `folder`. Any other path in a cell is followed only to one of the source's own `files`.
    """

    table: pa.Table
    origin: str
    places: np.ndarray
    describe: Callable[[int], str] = _from_zero
    folder: Path | None = None
    files: Collection[str] = ()
    semicolons: bool = False  # between cells, as where the decimal mark is a comma
    doubt: str | None = None  # why the header may be a row of data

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

    def cells(self, name: str) -> pa.ChunkedArray:
        column = self.table[name]
        column = column if len(self) == len(column) else column.take(self.places)
        kind = column.type
        return column.cast(kind.value_type) if pa.types.is_dictionary(kind) else column

    def find(self, name: str) -> str | None:
        """Return the column of that name, in whichever case and spacing the header has it."""
        if self.table.schema.get_field_index(name) >= 0:
            return name
        alike = self._by_plain_name.get(plain_name(name), [])
        return alike[0] if len(alike) == 1 else None

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise DataError(
                f"{self.origin} has no column {name!r}. {suggest(name, self.names):.500} "
                "The card's `input` and `label` name the columns."
            )
        return found

    def is_image(self, name: str) -> bool:
        if self.folder:
            return name == "image"
        kind = self.table.schema.field(name).type
        return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0

    def where(self, rows: int | np.ndarray) -> str:
        """Name a row, or the first few that are true in a mask."""
        found = np.flatnonzero(rows) if isinstance(rows, np.ndarray) else [rows]
        named = ", ".join(self.describe(int(self.places[row])) for row in found[:_SHOWN])
        return named + (f" and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else "")


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def check_width(columns: int, origin: str) -> None:
    if columns > MAX_WIDTH:
        raise DataError(
            f"{origin} gives the model {columns:,} columns, over the limit of {MAX_WIDTH:,}. "
            "Name fewer with `input`."
        )
