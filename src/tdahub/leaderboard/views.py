"""What a board shows: its plain data, and the tables that the page and the terminal share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tdahub._progress import notice
from tdahub.leaderboard.formats import Accepted, Pin, Ranking
from tdahub.leaderboard.instructions import command_of, location_of
from tdahub.leaderboard.place import BoardState, Place
from tdahub.results.escaping import one_line
from tdahub.results.glossary import AUDITS_OWN, KINDS, TERMS, TOP_K, in_a_sentence, words_in
from tdahub.results.layout import Cell, Layout, number, seconds
from tdahub.results.overall import Standing, mean_places

Plain = dict[str, Any]
FORMAT_VERSION = 2
_IF_SET = ("worst_place", "stored", "beaten_by", "constant", "arguments", "caveats")
_MOST_PARTS = 8  # benchmarks that get a column in the overall table


def board_document(state: BoardState, place: Place) -> Plain:
    """Return the document that the page shows and offers for download."""
    report_withheld(state)
    entries = {entry.submission.name: entry for entry in state.intact.values()}
    pins, ledger = state.board.benchmarks, state.ledger
    benchmarks: Plain = {
        pin.id: pin.model_dump(exclude={"id": True, "audit": {"format_version"}})
        | {"max_bytes": pin.max_bytes}
        | _table(ledger.benchmarks.get(pin.id, Ranking()), entries, pin)
        for pin in pins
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
        "overall": _overall(benchmarks),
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


def _table(ranking: Ranking, entries: dict[str, Accepted], pin: Pin) -> Plain:
    kept = [row for row in ranking.rows if not row.sha256 or row.name in entries]
    rows = [
        row.model_dump(mode="json", exclude={key for key in _IF_SET if not getattr(row, key)})
        # Entries may have been taken away since the last review, which will count the ranks again.
        | {"rank": row.rank and min(row.rank, place)}
        | _cost(entries.get(row.name), pin)
        for place, row in enumerate(kept, 1)
    ]
    return {"noise_ceiling": ranking.noise_ceiling, "rows": rows}


def _cost(entry: Accepted | None, pin: Pin) -> Plain:
    """Return the seconds on a benchmark and, if the entry gives it, their split."""
    part = entry.submission.attributions.get(pin.id) if entry else None
    if part is None or part.seconds is None or part.setup_seconds is None:
        return {"seconds": part.seconds if part else None}
    each = max(part.seconds - part.setup_seconds, 0) / len(pin.query_ids)
    return {"seconds": part.seconds, "setup_seconds": part.setup_seconds, "query_seconds": each}


def _overall(benchmarks: Plain) -> Plain | None:
    """Return the mean places on the ranked benchmarks that have scores, if there are several."""
    ranked = {
        key: {
            # A board that was last reviewed before format 4 does not know whom a row beats.
            row["name"]: Standing(row["score"], row["rank"], row.get("worst_place", len(rows)))
            for row in rows
        }
        for key, table in benchmarks.items()
        if (rows := table["rows"]) and table["kind"] != "diagnostic"
    }
    if len(ranked) < 2:
        return None
    stored = {row["name"] for key in ranked for row in benchmarks[key]["rows"] if "stored" in row}
    not_run = {name for rows in ranked.values() for name in stored - rows.keys()}
    places = mean_places(list(ranked.values()), not_run)
    return {
        "benchmarks": list(ranked),
        "rows": [{"name": name, **place._asdict()} for name, place in places.items()],
    }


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
    """One table. The overall one has `members`, and its rows their scores as ``parts``.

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

    @cached_property
    def timed(self) -> dict[str | None, list[Plain]]:
        """The rows that have seconds, by the hardware that they report."""
        found: dict[str | None, list[Plain]] = {}
        for row in self.rows:
            if row["seconds"] is not None:
                found.setdefault(row["hardware"], []).append(row)
        return found

    @property
    def times_compare(self) -> bool:
        return len(self.timed) == 1 and None not in self.timed

    @property
    def columns(self) -> list[str]:
        """The members that have a column."""
        return self.members if len(self.members) <= _MOST_PARTS else []

    @property
    def decimals(self) -> int:
        return 1 if self.members else 3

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
            "Stored": some("stored") and TERMS["stored"],
            "Flagged": some("flag") and TERMS["flagged"],
            "‡": some("doubts") and TERMS["caveat"],
            "Identical": some("same_as") and TERMS["identical"],
            "Seconds": self.timed and f"{TERMS['seconds']} {TERMS['machines']}",
            "Set-up": some("setup_seconds") and TERMS["set-up s"],
        }
        used = {term: text for term, text in terms.items() if text and self.rows}
        words = words_in([*self.about, self.audit])
        words.pop("top k", None)  # `about` gives it with its values
        return used | {word.capitalize(): text for word, text in words.items()}

    @cached_property
    def span(self) -> tuple[float, float]:
        """The range of an axis that shows 0, the ceiling and every interval."""
        ends = [end for row in self.rows for end in row["ci"] or [row["score"]]]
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
    found = [_benchmark(key, table) for key, table in benchmarks.items()]
    if overall := _overall(benchmarks):
        found.append(_overall_view(overall, benchmarks))
    marked, entries = _marked_rows(benchmarks), document["entries"]

    def described(row: Plain) -> Plain:
        said = entries[row["name"]]["self_reported"] if row["name"] in entries else {}
        return row | _marks(row, marked.get(row["name"], {})) | {"hardware": said.get("hardware")}

    return [
        replace(view, rows=list(map(described, view.rows)))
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
    origin = f"{table['repo_id']} at {table['commit']}" if table["repo_id"] else "The board's copy"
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


def _overall_view(overall: Plain, benchmarks: Plain) -> View:
    members, rows = overall["benchmarks"], []
    tables = [{row["name"]: row for row in benchmarks[key]["rows"]} for key in members]
    for place in overall["rows"]:
        own = [table.get(place["name"]) for table in tables]
        first = next(filter(None, own))
        rows.append(
            {
                "name": place["name"],
                "baseline": first["baseline"],
                "stored": first.get("stored"),
                "rank": None,
                "score": place["mean"],
                "ci": [place["best"], place["worst"]],
                "seconds": None,
                "parts": [row["score"] if row else None for row in own],
            }
        )
    passed, audit = _overall_audit({key: benchmarks[key]["audit"] for key in members})
    fitted = ", ".join(key for key in members if benchmarks[key]["kind"] == "open")
    source = fitted and f"Open, so an entry could be fitted to the truth: {fitted}."
    title, about = f"Mean of {len(members)} benchmarks", [TERMS["mean place"]]
    return View("overall", title, "overall", rows, None, about, passed, audit, source, members)


def _overall_audit(audits: Plain) -> tuple[bool | None, str]:
    if failed := [key for key, audit in audits.items() if audit and audit["passed"] is False]:
        return False, f"The audit fails on {', '.join(failed)}. Each one's table says why."
    if unknown := [key for key, audit in audits.items() if not (audit and audit["passed"])]:
        return None, f"Not audited: {', '.join(unknown)}."
    return True, "Each of these benchmarks passes its audit. Each one's table says why."


def text_table(view: View) -> Layout:
    def cells(row: Plain) -> dict[str, Cell]:
        name = row["name"] + " (flagged)" * bool(row["flag"]) + " ‡" * bool(row["doubts"])
        score = Cell("", row["score"], row["ci"], tiny=view.tiny, decimals=view.decimals)
        scored = sum(part is not None for part in row.get("parts", ()))
        return {
            "entry": Cell(name),
            "rank": Cell(str(row["rank"] or "")),
            **dict.fromkeys(["score", "sealed", "mean place"], score),
            "public": Cell("", row.get("public_score"), tiny=view.tiny),
            "benchmarks": Cell(f"{scored} of {len(view.members)}"),
            "seconds": Cell("" if row["seconds"] is None else seconds(row["seconds"])),
            "hardware": Cell(row["hardware"] or ""),
        }

    scores = {"sealed": ["rank", "sealed", "public"], "overall": ["mean place", "benchmarks"]}
    costs = ["seconds"] if view.times_compare else ["seconds", "hardware"]
    header = ["entry", *scores.get(view.kind, ["rank", "score"]), *(costs if view.timed else [])]
    rows = [[found[heading] for heading in header] for found in map(cells, view.rows)]
    title = f"{view.title} ({view.kind})"
    notes = [view.description, *view.about, view.meaning, view.audit]
    if view.ceiling is not None:
        notes.append(f"The noise ceiling is {number(view.ceiling)}.")
    notes += [view.terms.get(term, "") for term in ("Rank", "Stored")]
    notes += [f"‡ {row['name']}: {text}." for row in view.rows for text in row["doubts"]]
    notes += [f"{row['name']} is flagged. {row['flag']}." for row in view.rows if row["flag"]]
    notes.append(view.source)
    return Layout(title, header, rows, list(filter(None, notes)))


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
