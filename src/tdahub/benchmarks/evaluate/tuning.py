"""Choosing an explainer's arguments on the tune split, and reporting on the test split."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

from tdahub._progress import progress
from tdahub.benchmarks.evaluate.evaluation import as_method, run
from tdahub.benchmarks.results.comparison import REFUSALS, evaluate_options
from tdahub.benchmarks.results.provenance import described
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.metrics.outputs import SCORE
from tdahub.metrics.suite import MetricSuite

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark

Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]


def tune(
    bench: "Benchmark",
    explainer_cls: type,
    grid: Grid,
    expl_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> BenchmarkResult:
    if "split" in options:
        raise ConfigError(
            "tune always chooses on the tune split and reports on test. Remove split."
        )
    final = evaluate_options(options, "tune")
    if not bench._task.ranked:
        raise ConfigError(f"{bench.task} is never ranked, so it has no best score to tune for.")
    # Made now, so that a misspelt metric does not fail after the whole search.
    suite = MetricSuite(bench.task, final.metrics, official_args=bench._task.metric_args())
    if suite._official is None:
        raise MetricError(f"The official metric of {bench.task} is unregistered; tune needs it.")
    sign = -1 if suite._official.higher_is_better is False else 1
    fixed = as_method(explainer_cls, expl_kwargs, final.batch_size)
    methods = [replace(fixed, kwargs={**(expl_kwargs or {}), **point}) for point in _points(grid)]
    trials: list[dict[str, Any]] = []
    with progress(f"Tuning {fixed.name}", len(methods)) as advance:
        for method in methods:
            trials.append({"expl_kwargs": described(method.kwargs)})
            try:
                trials[-1][SCORE] = run(bench, method, replace(final, split="tune", metrics=None))[
                    SCORE
                ]
            except REFUSALS as error:
                trials[-1]["refusal"] = str(error)
            advance(1)
    scored = [index for index, trial in enumerate(trials) if SCORE in trial]
    if not scored:
        raise ExplainerError(
            f"No point of the grid ran. With {trials[0]['expl_kwargs']}: {trials[0]['refusal']}"
        )
    result = run(bench, methods[max(scored, key=lambda i: sign * trials[i][SCORE])], final)
    result._record, result.trials = result._record.model_copy(update={"trials": trials}), trials
    return result


def _points(grid: Grid) -> list[Mapping[str, Any]]:
    points: list[Mapping[str, Any]]
    if isinstance(grid, Mapping):
        for name, values in grid.items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise ConfigError(f"The grid needs a list of values for {name}: [{values!r:.60}].")
        points = [dict(zip(grid, point, strict=True)) for point in product(*grid.values()) if point]
    else:
        points = list(grid) if isinstance(grid, Iterable) else []
    if not points or not all(isinstance(point, Mapping) for point in points):
        raise ConfigError(
            'The grid must be a dict of non-empty lists, such as {"damping": [0.01, 0.1]}, or a '
            f"list of dicts, not {grid!r:.80}."
        )
    return points
