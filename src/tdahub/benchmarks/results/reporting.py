"""From results and comparisons to the records, tables and files of `tdahub.report`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tdahub.benchmarks.core.registry import benchmark_classes
from tdahub.benchmarks.results import pictures
from tdahub.benchmarks.results.comparison import Comparison
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.benchmarks.results.result_file import write_output
from tdahub.config.names import suggest
from tdahub.errors import ConfigError, MetricError
from tdahub.metrics import TaskType
from tdahub.metrics.outputs import SCORE
from tdahub.report import exports, tables, terminal
from tdahub.report.records import Entry, Estimate, Scores, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Headings that let eight tasks fit in 100 columns. Any other task is headed by its name.
_LABELS: dict[str, str] = {
    TaskType.CLASS_DETECTION: "class",
    TaskType.SUBCLASS_DETECTION: "subclass",
    TaskType.MISLABELING_DETECTION: "mislabel",
    TaskType.SHORTCUT_DETECTION: "shortcut",
    TaskType.MIXED_DATASETS: "mixed",
    TaskType.LINEAR_DATAMODELING: "LDS",
    TaskType.TOP_K_CARDINALITY: "top-k",
    TaskType.MODEL_RANDOMIZATION: "rand.",
    TaskType.IN_CONTEXT_DATAMODELING: "context LDS",
    TaskType.MRR: "MRR",
    TaskType.RECALL_AT_K: "recall",
    TaskType.TAIL_PATCH: "tail-patch",
}
_KINDS = ("scores", "detection", "scatter", "gallery")
_FORMATS = ("markdown", "latex", "csv", "html", "text")


def scores_of(comparison: Comparison) -> Scores:
    """Return the table's record: by rank, then the unranked as given, then the refusals."""
    names = dict.fromkeys([*comparison.ranks, *comparison.results])
    entries = [_entry(comparison, name) for name in names]
    entries += [
        Entry(name, baseline=name in comparison.baselines, refusal=reason)
        for name, reason in comparison.refusals.items()
    ]
    first = next(iter(comparison.results.values()), None)
    if first is not None:
        bench_id, task, ranked = first.bench_id, first.task, first.ranked
        fingerprint, commit, sample = first.fingerprint, first.commit, _sample(first)
    elif (bench := comparison._benchmark) is not None:
        bench_id, task, ranked = bench.config.id, bench.task, bench._task.ranked
        fingerprint, commit, sample = bench.fingerprint, bench.commit, "nothing scored"
    else:
        return Scores("No results", "", "", "", False, entries, "nothing scored", "unknown")
    metric = (first and first.metric) or SCORE
    measure = benchmark_classes[task]._rules.summary if task in benchmark_classes else metric
    return Scores(
        bench_id,
        task,
        _LABELS.get(task, task),
        measure[:1].lower() + measure[1:].removesuffix("."),
        ranked,
        entries,
        sample,
        fingerprint,
        commit,
        metric,
        _remarks(comparison),
    )


def _entry(comparison: Comparison, name: str) -> Entry:
    result = comparison.results[name]
    leader, gap = next(iter(comparison.ranks), name), None
    if name != leader and result.ci.get(SCORE) and comparison.results[leader].ci[SCORE]:
        try:
            mean, low, high = comparison.difference(name, leader)
            gap = Estimate(mean, (low, high))
        except MetricError:  # a score with no value for each query cannot be paired
            gap = None
    return Entry(
        name,
        {key: Estimate(value, result.ci[key]) for key, value in result.items()},
        # The time to read attributions is not the cost of their method.
        None if result.cached or result.explainer is None else result.seconds,
        comparison.ranks.get(name),
        gap,
        name in comparison.baselines,
    )


def _sample(result: BenchmarkResult) -> str:
    if result.task == TaskType.MISLABELING_DETECTION:
        return f"training rows of the {result.split} split"
    return f"{result.n_queries:,} {result.split} {'query' if result.n_queries == 1 else 'queries'}"


def _remarks(comparison: Comparison) -> list[str]:
    remarks = []
    for name, result in comparison.results.items():
        if result.expl_kwargs:
            arguments = ", ".join(f"{key}={value}" for key, value in result.expl_kwargs.items())
            tuned = f", the best of {len(result.trials)} on the tune split" if result.trials else ""
            remarks.append(f"{name}: {arguments}{tuned}.")
    repeats = {result.repeats for result in comparison.results.values()}
    if repeats - {1}:
        remarks.append(f"Scores are means of {' or '.join(map(str, sorted(repeats)))} repeats.")
    if comparison.reference:
        remarks.append(f"Pairwise metrics compare each explainer with {comparison.reference}.")
    return remarks


def render(comparisons: Sequence[Comparison], form: str, *, width: int = 100) -> str:
    """Return one benchmark's table, or that of explainers by benchmarks, in this `form`."""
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


def comparison_table(
    comparisons: Iterable[Comparison], format: str = "markdown", path: str | Path | None = None
) -> str:
    """Return one table of explainers by benchmarks, and write it to `path` if there is one.

    Parameters
    ----------
    comparisons
        One for each benchmark. Explainers of the same name share a row.
    format
        ``"markdown"``, ``"latex"``, ``"csv"``, ``"html"`` or ``"text"``.
    """
    if format not in _FORMATS:
        raise ConfigError(f"There is no table format {format!r}. {suggest(str(format), _FORMATS)}")
    given = list(comparisons) if isinstance(comparisons, Iterable) else []
    if not given or not all(isinstance(comparison, Comparison) for comparison in given):
        raise ConfigError(
            "comparison_table needs a list with a Comparison for each benchmark. Make one of "
            'results with Comparison({"name": result}).'
        )
    return write_output(render(given, format), path)


def export(comparison: Comparison, form: str, path: str | Path | None = None) -> str:
    return comparison_table([comparison], form, path)


def result_html(result: BenchmarkResult) -> str:
    name = (result.explainer or "attributions").rpartition(".")[2]
    return export(Comparison({name: result}), "html")


def write_html(comparisons: Sequence[Comparison], path: str | Path) -> None:
    from tdahub.report.pages import report_html

    sections = []
    for comparison in comparisons:
        scores = scores_of(comparison)
        samples = pictures.samples_of(comparison, scores)
        drawn = pictures.detection(samples), pictures.scatter(samples), pictures.galleries(samples)
        sections.append(Section(scores, *drawn))
    write_output(report_html(sections), path)


def plot(comparison: Comparison, kind: str = "scores") -> "Figure":
    from tdahub.report import gallery, plots

    if kind not in _KINDS:
        raise ConfigError(f"There is no plot of the kind {kind!r}. {suggest(kind, _KINDS)}")
    scores = scores_of(comparison)
    if kind == "scores":
        return plots.scores_plot(scores)
    samples = pictures.samples_of(comparison, scores)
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
