"""The grid search: arguments are chosen on the tune split, and reported on the test split."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from numbers import Real
from typing import Any

from tdahub._progress import progress
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described
from tdahub.benchmarks.evaluate.evaluation import REFUSALS, Options, Reference, run
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.metrics.outputs import SCORE
from tdahub.results.result import BenchmarkResult

Points = Sequence[Mapping[str, Any]]
Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

# No method in a table gets more tries than this.
GRID_SIZE = 12


@dataclass(frozen=True)
class TunedMethod:
    """A method with the arguments that did best on the tune split, if it had any to choose from."""

    method: Method
    trials: list[dict[str, Any]] = field(default_factory=list)
    at_edge: list[str] = field(default_factory=list)
    merit: float = 0.0

    def run(
        self, bench: LoadedBenchmark, options: Options, reference: Reference | None = None
    ) -> BenchmarkResult:
        result = run(bench, self.method, options, reference)
        result.trials, result.at_edge = self.trials, self.at_edge
        return result


def tune(
    bench: LoadedBenchmark,
    explainer_cls: type,
    grid: Grid | None,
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
    if bench.suite(final.metrics)._official is None:
        raise MetricError(
            f"tune needs the official metric of {bench.task.name}; it is unregistered."
        )
    method = Method(explainer_cls, expl_kwargs, final.batch_size)
    points = declared_points(method) if grid is None else _points(grid)
    if not points:
        raise ConfigError(
            f"{method.name} declares no grid that is left to tune. Pass one as grid=."
        )
    return choose(bench, method, points, final).run(bench, final)


def choose(bench: LoadedBenchmark, method: Method, points: Points, options: Options) -> TunedMethod:
    """Try each of `points` on the tune split. Of equals, the first is the best."""
    methods = [replace(method, kwargs={**(method.kwargs or {}), **point}) for point in points]
    options = replace(options, draw=replace(options.draw, split="tune"), metrics=None)
    bench = options.tuned_on or bench
    trials: list[dict[str, Any]] = [{"expl_kwargs": described(each.kwargs)} for each in methods]
    merits: dict[int, float] = {}
    with progress(f"Tuning {method.name}", len(methods)) as advance:
        for places in _sharing_a_fit(method, points):
            fitted: dict[Any, Any] = {}
            for place in places:
                each = replace(methods[place], warms_up=False, fitted=fitted)
                try:
                    result = run(bench, each, options, intervals=False)
                    trials[place][SCORE], merits[place] = result[SCORE], result.merit
                except REFUSALS as error:
                    trials[place]["refusal"] = str(error)
                advance(1)
    if not merits:
        raise ExplainerError(
            f"No point of the grid ran. With {trials[0]['expl_kwargs']}: {trials[0]['refusal']}"
        )
    best = max(sorted(merits), key=merits.__getitem__)
    scored = [(points[place], merit) for place, merit in sorted(merits.items())]
    return TunedMethod(methods[best], trials, _at_edge(method, scored, merits[best]), merits[best])


def _sharing_a_fit(method: Method, points: Points) -> list[list[int]]:
    """Group the places of points that differ in damping alone, if the method can change that.

    A subclass must define ``set_damping`` itself, as its constructor may do more with the value.
    """
    groups: dict[Any, list[int]] = {}
    can_change = "set_damping" in getattr(method.cls, "__dict__", {})
    for place, point in enumerate(points):
        others = {name: value for name, value in point.items() if name != "damping"}
        rest = tuple(
            (name, x if isinstance(x, Real | str) else id(x)) for name, x in others.items()
        )
        groups.setdefault(rest if can_change and "damping" in point else place, []).append(place)
    return list(groups.values())


def _at_edge(method: Method, scored: list[tuple[Any, float]], best: float) -> list[str]:
    """Name the arguments that do best only at one end of their range, other than the default."""
    defaults = {name: p.default for name, p in inspect.signature(method.cls).parameters.items()}
    winners = [point for point, merit in scored if merit == best]
    names = []
    for name, value in winners[0].items():
        tried = [point[name] for point, _ in scored if name in point]
        if all(isinstance(each, Real) for each in tried) and len(set(tried)) > 2:
            ends = {min(tried), max(tried)}
            if value != defaults.get(name) and all(point.get(name) in ends for point in winners):
                names.append(name)
    return names


def declared_points(method: Method) -> Points:
    """Return the points of the class's ``grid``, less the arguments that the user has set."""
    if (grid := getattr(method.cls, "grid", None)) is None:
        return []
    if len(points := _points(grid)) > GRID_SIZE:
        raise ConfigError(
            f"The grid of {method.name} has {len(points)} points, and each method in a table may "
            f"try {GRID_SIZE}. Shorten it, or search freely with bench.tune(cls, grid)."
        )
    free = [{k: v for k, v in point.items() if k not in (method.kwargs or {})} for point in points]
    return [point for place, point in enumerate(free) if point and point not in free[:place]]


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
