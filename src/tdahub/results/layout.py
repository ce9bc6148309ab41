"""A table's cells and numbers, and the table as plain text, Markdown and LaTeX."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.cells import cell_len

from tdahub.results import escaping
from tdahub.results.escaping import one_line


@dataclass(frozen=True)
class Cell:
    """Text, or a value with perhaps its 95 % interval and its rank."""

    text: str = ""
    value: float | None = None
    interval: tuple[float, float] | None = None
    rank: int | None = None
    strong: bool = False
    tiny: bool = False  # its whole column would round to nothing at three decimals
    spans: bool = False  # this is the second cell of its row, and the last

    @property
    def value_text(self) -> str:
        if self.value is None:
            return ""
        return number(self.value, self.tiny) + (f" #{self.rank}" if self.rank else "")

    @property
    def interval_text(self) -> str:
        ends = [number(end, self.tiny) for end in self.interval or ()]
        return f"[{', '.join(ends)}]" if ends else ""


@dataclass(frozen=True)
class Layout:
    """Rows that each start with a name, and the notes that go under them."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]
    stacked: bool = False  # intervals go under their values, to save width
    brief: Sequence[str] = ()  # what a terminal shows in place of the notes


def number(value: float, tiny: bool = False) -> str:
    """Three decimals, unless that would hide a small value or pad a large one."""
    if (tiny and value) or abs(value) >= 1e15:
        return f"{value:.2e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3f}"


def seconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}"


def pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def scaled(rows: list[list[Cell]]) -> list[list[Cell]]:
    """Mark the cells of each column whose values and intervals are all small."""
    largest: dict[int, float] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if cell.value is not None:
                ends = (cell.value, *(cell.interval or ()))
                largest[column] = max(largest.get(column, 0), *map(abs, ends))
    tiny = {column for column, size in largest.items() if 1e-12 < size < 0.005}
    return [[replace(cell, tiny=column in tiny) for column, cell in enumerate(row)] for row in rows]


def to_text(table: Layout, width: int = 100) -> str:
    """Columns that do not fit in `width` continue in a further block; nothing is cut."""
    header = [[one_line(heading)] for heading in table.header]
    digits: dict[int, int] = {}
    for column, cell in (item for row in table.rows for item in enumerate(row)):
        digits[column] = max(digits.get(column, 0), len(cell.value_text))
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
    if cell.value is None:
        return [one_line(cell.text)]
    if not stacked:
        return [f"{cell.value_text:>{digits}} {cell.interval_text}".rstrip()]
    if cell.interval is None:
        return [cell.value_text]
    return [cell.value_text, cell.interval_text if cell.tiny else _short(cell.interval)]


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


def to_markdown(table: Layout) -> str:
    """A pipe table, with its notes as a list below."""
    width = len(table.header)
    rows = [[escaping.markdown(heading) for heading in table.header], ["---"] * width]
    for row in table.rows:
        rows.append(
            [_markdown_cell(cell, table.stacked) for cell in row] + [""] * (width - len(row))
        )
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", *(f"- {escaping.markdown(note)}" for note in table.notes), ""])


def _markdown_cell(cell: Cell, stacked: bool) -> str:
    if cell.value is None:
        return escaping.markdown(cell.text)
    value = f"**{cell.value_text}**" if cell.strong else cell.value_text
    return ("<br>" if stacked else " ").join(filter(None, [value, cell.interval_text]))


def to_latex(table: Layout) -> str:
    """A booktabs ``tabular``. The notes follow as comments, for whoever writes the caption."""
    width = len(table.header)
    end = r" \\" + r" \addlinespace[2pt]" * table.stacked
    rows = [" & ".join(_latex_cell(cell, table) for cell in row) + end for row in table.rows]
    lines = [
        rf"\begin{{tabular}}{{{'l' * width}}}",
        r"\toprule",
        " & ".join(map(escaping.latex, table.header)) + r" \\",
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        *(f"% {escaping.latex(note)}" for note in [table.title, *table.notes]),
    ]
    return "\n".join(lines) + "\n"


def _latex_cell(cell: Cell, table: Layout) -> str:
    if cell.spans:
        text = escaping.latex(cell.text)
        return rf"\multicolumn{{{len(table.header) - 1}}}{{p{{0.6\linewidth}}}}{{{text}}}"
    if cell.value is None:
        return escaping.latex(cell.text)
    value, interval = (
        escaping.latex(text.replace("-", "−")) for text in (cell.value_text, cell.interval_text)
    )
    value = rf"\textbf{{{value}}}" if cell.strong else value
    if not interval:
        return value
    if table.stacked:
        lines = rf"{value}\\[-4pt]{{\tiny {interval}}}"
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{lines}\end{{tabular}}"
    return rf"{value} {{\scriptsize {interval}}}"
