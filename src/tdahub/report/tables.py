"""Lay scores out as tables, whatever format they are then written in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tdahub.report.records import Entry, Estimate, Scores

ONE_MODEL = "The 95 % intervals hold for this one trained model; another training seed may differ."
_TIES = "Explainers share a rank where their paired difference cannot separate them."
_DIAGNOSTIC = "A diagnostic, never ranked."
_BASELINE = "† A trivial baseline."


@dataclass(frozen=True)
class Cell:
    """Text, or an estimate with perhaps its rank."""

    text: str = ""
    estimate: Estimate | None = None
    rank: int | None = None
    strong: bool = False
    tiny: bool = False  # its whole column would round to nothing at three decimals
    spans: bool = False  # this is the second cell of its row, and the last


@dataclass(frozen=True)
class Table:
    """Rows that each start with a name, and the notes that go under them."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]
    stacked: bool = False  # intervals go under their values, to save width


def number(value: float, tiny: bool = False) -> str:
    """Three decimals, unless that would hide a small value or pad a large one."""
    if (tiny and value) or abs(value) >= 1e15:
        return f"{value:.2e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3f}"


def value_text(cell: Cell) -> str:
    assert cell.estimate is not None
    return number(cell.estimate.value, cell.tiny) + (f" #{cell.rank}" if cell.rank else "")


def interval_text(cell: Cell) -> str:
    if cell.estimate is None or cell.estimate.interval is None:
        return ""
    return "[{}, {}]".format(*(number(end, cell.tiny) for end in cell.estimate.interval))


def provenance(scores: Scores) -> str:
    origin = f"published commit {scores.commit[:12]}" if scores.commit else "local build"
    return f"{scores.sample}; {origin}, fingerprint {scores.fingerprint[:12]}"


def scores_table(scores: Scores) -> Table:
    """Explainers by metrics, on one benchmark."""
    entries, keys = scores.entries, scores.keys
    columns = {
        "rank": [Cell(str(entry.rank or "")) for entry in entries],
        "gap to first": [Cell(estimate=entry.gap) for entry in entries],
        "seconds": [Cell(_seconds(entry.seconds)) for entry in entries],
    }
    # A list, as a metric's key may equal one of the headings above.
    layout = [(key, [_metric_cell(entry, key) for entry in entries]) for key in keys]
    layout[1:1] = [(name, columns[name]) for name in ("rank", "gap to first")]
    layout.append(("seconds", columns["seconds"]))
    layout = [column for column in layout if any(cell != Cell() for cell in column[1])]
    layout = layout or [("score", [Cell()] * len(entries))]
    rows = [
        [_name_cell(entry), Cell(f"refused: {entry.refusal}", spans=True)]
        if entry.refusal is not None
        else [_name_cell(entry), *(cells[row] for _, cells in layout)]
        for row, entry in enumerate(entries)
    ]
    notes = [f"Score: {scores.measure}."] if "score" in keys else []
    notes += [_DIAGNOSTIC] if keys and not scores.ranked else []
    notes += [f"Sample: {provenance(scores)}.", *scores.remarks, *_caveats([scores])]
    return Table(
        scores.bench_id, ["explainer", *(name for name, _ in layout)], _scaled(rows), notes
    )


def overview_table(benchmarks: Sequence[Scores]) -> Table:
    """Explainers by benchmarks: the official score, its rank and its interval."""
    uses = Counter(scores.label for scores in benchmarks)
    labels = [
        (scores.label if uses[scores.label] == 1 else scores.bench_id) + "*" * (not scores.ranked)
        for scores in benchmarks
    ]
    by_name = [{entry.name: entry for entry in scores.entries} for scores in benchmarks]
    everyone = {name: entry for entries in by_name for name, entry in entries.items()}
    everyone |= {e.name: e for scores in benchmarks for e in scores.entries if e.caveats}
    reasons: dict[str, int] = {}
    rows = []
    # No column speaks for the others, so rows are in the order of their names.
    for first in sorted(everyone.values(), key=lambda entry: (entry.baseline, entry.name)):
        row = [_name_cell(first)]
        for entry in (entries.get(first.name, Entry(first.name)) for entries in by_name):
            if entry.refusal is None:
                row.append(Cell(estimate=entry.score, rank=entry.rank, strong=entry.rank == 1))
            else:
                note = reasons.setdefault(
                    f"{entry.name} refused: {entry.refusal}", len(reasons) + 1
                )
                row.append(Cell(f"n/a ({note})"))
        rows.append(row)
    notes = [f"({note}) {reason}" for reason, note in reasons.items()]
    if not all(scores.ranked for scores in benchmarks):
        notes.append(f"* {_DIAGNOSTIC}")
    notes += [*_remarks(benchmarks, labels), *_caveats(benchmarks)]
    notes += [f"{label}: {s.measure}." for label, s in zip(labels, benchmarks, strict=True)]
    sources: dict[str, list[str]] = {}
    for scores in benchmarks:
        origin, pin = (
            ("Published", f"@{scores.commit[:8]}") if scores.commit else ("Built locally", "")
        )
        source = f"{scores.bench_id}{pin} ({scores.fingerprint[:8]}, {scores.sample})"
        sources.setdefault(origin, []).append(source)
    notes += [f"{origin}, with fingerprints: {', '.join(ids)}." for origin, ids in sources.items()]
    title = "Official scores, with their ranks (#) and intervals"
    return Table(title, ["explainer", *labels], _scaled(rows), notes, stacked=True)


def _scaled(rows: list[list[Cell]]) -> list[list[Cell]]:
    """Mark the cells of each column whose values and intervals are all small."""
    largest: dict[int, float] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if cell.estimate:
                ends = (cell.estimate.value, *(cell.estimate.interval or ()))
                largest[column] = max(largest.get(column, 0), *map(abs, ends))
    tiny = {column for column, size in largest.items() if 1e-12 < size < 0.005}
    return [[replace(cell, tiny=column in tiny) for column, cell in enumerate(row)] for row in rows]


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}"


def _name_cell(entry: Entry) -> Cell:
    return Cell(entry.name + " †" * entry.baseline + " ‡" * bool(entry.caveats))


def _metric_cell(entry: Entry, key: str) -> Cell:
    return Cell(estimate=entry.values.get(key), strong=key == "score" and entry.rank == 1)


def _remarks(benchmarks: Sequence[Scores], labels: Sequence[str]) -> list[str]:
    """Give each remark once, and name its columns unless it holds for all."""
    columns: dict[str, list[str]] = {}
    for label, scores in zip(labels, benchmarks, strict=True):
        for remark in scores.remarks:
            columns.setdefault(remark, []).append(label)
    return [
        remark if len(where) == len(labels) else f"{remark[:-1]} (on {', '.join(where)})."
        for remark, where in columns.items()
    ]


def _caveats(benchmarks: Sequence[Scores]) -> list[str]:
    entries = [entry for scores in benchmarks for entry in scores.entries]
    applies = {
        _BASELINE: any(entry.baseline for entry in entries),
        _TIES: any(entry.rank for entry in entries),
        ONE_MODEL: any(value.interval for entry in entries for value in entry.values.values()),
    }
    return [note for note, wanted in applies.items() if wanted]
