"""Lay scores out as tables, whatever format they are then written in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from tdahub.report.records import Entry, Estimate, Scores

ONE_MODEL = "The 95 % intervals hold for this one trained model; another training seed may differ."
_SEEDS = (
    "Scores are means over card seeds, and the 95 % intervals include the spread between seeds."
)
_TIES = "Explainers share a rank where their paired difference cannot separate them."
_DIAGNOSTIC = "A diagnostic, never ranked."
_MORE = "The Markdown, LaTeX and HTML tables also give arguments, definitions and fingerprints."
_COSTS = (
    "Seconds are means over the benchmarks that an explainer ran on. Set-up includes one query."
)
_PASSES = "This benchmark passes its audit. {} Those scores are from the audit's own runs."
_FAILS = "This benchmark FAILS its audit. {}"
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
    brief: tuple[str, ...] = ()  # what a terminal shows in place of the notes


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
    }
    # A list, as a metric's key may equal one of the headings above.
    layout = [(key, [_metric_cell(entry, key) for entry in entries]) for key in keys]
    layout[1:1] = [(name, columns[name]) for name in ("rank", "gap to first")]
    layout += _costs([[entry] for entry in entries]).items()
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
    if audit := scores.audit:
        notes.append((_PASSES if audit.passed else _FAILS).format(audit.reason))
    notes += [f"Sample: {provenance(scores)}.", *scores.remarks]
    notes += [*_edges([scores], [scores.label]), *_caveats([scores])]
    return Table(
        scores.bench_id, ["explainer", *(name for name, _ in layout)], _scaled(rows), notes
    )


def overview_table(benchmarks: Sequence[Scores]) -> Table:
    """Explainers by benchmarks: the official score, its rank and its interval."""
    labels = _labels(benchmarks)
    by_name = [{entry.name: entry for entry in scores.entries} for scores in benchmarks]
    entries = [entry for scores in benchmarks for entry in scores.entries]
    # A baseline that applies nowhere gets no row, and one that is refused no note.
    everyone = {e.name: e for e in entries if not e.baseline or e.refusal is None}
    everyone |= {entry.name: entry for entry in entries if entry.caveats}
    # No column speaks for the others, so rows are in the order of their names.
    firsts = sorted(everyone.values(), key=lambda entry: (entry.baseline, entry.name))
    lines = [[column.get(first.name, Entry(first.name)) for column in by_name] for first in firsts]
    reasons: dict[str, int] = {}

    def cell(entry: Entry) -> Cell:
        if entry.refusal is None:
            return Cell(estimate=entry.score, rank=entry.rank, strong=entry.rank == 1)
        if entry.baseline:
            return Cell("n/a")
        note = reasons.setdefault(f"{entry.name} refused: {entry.refusal}", len(reasons) + 1)
        return Cell(f"n/a ({note})")

    costs = _costs(lines) if any(entry.setup_seconds for entry in entries) else {}
    rows = [
        [_name_cell(first), *map(cell, line), *(column[row] for column in costs.values())]
        for row, (first, line) in enumerate(zip(firsts, lines, strict=True))
    ]
    urgent = [f"({note}) {reason}" for reason, note in reasons.items()]
    urgent += [f"* {_DIAGNOSTIC}"] * (not all(scores.ranked for scores in benchmarks))
    urgent += [*_audits(benchmarks, labels), *_edges(benchmarks, labels)]
    remarks = _remarks(benchmarks, labels)
    notes = [*urgent, *remarks, *_caveats(benchmarks)]
    notes += [_COSTS] * bool(costs)
    notes += [f"{label}: {s.measure}." for label, s in zip(labels, benchmarks, strict=True)]
    brief = [*urgent, *(remark for remark in remarks if remark.startswith("‡"))]
    brief += [" ".join(_caveats(benchmarks)), _MORE]
    title = "Official scores, with their ranks (#) and intervals"
    header = ["explainer", *labels, *costs]
    return Table(title, header, _scaled(rows), notes + _sources(benchmarks), True, tuple(brief))


def _labels(benchmarks: Sequence[Scores]) -> list[str]:
    uses = Counter(scores.label for scores in benchmarks)
    return [
        (scores.label if uses[scores.label] == 1 else scores.bench_id) + "*" * (not scores.ranked)
        for scores in benchmarks
    ]


def _costs(lines: Sequence[Sequence[Entry]]) -> dict[str, list[Cell]]:
    """Return the columns of cost, for rows that each have one explainer's entries."""
    fields = {"seconds": "seconds"}
    if any(entry.setup_seconds for line in lines for entry in line):
        fields = {"set-up s": "setup_seconds", "s a query": "seconds_per_query"}
    columns = {
        heading: [Cell(_mean([getattr(entry, name) for entry in line])) for line in lines]
        for heading, name in fields.items()
    }
    most = [max(entry.models for entry in line) for line in lines]
    return columns | ({"models": [Cell(f"{count:,}") for count in most]} if any(most) else {})


def _mean(seconds: Sequence[float | None]) -> str:
    if not (known := [each for each in seconds if each is not None]):
        return ""
    return f"{fmean(known):,.0f}" if fmean(known) >= 10 else f"{fmean(known):.2g}"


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


def _audits(benchmarks: Sequence[Scores], labels: Sequence[str]) -> list[str]:
    audits = {label: s.audit for label, s in zip(labels, benchmarks, strict=True) if s.ranked}
    notes = [f"{k} FAILS its audit. {v.reason}" for k, v in audits.items() if v and not v.passed]
    passed = [label for label, audit in audits.items() if audit and audit.passed]
    if passed:
        which = "every benchmark" if len(passed) == len(labels) else ", ".join(passed)
        notes.append(f"The audit is passed by {which}.")
    return notes


def _edges(benchmarks: Sequence[Scores], labels: Sequence[str]) -> list[str]:
    places: dict[str, list[str]] = {}
    for label, scores in zip(labels, benchmarks, strict=True):
        for entry in scores.entries:
            for argument in entry.at_edge:
                places.setdefault(f"{argument} of {entry.name}", []).append(label)
    found = "; ".join(f"{what} (on {', '.join(where)})" for what, where in sorted(places.items()))
    return [f"Best at the edge of its grid, so a wider one may score more: {found}."] * bool(found)


def _sources(benchmarks: Sequence[Scores]) -> list[str]:
    sources: dict[str, list[str]] = {}
    for scores in benchmarks:
        origin, pin = (
            ("Published", f"@{scores.commit[:8]}") if scores.commit else ("Built locally", "")
        )
        source = f"{scores.bench_id}{pin} ({scores.fingerprint[:8]}, {scores.sample})"
        sources.setdefault(origin, []).append(source)
    return [f"{origin}, with fingerprints: {', '.join(ids)}." for origin, ids in sources.items()]


def _caveats(benchmarks: Sequence[Scores]) -> list[str]:
    entries = [entry for scores in benchmarks for entry in scores.entries]
    applies = {
        _BASELINE: any(entry.baseline for entry in entries),
        _TIES: any(entry.rank for entry in entries),
        _SEEDS if all(scores.seeds > 1 for scores in benchmarks) else ONE_MODEL: any(
            value.interval for entry in entries for value in entry.values.values()
        ),
    }
    return [note for note, wanted in applies.items() if wanted]
