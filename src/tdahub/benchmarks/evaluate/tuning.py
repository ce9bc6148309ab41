"""Choosing an explainer's arguments on the tune split, and reporting on the test split."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from tdahub._progress import progress
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described
from tdahub.benchmarks.evaluate.comparing import REFUSALS
from tdahub.benchmarks.evaluate.evaluation import run
from tdahub.benchmarks.evaluate.options import Options
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.metrics.outputs import SCORE

Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]


def tune(
    bench: LoadedBenchmark,
    explainer_cls: type,
    grid: Grid,
    expl_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> BenchmarkResult:
    if "split" in options:
        raise ConfigError(
            "tune always chooses on the tune split and reports on test. Remove split."
        )
    final = Options.named("tune", **options)
    if not bench.task.ranked:
        raise ConfigError(
            f"{bench.task.name} is never ranked, so it has no best score to tune for."
        )
    # Made now, so that a misspelt metric does not fail after the whole search.
    suite = bench.suite(final.metrics)
    if suite._official is None:
        raise MetricError(
            f"tune needs the official metric of {bench.task.name}; it is unregistered."
        )
    sign = -1 if suite._official.higher_is_better is False else 1
    fixed = Method(explainer_cls, expl_kwargs, final.batch_size)
    methods = [replace(fixed, kwargs={**(expl_kwargs or {}), **point}) for point in _points(grid)]
    trial_options = replace(final, draw=replace(final.draw, split="tune"), metrics=None)
    trials: list[dict[str, Any]] = []
    with progress(f"Tuning {fixed.name}", len(methods)) as advance:
        for method in methods:
            trials.append({"expl_kwargs": described(method.kwargs)})
            try:
                trials[-1][SCORE] = run(bench, method, trial_options)[SCORE]
            except REFUSALS as error:
                trials[-1]["refusal"] = str(error)
            advance(1)
    scored = [index for index, trial in enumerate(trials) if SCORE in trial]
    if not scored:
        raise ExplainerError(
            f"No point of the grid ran. With {trials[0]['expl_kwargs']}: {trials[0]['refusal']}"
        )
    result = run(bench, methods[max(scored, key=lambda i: sign * trials[i][SCORE])], final)
    return BenchmarkResult(result._record.model_copy(update={"trials": trials}), result._sample)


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
