"""From compared results to the records, tables and plots of `tdahub.report`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tdahub.benchmarks.core.registry import find_task
from tdahub.benchmarks.results import pictures
from tdahub.benchmarks.results.compared import Compared
from tdahub.benchmarks.results.result_file import ResultRecord
from tdahub.config.names import suggest
from tdahub.errors import ConfigError
from tdahub.metrics import TaskType
from tdahub.metrics.outputs import SCORE
from tdahub.report import exports, tables, terminal
from tdahub.report.records import Audited, Entry, Estimate, Scores, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = ("scores", "detection", "scatter", "curves", "gallery")
FORMATS = ("markdown", "latex", "csv", "html", "text")


def scores_of(comparison: Compared) -> Scores:
    """Return the table's record: by rank, then the unranked as given, then the refusals."""
    names = dict.fromkeys([*comparison.ranks, *comparison.records])
    entries = [_entry(comparison, name) for name in names]
    entries += [
        Entry(name, baseline=name in comparison.baselines, refusal=reason)
        for name, reason in comparison.refusals.items()
    ]
    first = next(iter(comparison.records.values()), None)
    if first is not None:
        bench_id, task, ranked = first.bench_id, first.task, first.ranked
        fingerprint, commit, sample = first.fingerprint, first.commit, _sample(first)
    elif (bench := comparison.bench) is not None:
        bench_id, task, ranked = bench.card.id, bench.card.task, bench.task.ranked
        fingerprint, commit, sample = bench.bundle.fingerprint, bench.commit, "nothing scored"
    else:
        return Scores("No results", "", "", "", False, entries, "nothing scored", "unknown")
    verdict = first.audit if first else None
    if comparison.builds[1:]:
        sample += f" under each of {len(comparison.builds)} card seeds"
    metric = first.outputs[SCORE].metric if first and SCORE in first.outputs else SCORE
    # A result from JSON may be of a task that is not installed here.
    label, measure = (rules.label, rules.summary) if (rules := find_task(task)) else ("", metric)
    return Scores(
        bench_id,
        task,
        (first.label if first else "") or label or task,
        measure[:1].lower() + measure[1:].removesuffix("."),
        ranked,
        entries,
        sample,
        fingerprint,
        commit,
        metric,
        _remarks(comparison),
        rules.axes if rules else None,
        len(comparison.builds),
        Audited(verdict.passed, " ".join(verdict.reasons)) if verdict else None,
    )


def _entry(comparison: Compared, name: str) -> Entry:
    result = comparison.records[name]
    leader, gap = next(iter(comparison.ranks), name), None
    if name != leader and result.pairs(SCORE):
        mean, interval = comparison.gap(name, leader)
        gap = interval and Estimate(mean, interval)
    values = {key: Estimate(value, result.ci[key]) for key, value in result.values.items()}
    curves: dict[str, dict[float, Estimate]] = {}
    task = find_task(result.task)
    for key in list(values) if task and task.axes else ():
        # The official metric's points of a curve are drawn, and would swamp a table.
        if "@" in key and result.outputs[key].metric == result.outputs[SCORE].metric:
            point, (curve, _, x) = values.pop(key), key.partition("@")
            if "_" not in x:  # else it is a reducer's
                curves.setdefault(curve, {})[float(x)] = point
    # The time to read attributions is not the cost of their method.
    timed = not result.cached and result.explainer is not None
    return Entry(
        name,
        values,
        result.seconds if timed else None,
        comparison.ranks.get(name),
        gap,
        name in comparison.baselines,
        caveats=tuple(result.caveats),
        curves=curves,
        setup_seconds=result.setup_seconds,
        seconds_per_query=result.seconds_per_query,
        models=result.models_trained or 0,
        at_edge=tuple(sorted({a for b in comparison.builds for a in b.records[name].at_edge})),
    )


def _sample(result: ResultRecord) -> str:
    if not result.has_queries:
        return f"training rows of the {result.split} split"
    count = len(result.query_ids)
    return f"{count:,} {result.split} {'query' if count == 1 else 'queries'}"


def _remarks(comparison: Compared) -> list[str]:
    remarks = []
    for name, result in comparison.records.items():
        chosen = [_arguments(build.records[name]) for build in comparison.builds]
        if any(build.records[name].expl_kwargs for build in comparison.builds):
            tuned = f", the best of {len(result.trials)} on the tune split" if result.trials else ""
            said = f"by card seed, ({'), ('.join(chosen)})" if len(set(chosen)) > 1 else chosen[0]
            remarks.append(f"{name}: {said}{tuned}.")
        if count := result.models_trained:
            remarks.append(f"{name} trained or replayed {count:,} model{'s' * (count > 1)}.")
        remarks += [f"‡ {name}: {caveat}." for caveat in result.caveats]
    leader = next(iter(comparison.ranks), "")
    for name, rank in comparison.ranks.items():
        if rank > 1 and not comparison.beats(leader, name):
            better, beaten = comparison.separation(name)
            who = "it" if beaten == name else f"{beaten}, which scores no less than it,"
            remarks.append(
                f"{name} is within noise of the first, but {better} beats {who} beyond noise."
            )
    repeats = {result.repeats for result in comparison.records.values()}
    if repeats - {1}:
        remarks.append(f"Scores are means of {' or '.join(map(str, sorted(repeats)))} repeats.")
    if comparison.reference:
        remarks.append(f"Pairwise metrics compare each explainer with {comparison.reference}.")
    return remarks


def _arguments(result: ResultRecord) -> str:
    return ", ".join(f"{key}={value}" for key, value in result.expl_kwargs.items()) or "defaults"


def render(comparisons: Sequence[Compared], form: str, width: int = 100) -> str:
    """Return one benchmark's table, or that of explainers by benchmarks, in this `form`."""
    if form not in FORMATS:
        raise ConfigError(f"There is no table format {form!r}. {suggest(str(form), FORMATS)}")
    records = [scores_of(comparison) for comparison in comparisons]
    if form == "csv":
        return exports.to_csv(records)
    table = tables.overview_table(records) if records[1:] else tables.scores_table(records[0])
    if form == "text":
        return terminal.to_text(table, width)
    if form == "html":
        from tdahub.report.pages import table_html

        return table_html(table)
    return {"markdown": exports.to_markdown, "latex": exports.to_latex}[form](table)


def report(comparisons: Sequence[Compared]) -> str:
    from tdahub.report.pages import report_html

    sections = []
    for comparison in comparisons:
        scores = scores_of(comparison)
        samples = pictures.shown(comparison.samples, scores)
        drawn = pictures.detection(samples), pictures.scatter(samples), pictures.galleries(samples)
        bench = samples[0].bench if samples else comparison.bench
        sections.append(Section(scores, *drawn, bench.card.description if bench else None))
    return report_html(sections)


def plot(comparison: Compared, kind: str = "scores") -> "Figure":
    from tdahub.report import gallery, plots

    if kind not in _KINDS:
        raise ConfigError(f"There is no plot of the kind {kind!r}. {suggest(kind, _KINDS)}")
    scores = scores_of(comparison)
    if kind == "scores":
        return plots.scores_plot(scores)
    if kind == "curves":
        if not any(entry.curves for entry in scores.entries):
            raise ConfigError(f"The curves plot is for removal and selection, not {scores.task}.")
        return plots.curves_plot(scores)
    samples = pictures.shown(comparison.samples, scores)
    if not samples:
        raise ConfigError(
            f"The {kind} plot needs attributions, which results read from JSON or sent from "
            "another process do not hold. Run compare again; use_cached_expl=True makes it quick."
        )
    if kind == "gallery":
        return gallery.gallery_plot(pictures.galleries(samples))
    if kind == "detection" and (detection := pictures.detection(samples)):
        return plots.detection_plot(scores, detection)
    if kind == "scatter" and (scatter := pictures.scatter(samples)):
        return plots.scatter_plot(scores, scatter)
    task = TaskType.MISLABELING_DETECTION if kind == "detection" else TaskType.LINEAR_DATAMODELING
    raise ConfigError(f"The {kind} plot is for {task}, and {scores.bench_id} is {scores.task}.")
