"""What a board shows: the reviewed scores that still have their attributions, as plain data."""

from bisect import bisect_left
from typing import Any

from tdahub._progress import notice
from tdahub.leaderboard.storage.formats import FORMAT_VERSION, RANKED_KINDS, Accepted, Pin, Ranking
from tdahub.leaderboard.storage.state import State
from tdahub.report.escaping import one_line

Plain = dict[str, Any]


def standings(state: State) -> Plain:
    """Return the document that the page shows and offers for download."""
    report_withheld(state)
    entries = {entry.submission.name: entry for entry in state.intact.values()}
    pins, ledger = state.board.benchmarks, state.ledger
    benchmarks: Plain = {
        pin.id: pin.model_dump(exclude={"id", "copied_from"})
        | {"max_bytes": pin.max_bytes}
        | _table(ledger.benchmarks.get(pin.id, Ranking()), entries, [pin])
        for pin in pins
    }
    suites = {
        kind: {"benchmarks": [pin.id for pin in members]}
        | _table(ledger.suites.get(kind, Ranking()), entries, members)
        for kind in RANKED_KINDS
        if (members := [pin for pin in pins if pin.kind == kind])
    }
    for key, table in benchmarks.items():
        _mark_copies(table["rows"], {name: e.since.get(key, 0) for name, e in entries.items()})
    return {
        "format_version": FORMAT_VERSION,
        "title": state.board.title,
        "suites": suites,
        "benchmarks": benchmarks,
        "entries": {
            name: entry.model_dump(exclude={"submission", "since"})
            | {"self_reported": entry.submission.model_dump(exclude={"format_version", "name"})}
            for name, entry in entries.items()
        },
    }


def report_withheld(state: State) -> None:
    for folder in state.withheld:
        notice(
            f"{one_line(folder)} holds files that review did not put there, so it has no score. "
            "Restore it, or delete it and have it submitted again."
        )


def _table(ranking: Ranking, entries: dict[str, Accepted], pins: list[Pin]) -> Plain:
    kept = [row for row in ranking.rows if row.baseline or row.name in entries]
    ranks = sorted(row.rank for row in kept if row.rank)
    rows = [
        row.model_dump(mode="json")
        | {
            # Counted again, so that an entry taken away since the last review leaves no gap.
            "rank": row.rank and bisect_left(ranks, row.rank) + 1,
            "seconds": None if row.baseline else _seconds(entries[row.name], pins),
        }
        for row in kept
    ]
    return {"noise_ceiling": ranking.noise_ceiling, "rows": rows}


def _seconds(entry: Accepted, pins: list[Pin]) -> float | None:
    parts = [entry.submission.attributions.get(pin.id) for pin in pins]
    known = [part.seconds for part in parts if part and part.seconds is not None]
    return sum(known) if len(known) == len(parts) else None


def _mark_copies(rows: list[Plain], since: dict[str, int]) -> None:
    """Name the entry that first had the same file: anyone can download one and submit it."""
    first: dict[str, str] = {}
    for row in sorted(rows, key=lambda row: since.get(row["name"], 0)):
        earlier = first.setdefault(row["sha256"], row["name"]) if row["sha256"] else row["name"]
        row["same_as"] = None if earlier == row["name"] else earlier
