"""What a board shows: the reviewed scores that still have their attributions, as plain data."""

from bisect import bisect_left
from typing import Any

from tdahub._progress import notice
from tdahub.leaderboard.display.joining import command_of, location_of
from tdahub.leaderboard.storage.base import Place
from tdahub.leaderboard.storage.formats import RANKED_KINDS, Pin
from tdahub.leaderboard.storage.ledger import Accepted, Ranking
from tdahub.leaderboard.storage.state import State
from tdahub.report.escaping import one_line

Plain = dict[str, Any]
FORMAT_VERSION = 1
_IF_SET = ("beaten_by", "constant", "arguments")


def standings(state: State, place: Place) -> Plain:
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
    location = location_of(state.board, place)
    return {
        "format_version": FORMAT_VERSION,
        "title": state.board.title,
        "location": location,
        "install": state.board.install,
        "on_hub": not place.folder,
        "suites": suites,
        "benchmarks": benchmarks,
        "entries": {name: _entry(entry, state, location) for name, entry in entries.items()},
    }


def _entry(entry: Accepted, state: State, location: str | None) -> Plain:
    said = entry.submission
    paths = {bench_id: said.file(bench_id) for bench_id in said.attributions}
    return entry.model_dump(exclude={"submission", "since"}) | {
        "self_reported": said.model_dump(exclude={"format_version", "name"}),
        "command": command_of(said, state.board, location),
        "files": {key: {"path": path, "url": state.tree.url(path)} for key, path in paths.items()},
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
    names = {row.name for row in kept}
    kept = [r if r.beaten_by in names else r.model_copy(update={"beaten_by": None}) for r in kept]
    rows = [
        row.model_dump(mode="json", exclude={key for key in _IF_SET if not getattr(row, key)})
        # Counted again, so that an entry taken away since the last review leaves no gap.
        | {"rank": row.rank and bisect_left(ranks, row.rank) + 1}
        | _cost(entries.get(row.name), pins)
        for row in kept
    ]
    return {"noise_ceiling": ranking.noise_ceiling, "rows": rows}


def _cost(entry: Accepted | None, pins: list[Pin]) -> Plain:
    """Return the seconds on all of `pins` and, where all of them give it, their split."""
    parts = [entry.submission.attributions.get(pin.id) for pin in pins] if entry else [None]
    totals = [part.seconds for part in parts if part and part.seconds is not None]
    setups = [part.setup_seconds for part in parts if part and part.setup_seconds is not None]
    if len(totals) < len(parts):
        return {"seconds": None}
    if len(setups) < len(parts):
        return {"seconds": sum(totals)}
    each = max(sum(totals) - sum(setups), 0) / sum(len(pin.query_ids) for pin in pins)
    return {"seconds": sum(totals), "setup_seconds": sum(setups), "query_seconds": each}


def _mark_copies(rows: list[Plain], since: dict[str, int]) -> None:
    """Name the entry that first had the same file: anyone can download one and submit it.

    Methods that tell no rows apart all have the same file, and copy nobody.
    """
    first: dict[str, str] = {}
    for row in sorted(rows, key=lambda row: since.get(row["name"], 0)):
        telling = row["sha256"] and not row.get("constant")
        earlier = first.setdefault(row["sha256"], row["name"]) if telling else row["name"]
        row["same_as"] = None if earlier == row["name"] else earlier
