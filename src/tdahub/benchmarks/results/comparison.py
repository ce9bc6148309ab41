"""Several explainers on one benchmark, and which of their gaps are more than noise."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tdahub._progress import notice
from tdahub.benchmarks.evaluate.evaluation import Options, Reference, as_method, run
from tdahub.benchmarks.explain.attribution import Method
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.benchmarks.results.result_file import (
    ComparisonRecord,
    ResultRecord,
    parse,
    read_json,
    write_json,
)
from tdahub.config.names import suggest
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.explainers.registry import resolve_explainer
from tdahub.metrics.base import UndefinedScore
from tdahub.metrics.intervals import Interval, mean, paired_interval
from tdahub.metrics.outputs import SCORE
from tdahub.metrics.suite import metric_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tdahub.benchmarks.benchmark import Benchmark

_BASELINES = ("random", "same_label", "input_similarity")
# A method that cannot run here, or whose valid attributions have no score. Not a broken one.
REFUSALS = (ExplainerError, UndefinedScore)


class UnfinishedComparison(MetricError):
    """A method's attributions could not be scored. `partial` compares those before it."""

    partial: "Comparison"


class Comparison:
    """Results on the same queries of the same benchmark, new or read from JSON.

    Attributes
    ----------
    results
        Name -> result.
    refusals
        Name -> why that explainer has no result.
    baselines
        The names of the trivial baselines among them.
    reference
        The name that pairwise metrics compared the others with.
    """

    def __init__(
        self,
        results: Mapping[str, BenchmarkResult],
        refusals: Mapping[str, str] | None = None,
        *,
        baselines: Iterable[str] = (),
        reference: str | None = None,
    ) -> None:
        self.results = dict(results)
        self.refusals = dict(refusals or {})
        self.baselines = tuple(baselines)
        self.reference = reference
        for name in self.results:
            _check_comparable(self.results, next(iter(self.results)), name)
        benchmarks = (result._benchmark for result in self.results.values())
        self._benchmark = next((bench for bench in benchmarks if bench is not None), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_dict, (self.to_dict(), "The comparison")

    def difference(self, a: str, b: str, key: str = SCORE) -> tuple[float, float, float]:
        """Return ``(mean, low, high)`` of `a` minus `b`: a 95 % interval, paired by query."""
        first, second = self._result(a), self._result(b)
        gap, interval = _paired(first, second, key)
        if interval is None:
            raise MetricError(
                f"{key} has no interval on these {first.n_queries} queries of {first.task}, so its "
                f"difference, {gap:.4g}, has none."
            )
        return gap, *interval

    def _result(self, name: str) -> BenchmarkResult:
        if name in self.refusals:
            raise MetricError(f"{name} has no result: {self.refusals[name]}")
        if name not in self.results:
            raise MetricError(f"{name!r} is not in this comparison. {suggest(name, self.results)}")
        return self.results[name]

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Name -> rank by score, best first, such as 1, 1, 3. Empty if the task is never ranked.

        Going down the scores, a method shares the current rank unless one that holds it beats it
        beyond noise.
        """
        scored = {name: r for name, r in self.results.items() if r.ranked and SCORE in r}
        sign = {n: -1 if r.higher_is_better[SCORE] is False else 1 for n, r in scored.items()}
        ranks: dict[str, int] = {}
        tier: list[str] = []
        for name in sorted(scored, key=lambda name: (-sign[name] * scored[name][SCORE], name)):
            if any(_differ(scored[better], scored[name]) for better in tier):
                tier = []
            ranks[name] = len(ranks) - len(tier) + 1
            tier.append(name)
        return ranks

    def to_dict(self) -> dict[str, Any]:
        record = ComparisonRecord(
            results={name: result.to_dict() for name, result in self.results.items()},
            refusals=self.refusals,
            baselines=list(self.baselines),
            reference=self.reference,
        )
        return {**record.model_dump(), "ranks": dict(self.ranks)}

    def to_json(self, path: str | Path | None = None) -> str:
        """Return everything as JSON, and write it to `path` if there is one."""
        return write_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, path: str | Path) -> "Comparison":
        """Read what `to_json` wrote."""
        return _from_dict(read_json(path), str(path))

    def to_csv(self, path: str | Path | None = None) -> str:
        """Return the table as CSV, and write it to `path` if there is one."""
        return _reporting().export(self, "csv", path)

    def to_markdown(self, path: str | Path | None = None) -> str:
        """Return the table as Markdown, and write it to `path` if there is one."""
        return _reporting().export(self, "markdown", path)

    def to_latex(self, path: str | Path | None = None) -> str:
        """Return the table as LaTeX, and write it to `path` if there is one."""
        return _reporting().export(self, "latex", path)

    def to_html(self, path: str | Path) -> None:
        """Write the table and its pictures as one self-contained page."""
        _reporting().write_html([self], path)

    def plot(self, kind: str = "scores") -> "Figure":
        """Draw the scores with their intervals, or another `kind` of picture."""
        return _reporting().plot(self, kind)

    def __repr__(self) -> str:
        return _reporting().export(self, "text")

    def _repr_html_(self) -> str:
        return _reporting().export(self, "html")


def _reporting() -> Any:
    from tdahub.benchmarks.results import reporting

    return reporting


def _from_dict(data: Any, where: str) -> Comparison:
    record = parse(ComparisonRecord, data, where)
    results = {
        name: BenchmarkResult(parse(ResultRecord, result, f"{where}, at {name},"))
        for name, result in record.results.items()
    }
    return Comparison(
        results, record.refusals, baselines=record.baselines, reference=record.reference
    )


def _check_comparable(results: Mapping[str, BenchmarkResult], a: str, b: str) -> None:
    first, second = results[a], results[b]
    if not isinstance(second, BenchmarkResult):
        raise MetricError(f"{b} must be a BenchmarkResult, not a {type(second).__name__}.")
    if first.fingerprint != second.fingerprint:
        raise MetricError(
            f"{a} and {b} come from different benchmarks: {first.bench_id} has the fingerprint "
            f"{first.fingerprint[:12]}, and {second.bench_id} {second.fingerprint[:12]}. Evaluate "
            "both on one bundle."
        )
    if first.split != second.split or sorted(first.query_ids) != sorted(second.query_ids):
        raise MetricError(
            f"{a} and {b} were scored on different queries: {first.n_queries} of the "
            f"{first.split} split and {second.n_queries} of the {second.split} split. Use the same "
            "split, max_eval_n and eval_seed."
        )


def _paired(a: BenchmarkResult, b: BenchmarkResult, key: str) -> tuple[float, Interval | None]:
    first, second = (result._column(key)[np.argsort(result.query_ids)] for result in (a, b))
    gap = mean(first - second)
    if a.ci[key] is None or b.ci[key] is None:
        return gap, None
    if gap < 0:  # so that swapping the two mirrors the interval exactly
        interval = _paired(b, a, key)[1]
        return gap, None if interval is None else (-interval[1], -interval[0])
    noises = a._noise(key), b._noise(key)
    if noises[0] is None or noises[1] is None:
        return gap, paired_interval(first, second)
    return gap, (noises[0] - noises[1]).interval(first - second, paired=True)


def _differ(a: BenchmarkResult, b: BenchmarkResult) -> bool:
    interval = _paired(a, b, SCORE)[1] if SCORE in a.per_query else None
    return interval is not None and not interval[0] <= 0 <= interval[1]


def evaluate_options(given: Mapping[str, Any], function: str) -> Options:
    known = [field.name for field in fields(Options)]
    for name in set(given) - set(known):
        raise ConfigError(f"{function} has no option {name!r}. {suggest(name, known)}")
    # As a list, since an iterator of metrics would serve the first method only.
    return Options(**{**given, "metrics": metric_list(given.get("metrics"))})


def compare(
    bench: "Benchmark", methods: Mapping[str, Any], *, baselines: bool = True, **options: Any
) -> Comparison:
    shared = evaluate_options(options, "compare")
    if not isinstance(methods, Mapping) or not methods:
        raise ConfigError(
            'compare needs a dict of methods: {"name": (explainer_cls, expl_kwargs)}.'
        )
    runs = {name: (_method(name, spec, shared), shared) for name, spec in methods.items()}
    trivial = []
    # Nobody cached the baselines that were not asked for, and they are quick to compute.
    uncached = replace(shared, cache_dir=None, use_cached_expl=False, explanations_repo=None)
    for name in _BASELINES:
        cls = resolve_explainer(name)
        asked = [
            key for key, (method, _) in runs.items() if method.cls is cls and not method.kwargs
        ]
        trivial += asked
        if baselines and not asked:
            while name in runs:
                name += "_baseline"
            runs[name] = Method(cls, None, shared.batch_size), uncached
            trivial.append(name)
    results: dict[str, BenchmarkResult] = {}
    refusals: dict[str, str] = {}

    def so_far() -> Comparison:
        first = next(iter(results)) if reference.used else None
        done = [name for name in trivial if name in results or name in refusals]
        comparison = Comparison(results, refusals, baselines=done, reference=first)
        comparison._benchmark = bench
        return comparison

    with tempfile.TemporaryDirectory(prefix="tdahub-") as folder:
        reference = Reference(Path(folder))
        for name, (method, method_options) in runs.items():
            try:
                results[name] = run(bench, method, method_options, reference)
                reference.ready = True
            except REFUSALS as error:
                refusals[name] = str(error)
            except MetricError as error:
                unfinished = UnfinishedComparison(f"While scoring {name}: {error}")
                unfinished.partial = so_far()
                raise unfinished from error
    if reference.used and (first := next(iter(runs))) not in results:
        notice(f"{first} has no result, so pairwise metrics compare with {next(iter(results))}.")
    return so_far()


def _method(name: Any, spec: Any, options: Options) -> Method:
    pair = spec if isinstance(spec, tuple | list) else (spec, None)
    if not isinstance(name, str) or len(pair) != 2:
        raise ConfigError(
            f'Give a method as "name": (explainer_cls, expl_kwargs), not {name!r}: {spec!r:.80}.'
        )
    return as_method(pair[0], pair[1], options.batch_size)
