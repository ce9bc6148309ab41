"""The tables of a board, in the words that the page and the terminal share."""

from dataclasses import dataclass
from typing import Any

from tdahub.report.records import Estimate
from tdahub.report.tables import Cell, Table, number

Plain = dict[str, Any]

_KINDS = {
    "sealed": "Ranked against retrained models that are not published, so nobody can fit them.",
    "retrained": "Review retrains on the rows that an entry chose, so there is no truth to fit.",
    "open": "The truth is public, so a score can be had without attributing. Ranked apart.",
    "diagnostic": "A diagnostic, never ranked.",
}
_FLAG = "Flagged: its public score exceeds its sealed score beyond noise."
_TIES = "Entries share a rank where their paired difference cannot separate them."
_INTERVALS = "Intervals are 95 %. Seconds are self-reported."


@dataclass(frozen=True)
class View:
    """One table. A suite has `members`, and each of its rows their scores as ``parts``."""

    anchor: str
    title: str
    kind: str
    rows: list[Plain]
    ceiling: float | None
    notes: list[str]
    members: list[str]

    @property
    def meaning(self) -> str:
        return _KINDS[self.kind]

    @property
    def span(self) -> tuple[float, float]:
        """The range of an axis that shows 0, the ceiling and every interval."""
        ends = [end for row in self.rows for end in row["ci"] or [row["score"] or 0]]
        low, high = min([0, *ends]), max([0, self.ceiling or 0, *ends])
        return low, high if high > low else low + 1


def views(document: Plain) -> list[View]:
    """Return the suites, then the benchmarks; the sealed before the open."""
    benchmarks = document["benchmarks"]
    order = sorted(benchmarks, key=lambda key: list(_KINDS).index(benchmarks[key]["kind"]))
    # A suite of one would repeat its benchmark.
    several = {kind: s for kind, s in document["suites"].items() if len(s["benchmarks"]) > 1}
    suites = [_suite(kind, suite, benchmarks) for kind, suite in several.items()]
    return [*suites, *(_benchmark(key, benchmarks[key]) for key in order)]


def _benchmark(bench_id: str, table: Plain) -> View:
    origin = f"{table['repo_id']} at {table['commit']}" if table["repo_id"] else "A local build"
    shape = " × ".join(f"{size:,}" for size in table["shape"])
    notes = [
        table["summary"],
        f"{origin}, fingerprint {table['fingerprint'][:12]}. Attributions are {shape}, in at most "
        f"{table['max_bytes']:,} bytes.",
    ]
    return _view(f"benchmark-{bench_id}", bench_id, table["kind"], table, table["rows"], notes, [])


def _suite(kind: str, suite: Plain, benchmarks: Plain) -> View:
    members = suite["benchmarks"]
    scores = [{row["name"]: row for row in benchmarks[key]["rows"]} for key in members]
    rows = {row["name"]: row for row in suite["rows"]}
    missing = dict.fromkeys(["rank", "score", "ci", "public_score", "public_ci", "seconds"])
    for name in sorted({name for each in scores for name in each} - rows.keys()):
        found = [each[name] for each in scores if name in each]
        marks = {key: any(row[key] for row in found) for key in ("flagged", "baseline")}
        rows[name] = {"name": name, **missing, **marks}
    with_parts = [
        row | {"parts": [each[name]["score"] if name in each else None for each in scores]}
        for name, row in rows.items()
    ]
    notes = [
        f"The mean score and total seconds over {', '.join(members)}.",
        "An entry that skips one of the suite has no mean and no rank.",
    ]
    return _view(f"{kind}-suite", f"{kind.title()} suite", kind, suite, with_parts, notes, members)


def _view(
    anchor: str,
    title: str,
    kind: str,
    table: Plain,
    rows: list[Plain],
    notes: list[str],
    members: list[str],
) -> View:
    if (ceiling := table["noise_ceiling"]) is not None:
        notes.append(f"Noise ceiling {number(ceiling)}: what a perfect predictor would score.")
    if any(row["flagged"] for row in rows):
        notes.append(_FLAG)
    notes.append(_INTERVALS if kind == "diagnostic" else f"{_TIES} {_INTERVALS}")
    return View(anchor, title, kind, rows, ceiling, notes, members)


def text_table(view: View) -> Table:
    sealed = view.kind == "sealed"
    header = ["entry", "rank", *(["sealed", "public"] if sealed else ["score"]), "seconds"]
    rows = [
        [
            Cell(row["name"] + " (flagged)" * row["flagged"]),
            Cell(str(row["rank"] or "")),
            _estimate(row["score"], row["ci"], "incomplete"),
            *([_estimate(row["public_score"], None, "")] if sealed else []),
            Cell("" if row["seconds"] is None else f"{row['seconds']:,.2f}"),
        ]
        for row in view.rows
    ]
    title = view.title if view.members else f"{view.title} ({view.kind})"
    return Table(title, header, rows, [view.meaning, *view.notes])


def _estimate(value: float | None, ci: list[float] | None, otherwise: str) -> Cell:
    if value is None:
        return Cell(otherwise)
    return Cell(estimate=Estimate(value, (ci[0], ci[1]) if ci else None))
