"""CSV and TSV, as spreadsheets and people write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import pyarrow as pa

from tdahub.data.rows import Rows
from tdahub.errors import DataError

# Of two that fit, the earlier is the separator, as the later is more usual inside a cell.
_SEPARATORS = "\t;|,"
_SAMPLE = 200
_BATCH_CELLS = 500_000
_MAX_CELL = 16 * 1024**2
_TOTALS = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")


class _Record(NamedTuple):
    row: int  # as a spreadsheet counts
    line: int  # as a text editor counts
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last that holds something."""
        width = len(self.cells)
        while not self.cells[width - 1].strip():
            width -= 1
        return width


class _QuoteError(DataError):
    pass


def read_delimited(lines: list[str], origin: str) -> Rows:
    """Return the table in `lines`, every cell as text."""
    limit = csv.field_size_limit(_MAX_CELL)
    try:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(lines, candidate))
        if not _fit(lines, separator)[0]:
            separator = ","
        try:
            rows = _table(_records(lines, separator, origin, strict=True), origin)
        except _QuoteError:
            if separator != "\t":
                raise
            # Corpora such as GLUE's have tabs and no quoting: a quotation mark is part of the text.
            rows = _table(_records(lines, separator, origin, quoting=csv.QUOTE_NONE), origin)
        else:
            if separator == "\t" and len(rows) + 1 < len(lines):
                _refuse_joined_rows(_records(lines, separator, origin), origin)
        return replace(rows, semicolons=separator == ";")
    finally:
        csv.field_size_limit(limit)


def _records(lines: Iterable[str], separator: str, origin: str, **form: int) -> Iterator[_Record]:
    """Yield the rows that are not empty."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **form)  # type: ignore[arg-type]
    line = 1
    try:
        for row, cells in enumerate(reader, start=1):
            if any(map(str.strip, cells)):
                yield _Record(row, line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"Cannot read the row that starts on line {line} of {origin}: {error}. Check its "
            'quotation marks: nothing may follow the closing one, and one inside is doubled ("").'
        ) from None


def _refuse_joined_rows(records: Iterable[_Record], origin: str) -> None:
    """In a file with tabs and no quoting, two stray marks would make one row of several."""
    for record in records:
        lines = [line for line in "\t".join(record.cells).split("\n") if line.strip()]
        if len(lines) > 1 and all(line.count("\t") == len(record.cells) - 1 for line in lines):
            raise DataError(
                f"In {origin}, the quotation mark on line {record.line} joins {len(lines)} lines "
                "that could each be a row. If they are, remove the mark; if they are one row, save "
                "the file with commas."
            )


def _fit(lines: list[str], separator: str) -> tuple[bool, bool, float]:
    """Rank a separator: by whether it gives a table, with a header, and for what share of rows."""
    sample = list(_records(lines[:_SAMPLE], separator, ""))
    widths = Counter(len(record.cells) for record in sample if len(record.cells) > 1)
    count = max(widths.values(), default=0)
    if not count or 2 * count < len(sample):
        return False, False, 0
    named = not any(map(_is_number, sample[_header_index(sample)].cells))
    return True, named, count / len(sample)


def _header_index(sample: list[_Record]) -> int:
    """Find the header below any titles: the first row that is about as full as the data."""
    widths = Counter(record.width for record in sample)
    usual = max(widths, key=lambda width: (widths[width], width))
    for index, record in enumerate(sample):
        filled = sum(bool(cell.strip()) for cell in record.cells)
        if 2 * filled > usual and record.width >= usual - (filled > 2):
            return index
    return 0


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _names(header: _Record, origin: str) -> list[str]:
    names = [" ".join(cell.split()) for cell in header.cells[: header.width]]
    numbers = [float(name.replace(",", ".")) for name in names if _is_number(name)]
    # Numbers that rise, such as 0, 1, 2 or wavelengths, are names.
    rising = len(numbers) > 1 and all(first < second for first, second in pairwise(numbers))
    if 2 * len(numbers) >= len(names) and not rising:
        raise DataError(
            f"{origin} has no header: row {header.row} holds numbers ({', '.join(names):.60}). "
            "Add a first row that names the columns."
        )
    return [name or f"Unnamed: {position}" for position, name in enumerate(names)]


def _table(records: Iterator[_Record], origin: str) -> Rows:
    sample = list(islice(records, _SAMPLE))
    if not sample:
        raise DataError(f"{origin} is empty.")
    header, *batch = sample[_header_index(sample) :]
    names, places = _names(header, origin), list[tuple[int, int]]()
    chunks: list[list[pa.Array]] = [[] for _ in names]
    while batch:
        # Files that were joined have their header again.
        batch = [record for record in batch if record.cells != header.cells]
        for record in batch:
            if len(record.cells) < len(names) or record.width > len(names):
                raise DataError(
                    f"In {origin}, {_place(record.row, record.line)} has {len(record.cells)} cells "
                    f"and the header, in row {header.row}, has {len(names)}. Mend or remove the "
                    "row; a cell that holds the separator needs quotation marks."
                )
        places += [(record.row, record.line) for record in batch]
        for position, chunk in enumerate(chunks):
            chunk.append(pa.array([record.cells[position] for record in batch], pa.string()))
        batch = list(islice(records, max(_BATCH_CELLS // len(names), _SAMPLE)))
    table = pa.table([pa.chunked_array(chunk, pa.string()) for chunk in chunks], names)
    _refuse_totals(table, origin, places)
    return Rows.of(table, origin, lambda row: _place(*places[row]))


def _refuse_totals(table: pa.Table, origin: str, places: list[tuple[int, int]]) -> None:
    last = table[0][-1].as_py() if places else ""
    if _TOTALS.fullmatch(last.strip()) and table[0].to_pylist().count(last) == 1:
        raise DataError(
            f"{origin} ends with a row of totals, {_place(*places[-1])}. Remove it or, if it is "
            "data, move it up."
        )


def _place(row: int, line: int) -> str:
    return f"row {row}" if row == line else f"row {row} (line {line})"
