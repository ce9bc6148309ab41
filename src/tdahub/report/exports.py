"""Tables as Markdown and LaTeX, and scores as CSV."""

import csv
import io
from collections.abc import Sequence

from tdahub.report import escaping
from tdahub.report.records import Estimate, Scores
from tdahub.report.tables import Cell, Table, interval_text, value_text


def to_markdown(table: Table) -> str:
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
    if cell.estimate is None:
        return escaping.markdown(cell.text)
    value = f"**{value_text(cell)}**" if cell.strong else value_text(cell)
    return ("<br>" if stacked else " ").join(filter(None, [value, interval_text(cell)]))


def to_latex(table: Table) -> str:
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


def _latex_cell(cell: Cell, table: Table) -> str:
    if cell.spans:
        text = escaping.latex(cell.text)
        return rf"\multicolumn{{{len(table.header) - 1}}}{{p{{0.6\linewidth}}}}{{{text}}}"
    if cell.estimate is None:
        return escaping.latex(cell.text)
    value, interval = (
        escaping.latex(text.replace("-", "−")) for text in (value_text(cell), interval_text(cell))
    )
    value = rf"\textbf{{{value}}}" if cell.strong else value
    if not interval:
        return value
    if table.stacked:
        lines = rf"{value}\\[-4pt]{{\tiny {interval}}}"
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{lines}\end{{tabular}}"
    return rf"{value} {{\scriptsize {interval}}}"


def to_csv(benchmarks: Sequence[Scores]) -> str:
    """One row for each explainer on each benchmark, with numbers in full."""
    keys = list(dict.fromkeys(key for scores in benchmarks for key in scores.keys))
    ends = ("", "_low", "_high")
    after = [f"gap_to_first{end}" for end in ends]
    after += [
        "seconds",
        "baseline",
        "refusal",
        "benchmark",
        "task",
        "sample",
        "fingerprint",
        "commit",
        "caveats",
        "setup_seconds",
        "seconds_per_query",
        "models_trained",
        "card_seeds",
        "audit",
    ]
    header = ["explainer", "rank"]
    for key in keys:
        while any(key + end in (*header, *after) for end in ends):
            key = f"metric_{key}"
        header += [key + end for end in ends]
    rows: list[list[object]] = [[*header, *after]]
    for scores in benchmarks:
        source = [scores.bench_id, scores.task, scores.sample, scores.fingerprint, scores.commit]
        for entry in scores.entries:
            values = [*map(entry.values.get, keys), entry.gap]
            numbers = [number for value in values for number in _with_ends(value)]
            rest = [entry.seconds, entry.baseline, entry.refusal]
            caveats = ". ".join(entry.caveats)
            cost = [entry.setup_seconds, entry.seconds_per_query, entry.models]
            audit = scores.audit and ("passed" if scores.audit.passed else "failed")
            row = [entry.name, entry.rank, *numbers, *rest, *source, caveats, *cost]
            rows.append([*row, scores.seeds, audit])
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(
        [escaping.spreadsheet(cell) if isinstance(cell, str) else cell for cell in row]
        for row in rows
    )
    return out.getvalue()


def _with_ends(estimate: Estimate | None) -> tuple[float | None, ...]:
    if estimate is None:
        return None, None, None
    return estimate.value, *(estimate.interval or (None, None))
