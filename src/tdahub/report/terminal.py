"""A table as plain text, the same on a terminal and in a pipe."""

import math
import textwrap

from rich.cells import cell_len

from tdahub.report.escaping import one_line
from tdahub.report.tables import Cell, Table, interval_text, value_text


def to_text(table: Table, width: int = 100) -> str:
    """Columns that do not fit in `width` continue in a further block; nothing is cut."""
    header = [[one_line(heading)] for heading in table.header]
    digits: dict[int, int] = {}
    for column, cell in (item for row in table.rows for item in enumerate(row)):
        digits[column] = max(digits.get(column, 0), len(value_text(cell)) if cell.estimate else 0)
    rows = [
        [_lines(cell, table.stacked, digits[column]) for column, cell in enumerate(row)]
        for row in table.rows
    ]
    spans = [row[-1].spans for row in table.rows]
    sized = [header, *(row[:1] if span else row for row, span in zip(rows, spans, strict=True))]
    widths = [
        max(cell_len(line) for row in sized if column < len(row) for line in row[column])
        for column in range(len(header))
    ]
    gap = 1 if table.stacked and sum(widths) + 2 * (len(widths) - 1) > width else 2
    lines = [one_line(table.title)]
    for block, columns in enumerate(_blocks(widths, gap, width)):
        sizes = [widths[column] for column in columns]
        lines += ["", *_row([header[column] for column in columns], sizes, gap)]
        lines += _row([["-" * size] for size in sizes], sizes, gap)
        for row, span in zip(rows, spans, strict=True):
            if not span:
                lines += _row([row[column] for column in columns], sizes, gap)
            elif block == 0:
                reason = textwrap.wrap(row[1][0], max(width - sizes[0] - gap, 40))
                lines += _row([row[0], reason], [sizes[0], 0], gap)
    lines.append("")
    for note in table.brief or table.notes:
        lines += textwrap.wrap(one_line(note), width, subsequent_indent="  ")
    return "\n".join(lines) + "\n"


def _lines(cell: Cell, stacked: bool, digits: int) -> list[str]:
    if cell.estimate is None:
        return [one_line(cell.text)]
    if not stacked:
        return [f"{value_text(cell):>{digits}} {interval_text(cell)}".rstrip()]
    if cell.estimate.interval is None:
        return [value_text(cell)]
    return [value_text(cell), interval_text(cell) if cell.tiny else _short(cell.estimate.interval)]


def _short(interval: tuple[float, float]) -> str:
    """Two decimals, rounded outwards so that the interval never looks tighter than it is."""
    low, high = (round(100 * end, 6) for end in interval)
    ends = (f"{end / 100:.2f}".removesuffix(".00") for end in (math.floor(low), math.ceil(high)))
    return "[{},{}]".format(*ends).replace("[0.", "[.").replace(",0.", ",.").replace("-0.", "-.")


def _blocks(widths: list[int], gap: int, width: int) -> list[list[int]]:
    """Split the columns into runs that fit, each led by the names."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        used = sum(widths[other] + gap for other in blocks[-1])
        if used + widths[column] > width and len(blocks[-1]) > 1:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


def _row(cells: list[list[str]], widths: list[int], gap: int) -> list[str]:
    lines = []
    for line in range(max(map(len, cells))):
        texts = [cell[line] if line < len(cell) else "" for cell in cells]
        padded = (
            text + " " * (size - cell_len(text)) for text, size in zip(texts, widths, strict=True)
        )
        lines.append((" " * gap).join(padded).rstrip())
    return lines
