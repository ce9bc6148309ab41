"""A table's cells and numbers, and the table as plain text, Markdown and LaTeX."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from rich.cells import cell_len

from tdahub.results import escaping
from tdahub.results.escaping import one_line

# The text block of NeurIPS and ICLR is 5.5 in wide. These are in points, at \footnotesize.
_PAPER, _COLUMN_GAP, _CHARACTER, _LONGEST_NAME = 397, 5, 4.5, 110
_TINY = 0.71  # the width of \tiny text, as a share of that
_LINES = 48  # of a table that fit under its caption, on a page 9 in high


@dataclass(frozen=True)
class Cell:
    """Text, or a value with perhaps its 95 % interval and its rank."""

    text: str = ""
    value: float | None = None
    interval: tuple[float, float] | None = None
    rank: int | None = None
    strong: bool = False  # a value of the first rank, or a new method's name among stored ones
    tiny: bool = False  # its whole column would round to nothing at three decimals
    decimals: int = 3
    spans: bool = False  # this is the second cell of its row, and the last

    @property
    def value_text(self) -> str:
        if self.value is None:
            return ""
        return number(self.value, self.tiny, self.decimals) + (
            f" #{self.rank}" if self.rank else ""
        )

    @property
    def interval_text(self) -> str:
        ends = [number(end, self.tiny, self.decimals) for end in self.interval or ()]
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
    caption: Sequence[str] = ()  # the notes that a reader of a paper needs


def number(value: float, tiny: bool = False, decimals: int = 3) -> str:
    """That many `decimals`, unless that would hide a small value or pad a large one."""
    if (tiny and value) or abs(value) >= 1e15:
        return f"{value:.2e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.{decimals}f}"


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
        return [one_line(cell.text) + " ←" * cell.strong]
    if not stacked:
        return [f"{cell.value_text:>{digits}} {cell.interval_text}".rstrip()]
    if cell.interval is None:
        return [cell.value_text]
    is_long = cell.decimals > 2 and not cell.tiny
    return [cell.value_text, _short(cell.interval) if is_long else cell.interval_text]


def _short(interval: tuple[float, float]) -> str:
    """Two decimals, rounded outwards so that the interval never looks tighter than it is."""
    low, high = (round(100 * end, 6) for end in interval)
    ends = (f"{end / 100:.2f}".removesuffix(".00") for end in (math.floor(low), math.ceil(high)))
    return "[{},{}]".format(*ends).replace("[0.", "[.").replace(",0.", ",.").replace("-0.", "-.")


def _blocks(widths: Sequence[float], gap: int, width: int) -> list[list[int]]:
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
    """A booktabs ``table`` for a page 5.5 in wide. The notes that its caption lacks are comments.

    Where one line a row is too wide, intervals go under their values. Further columns and further
    rows go in a further table, since one float cannot break across pages.
    """
    table = _without_constants(table)
    if len(_latex_blocks(table)) > 1:
        table = replace(table, stacked=True)
    lines: list[str] = []
    most = _LINES // 2 if table.stacked else _LINES
    for columns, start in product(_latex_blocks(table), range(0, len(table.rows) or 1, most)):
        part = replace(table, rows=table.rows[start : start + most])
        caption = [f"{table.title}, continued."] if lines else [f"{table.title}.", *table.caption]
        lines += [
            r"\begin{table}",
            rf"\caption{{{escaping.latex(' '.join(caption))}}}",
            rf"\smallskip\centering\footnotesize\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2}pt}}",
            *_tabular(part, columns),
            r"\end{table}",
        ]
    lines += [f"% {escaping.latex(note)}" for note in table.notes if note not in table.caption]
    return "\n".join(lines) + "\n"


def _without_constants(table: Layout) -> Layout:
    """Move to the caption each column that has the same value in every row, unless it is ranked."""
    full = [row for row in table.rows if not row[-1].spans]
    constant = {
        column: first
        for column, (first, *others) in enumerate(zip(*full, strict=True))
        if column > 1 and set(others) == {first} and first.value is not None and not first.rank
    }
    facts = [
        f"For every method, {table.header[column]} is {cell.value_text} {cell.interval_text}"
        for column, cell in constant.items()
    ]
    return replace(
        table,
        header=[text for column, text in enumerate(table.header) if column not in constant],
        rows=[[cell for at, cell in enumerate(row) if at not in constant] for row in table.rows],
        caption=[*table.caption, *(f"{fact.rstrip()}." for fact in facts)],
    )


def _points(text: str) -> float:
    """Estimate the width of `text` in Computer Modern, which is wider than Times."""
    wide = sum(char.isupper() or char in "mw%&#@-" for char in text)
    narrow = sum(char in " .,_fijlrst" for char in text)
    return _CHARACTER * (len(text) + 0.8 * wide - 0.3 * narrow)


def _latex_blocks(table: Layout) -> list[list[int]]:
    widths = [_points(heading) for heading in table.header]
    for column, cell in (item for row in table.rows for item in enumerate(row)):
        value = _points(cell.text + cell.value_text)
        interval = _TINY * _points(cell.interval_text)
        if not cell.spans:
            both = max(value, interval) if table.stacked else value + interval
            widths[column] = max(widths[column], both)
    return _blocks([min(widths[0], _LONGEST_NAME), *widths[1:]], _COLUMN_GAP, _PAPER)


def _tabular(table: Layout, columns: list[int]) -> list[str]:
    """Write these `columns`. A refusal stands once, in the block that has the score."""
    wraps = any(_points(row[0].text) > _LONGEST_NAME for row in table.rows)
    names = f"p{{{_LONGEST_NAME}pt}}" if wraps else "l"
    end = r" \\" + r" \addlinespace[2pt]" * table.stacked
    rows = []
    for row in table.rows:
        cells = [_latex_cell(row[at], table.stacked) for at in columns if at < len(row)]
        if wraps:  # A name may have no space to break at.
            cells[0] = r"\raggedright " + cells[0].replace(r"\_", r"\_\allowbreak{}")
        if row[-1].spans:
            if 1 not in columns:
                continue
            cells[1] = rf"\multicolumn{{{len(columns) - 1}}}{{p{{0.6\linewidth}}}}{{{cells[1]}}}"
        rows.append(" & ".join(cells) + end)
    return [
        rf"\begin{{tabular}}{{@{{}}{names}{'l' * (len(columns) - 1)}@{{}}}}",
        r"\toprule",
        " & ".join(escaping.latex(table.header[column]) for column in columns) + r" \\",
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]


def _latex_cell(cell: Cell, stacked: bool) -> str:
    if cell.value is None:
        return escaping.latex(cell.text)
    value, interval = (
        escaping.latex(text.replace("-", "−")) for text in (cell.value_text, cell.interval_text)
    )
    value = rf"\textbf{{{value}}}" if cell.strong else value
    if not interval:
        return value
    if stacked:
        lines = rf"{value}\\[-3pt]{{\tiny {interval}}}"
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{lines}\end{{tabular}}"
    return rf"{value} {{\tiny {interval}}}"
