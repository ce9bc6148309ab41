"""What a board shows: the reviewed scores that still have their attributions, as plain data."""

from typing import Any

from tdahub._progress import notice
from tdahub.leaderboard.formats import RANKED_KINDS, Accepted, Pin, Ranking
from tdahub.leaderboard.instructions import command_of, location_of
from tdahub.leaderboard.place import BoardState, Place
from tdahub.results.escaping import one_line

Plain = dict[str, Any]
FORMAT_VERSION = 1
_IF_SET = ("beaten_by", "constant", "arguments", "caveats")


def board_document(state: BoardState, place: Place) -> Plain:
    """Return the document that the page shows and offers for download."""
    report_withheld(state)
    entries = {entry.submission.name: entry for entry in state.intact.values()}
    pins, ledger = state.board.benchmarks, state.ledger
    benchmarks: Plain = {
        pin.id: pin.model_dump(exclude={"id"})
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


def _entry(entry: Accepted, state: BoardState, location: str | None) -> Plain:
    said = entry.submission
    paths = {bench_id: said.file(bench_id) for bench_id in said.attributions}
    return entry.model_dump(exclude={"submission", "since"}) | {
        "self_reported": said.model_dump(exclude={"format_version", "name"}),
        "command": command_of(said, state.board, location),
        "files": {key: {"path": path, "url": state.tree.url(path)} for key, path in paths.items()},
    }


def report_withheld(state: BoardState) -> None:
    for folder in state.withheld:
        notice(
            f"{one_line(folder)} holds files that review did not put there, so it has no score. "
            "Restore it, or delete it and have it submitted again."
        )


def _table(ranking: Ranking, entries: dict[str, Accepted], pins: list[Pin]) -> Plain:
    kept = [row for row in ranking.rows if row.baseline or row.name in entries]
    rows = [
        row.model_dump(mode="json", exclude={key for key in _IF_SET if not getattr(row, key)})
        # Entries may have been taken away since the last review, which will count the ranks again.
        | {"rank": row.rank and min(row.rank, place)}
        | _cost(entries.get(row.name), pins)
        for place, row in enumerate(kept, 1)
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
