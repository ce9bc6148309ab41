"""What a board shows: its plain data, and the tables that the page and the terminal share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tdahub._progress import notice
from tdahub.leaderboard.formats import RANKED_KINDS, Accepted, Pin, Ranking
from tdahub.leaderboard.instructions import command_of, location_of
from tdahub.leaderboard.place import BoardState, Place
from tdahub.results.escaping import one_line
from tdahub.results.glossary import AUDITS_OWN, KINDS, TERMS, TOP_K, in_a_sentence, words_in
from tdahub.results.layout import Cell, Layout, number, seconds

Plain = dict[str, Any]
FORMAT_VERSION = 1
_IF_SET = ("beaten_by", "constant", "arguments", "caveats")


def board_document(state: BoardState, place: Place) -> Plain:
    """Return the document that the page shows and offers for download."""
    report_withheld(state)
    entries = {entry.submission.name: entry for entry in state.intact.values()}
    pins, ledger = state.board.benchmarks, state.ledger
    benchmarks: Plain = {
        pin.id: pin.model_dump(exclude={"id": True, "audit": {"format_version"}})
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


@dataclass(frozen=True)
class View:
    """One table. A suite has `members`, and each of its rows their scores as ``parts``.

    A row's ``flag`` and ``doubts`` are sentences about its entry on the whole board.
    """

    anchor: str
    title: str
    kind: str
    rows: list[Plain]
    ceiling: float | None
    about: list[str]  # what is scored, and how
    passed: bool | None  # its audit, or those of all its members
    audit: str
    source: str = ""
    members: list[str] = field(default_factory=list)
    description: str = ""

    @property
    def meaning(self) -> str:
        return KINDS[self.kind]

    @property
    def terms(self) -> dict[str, str]:
        """What the words in this table mean."""

        def some(key: str) -> bool:
            return any(row.get(key) for row in self.rows)

        terms = {
            "Rank": some("rank") and f"{TERMS['rank']} Brackets hold 95 % intervals.",
            "Sealed score": self.kind == "sealed" and TERMS["sealed score"],
            "Public score": self.kind == "sealed" and TERMS["public score"],
            "Noise ceiling": self.ceiling is not None and TERMS["noise_ceiling"],
            "Baseline": some("baseline") and TERMS["baseline"],
            "Flagged": some("flag") and TERMS["flagged"],
            "‡": some("doubts") and TERMS["caveat"],
            "Identical": some("same_as") and TERMS["identical"],
            "Seconds": f"{TERMS['seconds']} They are self-reported.",
            # A suite's table has no room for the split of the cost.
            "Set-up": some("setup_seconds") and not self.members and TERMS["set-up s"],
        }
        used = {term: text for term, text in terms.items() if text and self.rows}
        words = words_in([*self.about, self.audit])
        words.pop("top k", None)  # `about` gives it with its values
        return used | {word.capitalize(): text for word, text in words.items()}

    @cached_property
    def span(self) -> tuple[float, float]:
        """The range of an axis that shows 0, the ceiling and every interval."""
        ends = [end for row in self.rows for end in row["ci"] or [row["score"] or 0]]
        low, high = min([0, *ends]), max([0, self.ceiling or 0, *ends])
        return low, high if high > low else low + 1

    @property
    def tiny(self) -> bool:
        """Whether every score would round to nothing at three decimals."""
        return max(map(abs, self.span)) < 0.005

    def place(self, score: float) -> float:
        """Return how far along that axis `score` lies, in per cent."""
        low, high = self.span
        return round(100 * (score - low) / (high - low), 2)


def views(document: Plain) -> list[View]:
    """Return the tables, those first that are hardest to win without attributing."""
    benchmarks = document["benchmarks"]
    # A suite of one would repeat its benchmark.
    several = {kind: s for kind, s in document["suites"].items() if len(s["benchmarks"]) > 1}
    found = [_suite(kind, suite, benchmarks) for kind, suite in several.items()]
    found += [_benchmark(key, table) for key, table in benchmarks.items()]
    marked = _marked_rows(benchmarks)
    return [
        replace(view, rows=[row | _marks(row, marked.get(row["name"], {})) for row in view.rows])
        for view in sorted(found, key=_place_on_page)
    ]


def _marked_rows(benchmarks: Plain) -> dict[str, Plain]:
    """Return the rows of entries that have a flag or a caveat, by name and then by benchmark."""
    marked: dict[str, Plain] = {}
    for key, table in benchmarks.items():
        for row in table["rows"]:
            if not row["baseline"] and (row["flagged"] or "caveats" in row):
                marked.setdefault(row["name"], {})[key] = row
    return marked


def _marks(row: Plain, marked: Plain) -> Plain:
    """Say what is held against the entry of `row`, whose rows by benchmark are `marked`."""
    fitted = ", ".join(key for key, each in marked.items() if each["flagged"])
    flag = (
        f"On {fitted}, its public score exceeds its sealed one, as if it were fitted to the truth"
    )
    doubts = list(row.get("caveats", ()))
    if others := [key for key, each in marked.items() if {*each.get("caveats", ())} - {*doubts}]:
        more = f". It is also in doubt on {', '.join(others[1:])}" if others[1:] else ""
        doubts.append(f"On {others[0]}: {marked[others[0]]['caveats'][0]}{more}")
    return {"flag": flag if fitted else "", "doubts": doubts}


def _place_on_page(view: View) -> tuple[bool, bool, bool, int]:
    vouched = view.kind == "sealed" or view.passed
    return view.kind == "diagnostic", view.passed is False, not vouched, [*KINDS].index(view.kind)


def _benchmark(bench_id: str, table: Plain) -> View:
    origin = f"{table['repo_id']} at {table['commit']}" if table["repo_id"] else "A local build"
    shape = " × ".join(f"{size:,}" for size in table["shape"])
    score = f"Score: {in_a_sentence(table['summary'])}."
    about = [score, _k_text(table["summary"], table["k"])]
    return View(
        f"benchmark-{bench_id}",
        bench_id,
        table["kind"],
        table["rows"],
        table["noise_ceiling"],
        list(filter(None, about)),
        table["audit"] and table["audit"]["passed"],
        "" if table["kind"] == "diagnostic" else _audit_text(table["audit"]),
        f"{origin}, fingerprint {table['fingerprint'][:12]}. Attributions are {shape}, in at most "
        f"{table['max_bytes']:,} bytes.",
        description=table["description"] or "",
    )


def _suite(kind: str, suite: Plain, benchmarks: Plain) -> View:
    members = suite["benchmarks"]
    scores = [{row["name"]: row for row in benchmarks[key]["rows"]} for key in members]
    rows = {row["name"]: row for row in suite["rows"]}
    missing = dict.fromkeys(["rank", "score", "ci", "public_score", "public_ci", "seconds"])
    for name in sorted({name for each in scores for name in each} - rows.keys()):
        baseline = any(each[name]["baseline"] for each in scores if name in each)
        rows[name] = {"name": name, "baseline": baseline, **missing}
    with_parts = [
        row | {"parts": [each[name]["score"] if name in each else None for each in scores]}
        for name, row in rows.items()
    ]
    about = [
        f"Score: the mean over these {len(members)} benchmarks. An entry that skips one of them "
        "has no mean and no rank."
    ]
    passed, audit = _suite_audit({key: benchmarks[key]["audit"] for key in members})
    return View(
        f"{kind}-suite", f"{kind.title()} suite", kind, with_parts, suite["noise_ceiling"], about,
        passed, audit, members=members,
    )  # fmt: skip


def _suite_audit(audits: Plain) -> tuple[bool | None, str]:
    if failed := [key for key, audit in audits.items() if audit and audit["passed"] is False]:
        return False, f"The audit fails on {', '.join(failed)}. Each one's table says why."
    if unknown := [key for key, audit in audits.items() if not (audit and audit["passed"])]:
        return None, f"Not audited: {', '.join(unknown)}."
    return True, "Each of these benchmarks passes its audit. Each one's table says why."


def text_table(view: View) -> Layout:
    sealed = view.kind == "sealed"
    header = ["entry", "rank", *(["sealed", "public"] if sealed else ["score"]), "seconds"]
    rows = [
        [
            Cell(row["name"] + " (flagged)" * bool(row["flag"]) + " ‡" * bool(row["doubts"])),
            Cell(str(row["rank"] or "")),
            _estimate(row["score"], row["ci"], "incomplete", view.tiny),
            *([_estimate(row["public_score"], None, "", view.tiny)] if sealed else []),
            Cell("" if row["seconds"] is None else seconds(row["seconds"])),
        ]
        for row in view.rows
    ]
    title = f"{view.title} ({', '.join(view.members) or view.kind})"
    notes = [view.description, *view.about, view.meaning, view.audit]
    if view.ceiling is not None:
        notes.append(f"The noise ceiling is {number(view.ceiling)}.")
    notes += [view.terms.get("Rank", "")]
    notes += [f"‡ {row['name']}: {text}." for row in view.rows for text in row["doubts"]]
    notes += [f"{row['name']} is flagged. {row['flag']}." for row in view.rows if row["flag"]]
    notes.append(view.source)
    return Layout(title, header, rows, list(filter(None, notes)))


def _estimate(value: float | None, ci: list[float] | None, otherwise: str, tiny: bool) -> Cell:
    if value is None:
        return Cell(otherwise)
    return Cell("", value, (ci[0], ci[1]) if ci else None, tiny=tiny)


def _k_text(summary: str, k: list[int]) -> str | None:
    values = f": {', '.join(map(str, k))}" if k else ""
    return f"Here k is {TOP_K}{values}." if "top k" in summary else None


def _audit_text(audit: Plain | None) -> str:
    if audit is None:
        return "Not audited, so a score that ignores the model or the query might win it."
    if audit["passed"] is None:
        return " ".join(audit["reasons"])
    verdict = "found" if audit["passed"] else "could not show"
    reasons = " ".join([*audit["reasons"], AUDITS_OWN])
    return f"An audit {verdict} that none of the trivial scores that it tried wins. {reasons}"
