"""CSV, TSV and sheets, as spreadsheets and people write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple

import pyarrow as pa

from tdahub.data.rows import Rows
from tdahub.errors import DataError

# Of two that fit, the earlier is the separator, as the later is more usual inside a cell.
SEPARATORS = "\t;|,"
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


def read_delimited(
    lines: list[str], origin: str, header: bool | None = None, *, spaces: bool = False
) -> Rows:
    """Return the table in `lines`, every cell as text. `spaces` may separate them, at a pinch."""
    if spaces and lines:  # NumPy writes its header as a comment.
        lines = [lines[0].removeprefix("# "), *lines[1:]]
    limit = csv.field_size_limit(_MAX_CELL)
    try:
        fits = {candidate: _fit(lines[:_SAMPLE], candidate) for candidate in SEPARATORS}
        separator = max(fits, key=fits.__getitem__)
        if not fits[separator]:
            separator = " " if spaces and _fit(lines[:_SAMPLE], " ") else ","
        try:
            rows = _table(_records(lines, separator, origin, strict=True), origin, header)
        except _QuoteError:
            if separator != "\t":
                raise
            # Corpora such as GLUE's have tabs and no quoting: a quotation mark is part of the text.
            rows = _table(_records(lines, "\t", origin, quoting=csv.QUOTE_NONE), origin, header)
        else:
            if separator == "\t" and len(rows) + (header is not False) < len(lines):
                _refuse_joined_rows(_records(lines, separator, origin), origin)
        return replace(rows, semicolons=separator == ";")
    finally:
        csv.field_size_limit(limit)


def read_sheet(cells: list[list[str]], origin: str, header: bool | None) -> Rows:
    width = max(map(len, cells), default=0)
    records = (
        _Record(number, number, row + [""] * (width - len(row)))
        for number, row in enumerate(cells, start=1)
        if any(map(str.strip, row))
    )
    return _table(records, origin, header)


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


def _fit(lines: list[str], separator: str) -> tuple[float, ...]:
    """Rank a separator that gives a table: by whether it has a header, and by its share of rows."""
    sample = list(_records(lines, separator, "")) if any(separator in x for x in lines) else []
    widths = Counter(len(record.cells) for record in sample if len(record.cells) > 1)
    count = max(widths.values(), default=0)
    if not count or 2 * count < len(sample):
        return ()
    return not any(map(_is_number, sample[_header_index(sample)].cells)), count / len(sample)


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


def _doubt(top: _Record, body: list[_Record], origin: str) -> str | None:
    """Say why `top` may be data and no header, or refuse it if it is of no use as a header."""
    names = [cell.strip() for cell in top.cells[: top.width]]
    numbers = [float(name.replace(",", ".")) for name in names if _is_number(name)]
    # Numbers that rise are names: surely so if they count, or are many, as wavelengths are.
    steps = [second - first for first, second in pairwise(numbers)]
    rising = bool(steps) and min(steps) > 0
    named = rising and (len(steps) > 8 or set(steps) == {1})
    votes = 0
    for k in {*range(len(names))[:50], len(names) - 1}:
        cells = [r.cells[k].strip() for r in body if k < len(r.cells) and r.cells != top.cells]
        name, *values = ("0" if _is_number(cell) else cell for cell in (names[k], *cells))
        if name and not (named and name == "0"):
            votes += 1 if name in values else -(2 * len(set(values)) <= len(values))
    doubt = (
        f"{origin} seems to have no header: row {top.row} ({', '.join(names)!r:.60}) looks like "
        "data. If it is, give `header: false` (--no-header for init); if it names the columns, "
        "give `header: true` (--header)."
    )
    if (2 * len(numbers) >= len(names) and not rising) or (
        votes > 0 and len(set(filter(None, names))) < sum(map(bool, names))
    ):
        raise DataError(doubt)
    return doubt if votes > 0 else None


def _table(records: Iterator[_Record], origin: str, header: bool | None) -> Rows:
    sample = list(islice(records, _SAMPLE))
    if not sample:
        raise DataError(f"{origin} is empty.")
    top, doubt = sample[0], None
    body: Iterator[_Record] = chain(sample, records)
    names = [f"column_{k + 1}" for k in range(min(len(top.cells), max(r.width for r in sample)))]
    if header is not False:
        top, *below = sample[_header_index(sample) :]
        doubt = None if header else _doubt(top, below, origin)
        names = [" ".join(top.cells[k].split()) or f"Unnamed: {k}" for k in range(top.width)]
        # Files that were joined have their header again.
        body = (record for record in chain(below, records) if record.cells != top.cells)
    places: list[tuple[int, int]] = []
    chunks: list[list[pa.Array]] = [[] for _ in names]
    while batch := list(islice(body, max(_BATCH_CELLS // len(names), _SAMPLE))):
        for record in batch:
            if len(record.cells) < len(names) or record.width > len(names):
                raise DataError(
                    f"In {origin}, {_place(record.row, record.line)} has {len(record.cells)} cells "
                    f"and row {top.row} has {len(names)}. Mend or remove the row; a cell that "
                    "holds the separator needs quotation marks."
                )
        places += [(record.row, record.line) for record in batch]
        for chunk, cells in zip(chunks, zip_longest(*(r.cells for r in batch)), strict=False):
            chunk.append(pa.array(cells, pa.large_string()))
    table = pa.table([pa.chunked_array(chunk, pa.large_string()) for chunk in chunks], names)
    _refuse_totals(table, origin, places)
    return Rows.of(table, origin, describe=lambda row: _place(*places[row]), doubt=doubt)


def _refuse_totals(table: pa.Table, origin: str, places: list[tuple[int, int]]) -> None:
    last = table[0][-1].as_py() if places else ""
    if _TOTALS.fullmatch(last.strip()) and table[0].to_pylist().count(last) == 1:
        raise DataError(
            f"{origin} ends with a row of totals, {_place(*places[-1])}. Remove it or, if it is "
            "data, move it up."
        )


def _place(row: int, line: int) -> str:
    return f"row {row}" if row == line else f"row {row} (line {line})"
