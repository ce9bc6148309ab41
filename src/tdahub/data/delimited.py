"""CSV, TSV and sheets, as spreadsheets and people write them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from tdahub.config.dataset import DatasetSpec
from tdahub.data.rows import MISSING, Rows
from tdahub.errors import DataError

# Of two that fit, the earlier is the separator, as the later is more usual inside a cell.
SEPARATORS = "\t;|,"
_SAMPLE = 200
_BATCH_CELLS = 500_000
_MAX_CELL = 16 * 1024**2
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
_TOTALS = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_NO_SEPARATOR = "For one text on each line, give `separator: none`."
_Record = tuple[int, list[str]]  # a row's number, as a spreadsheet counts, and its cells
_IsName = Callable[[str], bool]  # whether a column of that name is expected


def read_delimited(lines: list[str], spec: DatasetSpec, is_name: _IsName, spaces: bool) -> Rows:
    """Return the table in `lines`, every cell as text. At a pinch, `spaces` may separate them."""
    if spec.separator == "none":
        return read_cells(([line.removesuffix("\n")] for line in lines), spec, is_name)
    if spaces and lines:  # NumPy writes its header as a comment.
        lines = [lines[0].removeprefix("# "), *lines[1:]]
    limit = csv.field_size_limit(_MAX_CELL)
    try:
        separator = {"tab": "\t", "space": " "}.get(str(spec.separator), spec.separator)
        separator = separator or _separator(lines[:_SAMPLE], is_name, spaces)
        quoting = csv.QUOTE_NONE if separator == "\t" and _is_unquoted(lines) else csv.QUOTE_MINIMAL
        reader = _reader(lines, separator, strict=True, quoting=quoting)
        try:
            return replace(read_cells(reader, spec, is_name), semicolons=separator == ";")
        except csv.Error as error:
            raise DataError(
                f"Cannot read {spec} up to line {reader.line_num}: {error}. Check its quotation "
                f'marks: nothing may follow the closing one, and one inside is "". {_NO_SEPARATOR}'
            ) from None
    finally:
        csv.field_size_limit(limit)


def read_cells(cells: Iterable[list[str]], spec: DatasetSpec, is_name: _IsName) -> Rows:
    records = _filled(cells)
    if not (sample := list(islice(records, _SAMPLE))):
        raise DataError(f"{spec} is empty.")
    body: Iterator[_Record]
    if spec.header is False:
        (first, top), body = sample[0], chain(sample, records)
        width = min(len(top), max(_width(row) for _, row in sample))
        names = [f"column_{k + 1}" for k in range(width)]
    else:
        (first, top), *below = sample = _below_titles(sample)
        names = [" ".join(top[k].split()) or f"Unnamed: {k}" for k in range(_width(top))]
        if not (spec.header or _has_header(sample, is_name)):
            raise DataError(
                f"Is row {first} of {spec}, {names!r:.80}, its header? If so, give `header: true`, "
                "and if it is data, `header: false`. If it is cut wrongly, give the `separator`."
            )
        # Files that were joined have their header again.
        body = (record for record in chain(below, records) if record[1] != top)
    numbers: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in names]
    while batch := list(islice(body, max(_BATCH_CELLS // len(names), _SAMPLE))):
        for number, row in batch:
            if len(row) < len(names) or _width(row) > len(names):
                raise DataError(
                    f"In {spec}, row {number} has {len(row)} cells and row {first} has "
                    f"{len(names)}. Mend the row, or give the `separator`; a cell that holds it "
                    f"needs quotation marks. {_NO_SEPARATOR}"
                )
            numbers.append(number)
        columns = zip(*(row for _, row in batch), strict=False)
        for chunk, column in zip(chunks, columns, strict=False):
            chunk.append(pa.array(column, pa.large_string()))
    table = pa.table([pa.chunked_array(chunk, pa.large_string()) for chunk in chunks], names)
    rows = Rows.of(table, str(spec), describe=lambda row: f"row {numbers[row]}")
    last = table[0][-1].as_py()
    if _TOTALS.fullmatch(last.strip()) and table[0].to_pylist().count(last) == 1:
        raise rows.ends_with_totals()
    return rows


def _reader(lines: list[str], separator: str, **form: Any) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **form)


def _filled(cells: Iterable[list[str]]) -> Iterator[_Record]:
    return (record for record in enumerate(cells, start=1) if any(map(str.strip, record[1])))


def _width(row: list[str]) -> int:
    """Return the number of cells up to the last that holds something."""
    width = len(row)
    while not row[width - 1].strip():
        width -= 1
    return width


def _separator(lines: list[str], is_name: _IsName, spaces: bool) -> str:
    """Of the separators that cut most rows alike, return one that gives a header, and the most."""
    ranks = {}
    for separator in SEPARATORS + " " * spaces:
        sample = list(_filled(_reader(lines, separator)))
        count = max(Counter(len(row) for _, row in sample if len(row) > 1).values(), default=0)
        if count and 2 * count >= len(sample):
            has_header = _has_header(_below_titles(sample), is_name)
            ranks[separator] = separator != " ", has_header, count / len(sample)
    return max(ranks, key=ranks.__getitem__, default=",")


def _is_unquoted(lines: list[str]) -> bool:
    """Say whether each line is a row whose quotation marks are text, as in GLUE's files."""
    if len({line.count("\t") for line in lines if "\t" in line.strip()}) > 1:
        return False
    try:
        rows = _reader(lines, "\t", strict=True) if any('"' in line for line in lines) else ()
        # Two stray marks would make one row of several lines, which each have a row's tabs.
        return any("\n" in cell and "\t" in cell for row in rows for cell in row)
    except csv.Error:
        return True


def _below_titles(sample: list[_Record]) -> list[_Record]:
    """Return the rows from the first that is about as full as the data."""
    widths = Counter(_width(row) for _, row in sample)
    usual = max(widths, key=lambda width: (widths[width], width))
    for index, (_, row) in enumerate(sample):
        filled = sum(bool(cell.strip()) for cell in row)
        if 2 * filled > usual and _width(row) >= usual - (filled > 2):
            return sample[index:]
    return sample


def _has_header(sample: list[_Record], is_name: _IsName) -> bool:
    """Say whether the first row must be names: it has an expected one, or a word above numbers."""
    top, *below = (row for _, row in sample)
    for place, name in enumerate(map(str.strip, top)):
        cells = {row[place].strip() for row in below if place < len(row) and row != top}
        present = [cell for cell in cells if cell.lower() not in MISSING]
        tops_numbers = present and all(map(_NUMBER.fullmatch, present)) and name[:1].isalpha()
        if name not in cells and name.lower() not in MISSING and (tops_numbers or is_name(name)):
            return True
    return False
