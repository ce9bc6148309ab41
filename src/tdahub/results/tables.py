"""The table of one benchmark, that of several, and their notes."""

import csv
import io
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from tdahub.errors import ConfigError, suggest
from tdahub.metrics.outputs import SCORE
from tdahub.results import escaping, glossary, layout, pages
from tdahub.results.layout import Cell, Layout
from tdahub.results.overall import MeanPlace, mean_places
from tdahub.results.result import BenchmarkResult
from tdahub.results.standings import Score, Standings

FORMATS = ("markdown", "latex", "csv", "html", "text")

_PLACE = "mean place"
_ONE_MODEL = "The 95 % intervals hold for this one trained model; another training seed may differ."
_SEEDS = (
    "Scores are means over card seeds, and the 95 % intervals include the spread between seeds."
)
_MORE = "The Markdown, LaTeX and HTML tables also give arguments, definitions and fingerprints."
_COSTS = (
    "Over the benchmarks that an explainer ran on, seconds are means and sizes are the largest. "
    "Set-up includes one query."
)
# By heading: the result's attribute, and the heading's unit in bytes.
_SIZES = {
    "peak MB": ("peak_bytes", 1e6),
    "GPU MB": ("peak_gpu_bytes", 1e6),
    "bytes a row": ("stored_bytes_per_row", 1),
}
_ENDS = ("", "_low", "_high")
_CSV_COLUMNS = (
    "seconds", "baseline", "refusal", "benchmark", "task", "sample", "fingerprint", "commit",
    "caveats", "setup_seconds", "seconds_per_query", "models_trained", "card_seeds", "audit",
)  # fmt: skip


def render(columns: Sequence[Standings], form: str, width: int = 100) -> str:
    """Return one benchmark's table, or that of explainers by benchmarks, in this `form`."""
    if form not in FORMATS:
        raise ConfigError(f"There is no table format {form!r}. {suggest(str(form), FORMATS)}")
    if form == "csv":
        return to_csv(columns)
    table = overview_table(columns) if len(columns) > 1 else scores_table(columns[0])
    if form == "text":
        return layout.to_text(table, width)
    writers = {"markdown": layout.to_markdown, "latex": layout.to_latex, "html": pages.to_html}
    return writers[form](table)


def scored_rows(standings: Standings) -> list[str]:
    """Return the methods that have a result: by score, or as given if they are not ranked."""
    return list(dict.fromkeys([*standings.ranks, *standings.runs]))


def overall(columns: Sequence[Standings]) -> dict[str, MeanPlace]:
    """Return the mean places over the ranked benchmarks, if there are several."""
    ranked = [column for column in columns if column.places]
    stored = {name for column in ranked for name, runs in column.runs.items() if runs[0].stored}
    not_run = {name for each in ranked for name in stored - {*each.runs, *each.refusals}}
    return mean_places([column.places for column in ranked], not_run) if len(ranked) > 1 else {}


def marks(standings: Standings, name: str) -> str:
    return " †" * (name in standings.baselines) + " ‡" * bool(standings.caveats(name))


def scores_table(standings: Standings) -> Layout:
    """Explainers by metrics, on one benchmark."""
    names, keys, ranks = scored_rows(standings), _keys([standings]), standings.ranks
    # A list, as a metric's key may equal one of the other headings.
    columns = [(key, [_score_cell(standings, name, key) for name in names]) for key in keys]
    columns[1:1] = [
        ("rank", [Cell(str(ranks.get(name, ""))) for name in names]),
        ("gap to first", [_cell(_gap_to_first(standings, name)) for name in names]),
    ]
    columns += _costs([standings], names).items()
    columns = [column for column in columns if set(column[1]) - {Cell()}] or [(SCORE, [])]
    rows = [
        [_name_cell([standings], name), *(cells[row] for _, cells in columns)]
        for row, name in enumerate(names)
    ]
    for name, reason in standings.refusals.items():
        rows.append([Cell(name + marks(standings, name)), Cell(f"refused: {reason}", spans=True)])
    caption, sources = [], []
    if first := standings.first:
        origin = "shipped with tdahub" if first.shipped else "local build"
        origin = f"published commit {first.commit[:12]}" if first.commit else origin
        caption += [f"Score: {first.measure}."] if SCORE in keys else []
        caption += [] if first.ranked else [glossary.DIAGNOSTIC]
        sample = f"Sample: {_sample(standings)}; {origin}, fingerprint {first.fingerprint[:12]}."
        sources = [standings.audit.note_on(), sample] if standings.audit else [sample]
    remarks, key = _remarks(standings), _key([standings])
    sources += _stored([standings])
    notes = [*caption, *sources, *remarks, *_edges([standings], [_label(standings)]), *key]
    if standings.audit and standings.audit.passed is False and ranks:
        caption.append("This benchmark fails its audit.")
    caption += [*_caveats(remarks), *key]
    header = ["explainer", *(heading for heading, _ in columns)]
    return Layout(standings.title, header, layout.scaled(rows), notes, caption=caption)


def overview_table(columns: Sequence[Standings]) -> Layout:
    """Explainers by benchmarks: the mean place, and each score with its rank and interval."""
    labels = _labels(columns)
    baselines = {name for column in columns for name in column.baselines}
    # A baseline that applies nowhere gets no row, and one that is refused no note.
    everyone = {
        name for each in columns for name in [*each.runs, *(each.refusals.keys() - baselines)]
    }
    places = overall(columns)
    names = [*places, *sorted(everyone - {*places}, key=lambda name: (name in baselines, name))]
    reasons: dict[str, int] = {}

    def cell(column: Standings, name: str) -> Cell:
        if name not in column.refusals:
            return _score_cell(column, name, SCORE, column.ranks.get(name))
        if name in column.baselines:
            return Cell("n/a")
        note = reasons.setdefault(f"{name} refused: {column.refusals[name]}", len(reasons) + 1)
        return Cell(f"n/a ({note})")

    costs = _costs(columns, names) if is_cost_split(columns) else {}
    rows = []
    for row, name in enumerate(names):
        scores = [cell(column, name) for column in columns]
        place = [_place_cell(places.get(name))] if places else []
        rows.append(
            [_name_cell(columns, name), *place, *scores, *(cells[row] for cells in costs.values())]
        )
    urgent = [f"({note}) {reason}" for reason, note in reasons.items()]
    if any(label.endswith("*") for label in labels):
        urgent.append(f"* {glossary.DIAGNOSTIC}")
    urgent += _audits(columns, labels)
    edges = _edges(columns, labels)
    remarks = [
        remark if len(where) == len(labels) else f"{remark[:-1]} (on {', '.join(where)})."
        for remark, where in _places(map(_remarks, columns), labels).items()
    ]
    key = [*([glossary.TERMS[_PLACE]] if places else []), *_key(columns)]
    notes = [*urgent, *edges, *remarks, *key, *([_COSTS] if costs else [])]
    for label, column in zip(labels, columns, strict=True):
        notes += [f"{label}: {column.first.measure}."] if column.first else []
    return Layout(
        "Official scores, with their ranks (#) and intervals",
        ["explainer", *([_PLACE] if places else []), *labels, *costs],
        layout.scaled(rows),
        [*notes, *_sources(columns), *_stored(columns)],
        stacked=True,
        brief=[*urgent, *edges, *_caveats(remarks), *_stored(columns), " ".join(key), _MORE],
        caption=[*urgent, *_caveats(remarks), *key],
    )


def to_csv(columns: Sequence[Standings]) -> str:
    """One row for each explainer on each benchmark, with numbers in full."""
    keys, header = _keys(columns), ["explainer", "rank"]
    after = [*(f"gap_to_first{end}" for end in _ENDS), *_CSV_COLUMNS]
    sizes = [kind for kind, _ in _SIZES.values()]
    after += sizes
    for key in keys:
        while any(key + end in (*header, *after) for end in _ENDS):
            key = f"metric_{key}"
        header += [key + end for end in _ENDS]
    rows: list[list[object]] = [[*header, *after]]
    for column in columns:
        first, audit = column.first, column.audit
        source = [first.task, _sample(column), first.fingerprint, first.commit] if first else []
        for name in [*scored_rows(column), *column.refusals]:
            row: list[object] = [name, column.ranks.get(name)]
            for estimate in [
                *(_score(column, name, key) for key in keys),
                _gap_to_first(column, name),
            ]:
                row += [estimate.value, *(estimate.interval or ["", ""])] if estimate else [""] * 3
            row += [column.cost(name, "seconds"), name in column.baselines]
            row += [column.refusals.get(name), column.title, *(source or [""] * 4)]
            row += [". ".join(column.caveats(name)), column.cost(name, "setup_seconds")]
            row += [column.cost(name, "seconds_per_query"), _models(column, name), column.seeds]
            row += [audit and {True: "passed", False: "failed", None: "outdated"}[audit.passed]]
            rows.append([*row, *(column.cost(name, kind) for kind in sizes)])
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(
        [escaping.spreadsheet(cell) if isinstance(cell, str) else cell for cell in row]
        for row in rows
    )
    return out.getvalue()


def is_cost_split(columns: Sequence[Standings]) -> bool:
    return any(column.cost(name, "setup_seconds") for column in columns for name in column.runs)


def _keys(columns: Sequence[Standings]) -> list[str]:
    """Return the keys that get a column, the score first. The points of curves are only drawn."""
    runs = [(column, name) for column in columns for name in scored_rows(column)]
    keys = dict.fromkeys(
        key
        for column, name in runs
        for key in column.keys(name)
        if not column.runs[name][0].is_on_curve(key)
    )
    return sorted(keys, key=lambda key: key != SCORE)


def _score(standings: Standings, name: str, key: str) -> Score | None:
    has_key = name in standings.runs and key in standings.keys(name)
    return standings.score(name, key) if has_key else None


def _gap_to_first(standings: Standings, name: str) -> Score | None:
    if name not in standings.ranks or name == (leader := next(iter(standings.ranks))):
        return None
    gap = standings.gap(name, leader)
    return gap if gap.interval else None


def _cell(estimate: Score | None, rank: int | None = None, strong: bool = False) -> Cell:
    return Cell("", estimate.value, estimate.interval, rank, strong) if estimate else Cell()


def _name_cell(columns: Sequence[Standings], name: str) -> Cell:
    stored = {other for each in columns for other, runs in each.runs.items() if runs[0].stored}
    is_new = bool(stored) and name not in stored and any(name in each.runs for each in columns)
    return Cell(name + max((marks(each, name) for each in columns), key=len), strong=is_new)


def _place_cell(place: MeanPlace | None) -> Cell:
    return Cell("", place.mean, (place.best, place.worst), decimals=1) if place else Cell()


def _score_cell(standings: Standings, name: str, key: str, rank: int | None = None) -> Cell:
    strong = key == SCORE and standings.ranks.get(name) == 1
    return _cell(_score(standings, name, key), rank, strong)


def _models(standings: Standings, name: str) -> int:
    return max((run.models_trained or 0 for run in standings.runs.get(name, ())), default=0)


def _costs(columns: Sequence[Standings], names: Sequence[str]) -> dict[str, list[Cell]]:
    def known(name: str, kind: str) -> list[float]:
        return [cost for column in columns if (cost := column.cost(name, kind)) is not None]

    def mean_cell(name: str, kind: str) -> Cell:
        return Cell(layout.seconds(fmean(known(name, kind)))) if known(name, kind) else Cell()

    kinds = {"seconds": "seconds"}
    if is_cost_split(columns):
        kinds = {"set-up s": "setup_seconds", "s a query": "seconds_per_query"}
    costs = {heading: [mean_cell(name, kind) for name in names] for heading, kind in kinds.items()}
    most = [max(_models(column, name) for column in columns) for name in names]
    if any(most):
        costs["models"] = [Cell(f"{count:,}") for count in most]
    for heading, (kind, unit) in _SIZES.items():
        sizes = [known(name, kind) for name in names]
        if any(sizes):
            costs[heading] = [Cell(f"{math.ceil(max(s) / unit):,}" if s else "") for s in sizes]
    return costs


def _label(standings: Standings) -> str:
    return (standings.first.label or standings.first.task) if standings.first else standings.title


def _labels(columns: Sequence[Standings]) -> list[str]:
    uses = Counter(map(_label, columns))
    labels = []
    for column in columns:
        label = _label(column) if uses[_label(column)] == 1 else column.title
        labels.append(f"{label}*" if column.first and not column.first.ranked else label)
    return labels


def _sample(standings: Standings) -> str:
    """Say what was scored."""
    assert standings.first is not None
    seeds = f" under each of {standings.seeds} card seeds" if standings.seeds > 1 else ""
    return standings.first.scored_on + seeds


def _remarks(standings: Standings) -> list[str]:
    remarks = []
    for name, runs in standings.runs.items():
        if any(run.expl_kwargs for run in runs):
            chosen, trials = [_arguments(run) for run in runs], len(runs[0].trials)
            said = f"by card seed, ({'), ('.join(chosen)})" if len(set(chosen)) > 1 else chosen[0]
            tuned = f", the best of {trials} on the tune split" if trials else ""
            remarks.append(f"{name}: {said}{tuned}.")
        if count := _models(standings, name):
            remarks.append(f"{name} trained or replayed {count:,} model{'s' * (count > 1)}.")
        remarks += [f"‡ {name}: {caveat}." for caveat in standings.caveats(name)]
    repeats = {runs[0].repeats for runs in standings.runs.values()}
    if repeats - {1}:
        remarks.append(f"Scores are means of {' or '.join(map(str, sorted(repeats)))} repeats.")
    if standings.reference:
        remarks.append(f"Pairwise metrics compare each explainer with {standings.reference}.")
    return remarks


def _caveats(remarks: Iterable[str]) -> list[str]:
    return [remark for remark in remarks if remark.startswith("‡")]


def _arguments(result: BenchmarkResult) -> str:
    return layout.pairs(result.expl_kwargs) or "defaults"


def _places(texts: Iterable[Iterable[str]], labels: Sequence[str]) -> dict[str, list[str]]:
    """Given some texts for each column, return the columns of each text."""
    places: dict[str, list[str]] = {}
    for label, found in zip(labels, texts, strict=True):
        for text in found:
            places.setdefault(text, []).append(label)
    return places


def _audits(columns: Sequence[Standings], labels: Sequence[str]) -> list[str]:
    notes, passed = [], []
    for label, column in zip(labels, columns, strict=True):
        if column.audit and column.audit.passed:
            passed.append(label)
        elif column.audit and column.ranks:
            notes.append(column.audit.note_on(label))
    if passed:
        which = "every benchmark" if len(passed) == len(labels) else ", ".join(passed)
        notes.append(f"The audit is passed by {which}.")
    return notes


def _edges(columns: Sequence[Standings], labels: Sequence[str]) -> list[str]:
    def at_edge(column: Standings) -> set[str]:
        runs = ((name, run) for name, runs in column.runs.items() for run in runs)
        return {f"{argument} of {name}" for name, run in runs for argument in run.at_edge}

    places = sorted(_places(map(at_edge, columns), labels).items())
    found = "; ".join(f"{what} (on {', '.join(where)})" for what, where in places)
    return (
        [f"Best at the edge of its grid, so a wider one may score more: {found}."] if found else []
    )


def _sources(columns: Sequence[Standings]) -> list[str]:
    sources: dict[str, list[str]] = {}
    for column in columns:
        if first := column.first:
            pin = f"@{first.commit[:8]}" if first.commit else ""
            source = f"{first.bench_id}{pin} ({first.fingerprint[:8]}, {_sample(column)})"
            origin = "Shipped with tdahub" if first.shipped else "Built locally"
            sources.setdefault("Published" if pin else origin, []).append(source)
    return [f"{origin}, with fingerprints: {', '.join(ids)}." for origin, ids in sources.items()]


def _stored(columns: Sequence[Standings]) -> list[str]:
    """Say which rows were read from the benchmarks, and what computed them."""
    firsts = [(name, runs[0]) for column in columns for name, runs in column.runs.items()]
    origins = dict.fromkeys(
        f"tdahub {run.tdahub_version} on {run.hardware or 'unknown hardware'}"
        for _, run in firsts
        if run.stored
    )
    new = ", ".join(dict.fromkeys(name for name, run in firsts if not run.stored))
    rows = f"All rows but {new}" if new else "All rows"
    return [f"{rows} are stored results, of {' or '.join(origins)}."] if origins else []


def _key(columns: Sequence[Standings]) -> list[str]:
    """Explain the mark, the ranks and the intervals that a table has."""
    firsts = [runs[0] for column in columns for runs in column.runs.values()]
    applies = {
        "† A trivial baseline.": any(column.baselines for column in columns),
        glossary.TERMS["rank"]: any(column.ranks for column in columns),
        _SEEDS if all(column.seeds > 1 for column in columns) else _ONE_MODEL: any(
            any(result.ci.values()) for result in firsts
        ),
    }
    return [note for note, wanted in applies.items() if wanted]
