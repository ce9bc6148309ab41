"""One benchmark's results by card seed and method: their means, paired gaps and ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tdahub.errors import MetricError
from tdahub.metrics.intervals import UNLIMITED, Interval, is_binary, mean, paired_interval, within
from tdahub.metrics.outputs import SCORE, Output
from tdahub.metrics.registry import available_metrics, metric_class
from tdahub.results.overall import ROUNDING, Standing
from tdahub.results.result import BenchmarkResult
from tdahub.results.verdict import Verdict

Results = Mapping[str, BenchmarkResult]  # by method, on one build of a benchmark

# A table of more methods than this has too many pairs to test the obvious ones.
_ALL_PAIRS = 40
# A gap of fewer standard errors than this is obviously noise.
_NOISE = 1.5
_Z = NormalDist().inv_cdf(0.975)


class Score(NamedTuple):
    """A score or a paired difference.

    If its noise is that of its queries, it has their `ids` and `values`, both ``[Q]``.
    """

    value: float
    interval: Interval | None
    ids: np.ndarray = np.empty(0)
    values: np.ndarray = np.empty(0)


@dataclass(frozen=True, eq=False)
class Standings:
    """What every table, plot, audit and board compares: ``results[seed][method]``.

    A score is the mean over seeds. A method that lacks a result under any seed has none, since its
    other results would flatter it.

    Attributes
    ----------
    refusals
        Method -> why it has no result.
    baselines
        The trivial methods.
    reference
        The method that pairwise metrics compared the others with.
    untitled
        What to call a table that has no result to name its benchmark.
    """

    results: Sequence[Results]
    refusals: Mapping[str, str] = field(default_factory=dict)
    baselines: Sequence[str] = ()
    reference: str | None = None
    untitled: str = "No results"

    def __post_init__(self) -> None:
        for results in self.results:
            _check_comparable(results)
        _check_poolable([next(iter(results.values())) for results in self.results if results])

    @cached_property
    def runs(self) -> dict[str, list[BenchmarkResult]]:
        """Method -> all its results, for the methods that have a score."""
        builds = self.results
        names = (name for name in builds[0] if all(name in results for results in builds))
        return {name: [results[name] for results in builds] for name in names}

    @property
    def first(self) -> BenchmarkResult | None:
        """A result that stands for the benchmark and its queries."""
        return next((runs[0] for runs in self.runs.values()), None)

    @property
    def title(self) -> str:
        return self.first.bench_id if self.first else self.untitled

    @property
    def seeds(self) -> int:
        return len(self.results)

    @property
    def audit(self) -> Verdict | None:
        """The verdict on the first build, unless another has failed its audit."""
        audits = [run.audit for run in next(iter(self.runs.values()), ())] or [None]
        return next((audit for audit in audits if audit and not audit.passed), audits[0])

    def keys(self, name: str) -> list[str]:
        runs = self.runs[name]
        return [key for key in runs[0] if all(key in run for run in runs)]

    def caveats(self, name: str) -> list[str]:
        return list(dict.fromkeys(text for run in self.runs.get(name, ()) for text in run.caveats))

    def cost(self, name: str, kind: str) -> float | None:
        """Return the mean of the results' attribute `kind`, if that is the cost of the method.

        Costs on other hardware than the first method's would not compare, so they are None.
        """
        runs, firsts = self.runs.get(name, ()), next(iter(self.runs.values()), ())
        pairs = zip(runs, firsts, strict=False)
        costs = [getattr(a, kind) for a, b in pairs if a.is_timed and a.hardware == b.hardware]
        return fmean(costs) if runs and len(costs) == len(runs) and None not in costs else None

    def score(self, name: str, key: str = SCORE) -> Score:
        def estimate(results: Results) -> Score:
            output = results[name].sorted_output(key)
            return _estimate(results[name], output.value, output.interval, output.values)

        return self._pooled(estimate, lambda results: _limits(results[name], key))

    def gap(self, a: str, b: str, key: str = SCORE) -> Score:
        """Return `a` less `b`, paired by seed and query."""

        def estimate(results: Results) -> Score:
            first, second = results[a].sorted_output(key), results[b].sorted_output(key)
            return _estimate(results[a], *_paired(first, second), first.values - second.values)

        def limits(results: Results) -> Interval:
            least, most = _limits(results[a], key)
            return least - most, most - least

        return self._pooled(estimate, limits)

    def _pooled(
        self, estimate: Callable[[Results], Score], limits: Callable[[Results], Interval]
    ) -> Score:
        found = [estimate(results) for results in self.results]
        if len(found) == 1:
            return found[0]
        least, most = zip(*map(limits, self.results), strict=True)
        return over_seeds(found, (min(least), max(most)))

    @cached_property
    def merits(self) -> dict[str, float]:
        """Method -> its score, signed so that more is better, from the best down."""
        scored = {name: runs for name, runs in self.runs.items() if SCORE in self.keys(name)}
        merits = {name: fmean(run.merit for run in runs) for name, runs in scored.items()}
        return dict(sorted(merits.items(), key=lambda item: (-item[1], item[0])))

    def beats(self, a: str, b: str) -> bool:
        """Return whether the score of `a` is better than that of `b` beyond noise."""
        first, second = self.merits[a], self.merits[b]
        if first < second or math.isclose(first, second, rel_tol=ROUNDING):
            return False
        interval = self.gap(a, b).interval
        return interval is not None and not interval[0] <= 0 <= interval[1]

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Method -> one plus the number of methods that beat it, from the best score down."""
        return {name: standing.best for name, standing in self.places.items()}

    @cached_property
    def places(self) -> dict[str, Standing]:
        """Method -> its places: after those that beat it, and before those that it beats."""
        names = [name for name in self.merits if self.runs[name][0].ranked]
        # Both are [worse, better].
        beaten, in_doubt = np.zeros((len(names),) * 2, bool), np.tri(len(names), k=-1, dtype=bool)
        if len(names) > _ALL_PAIRS and self.seeds == 1:
            beaten, tied = self._obvious(names)
            in_doubt &= ~(beaten | tied)
        for worse, better in np.argwhere(in_doubt).tolist():
            beaten[worse, better] = self.beats(names[better], names[worse])
        best, worst = (1 + beaten.sum(1)).tolist(), (len(names) - beaten.sum(0)).tolist()
        return {
            name: Standing(self.merits[name], best[row], worst[row])
            for row, name in enumerate(names)
        }

    def _obvious(self, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs whose intervals do not overlap, and those too close to differ."""
        from scipy.spatial.distance import cdist

        merits = np.array([self.merits[name] for name in names])
        leads = merits - merits[:, None]
        sign = -1 if self.runs[names[0]][0].higher_is_better[SCORE] is False else 1
        intervals = np.array([self.score(name).interval or UNLIMITED for name in names])
        worst, best = np.sort(sign * intervals).T
        is_apart = worst - best[:, None] > ROUNDING * abs(merits).max()
        points = np.array([_point(self.runs[name][0]) for name in names])
        return is_apart, leads <= _NOISE * cdist(points, points)


def _estimate(
    result: BenchmarkResult, value: float, interval: Interval | None, values: np.ndarray
) -> Score:
    # Imported truth is the same under every seed, and its noise does not show in the queries.
    if len(values) == 1 or result.credit:
        return Score(value, interval)
    return Score(value, interval, result.sorted_ids, values)


@lru_cache(maxsize=2**17)  # A review ranks the same entries again after each commit.
def _paired(a: Output, b: Output) -> tuple[float, Interval | None]:
    gaps = a.values - b.values
    gap = mean(gaps)
    if a.interval is None or b.interval is None:
        return gap, None
    if gap < 0:  # so that swapping the two mirrors the interval exactly
        interval = _paired(b, a)[1]
        return gap, interval and (-interval[1], -interval[0])
    if a.noise and b.noise:
        return gap, a.noise.gap_interval(b.noise, gaps)
    return gap, paired_interval(a.values, b.values)


def _point(result: BenchmarkResult) -> np.ndarray:
    """Place a score so that its distance to another is at most the standard error of their gap."""
    output = result.sorted_output(SCORE)
    noise = output.noise
    samples = noise.parts[:2] if noise and noise.kind != "subsets" else [output.values]
    return np.concatenate([(sample - sample.mean()) / len(sample) for sample in samples])


def _limits(result: BenchmarkResult, key: str) -> Interval:
    output = result.outputs[key]
    if output.noise.share if output.noise else is_binary(output.values):
        return 0.0, 1.0
    # A result from JSON may be of a metric that is not installed here.
    if key == SCORE and output.metric in available_metrics():
        return metric_class(output.metric)._limits
    return UNLIMITED


def _check_comparable(results: Results) -> None:
    for b, second in results.items():
        if not isinstance(second, BenchmarkResult):
            raise MetricError(f"{b} must be a BenchmarkResult, not a {type(second).__name__}.")
        a, first = next(iter(results.items()))
        if first.fingerprint != second.fingerprint:
            raise MetricError(
                f"{a} and {b} come from different benchmarks: {first.bench_id} has the fingerprint "
                f"{first.fingerprint[:12]}, and {second.bench_id} {second.fingerprint[:12]}. "
                "Evaluate both on one bundle."
            )
        if first.split != second.split or not np.array_equal(first.sorted_ids, second.sorted_ids):
            raise MetricError(
                f"{a} and {b} were scored on different queries: {first.n_queries} of the "
                f"{first.split} split and {second.n_queries} of the {second.split} split. Use the "
                "same split, max_eval_n and eval_seed."
            )


def _check_poolable(builds: Sequence[BenchmarkResult]) -> None:
    kinds = {(each.task, each.label, each.split, each.recipe) for each in builds}
    if len(kinds) > 1 or len({each.fingerprint for each in builds}) < len(builds):
        given = ", ".join(f"{r.bench_id} ({r.fingerprint[:8]}, {r.split} split)" for r in builds)
        raise MetricError(
            "Only different builds of one card, with the same data and code and on the same split, "
            f"can be pooled. Got {given}."
        )


def over_seeds(seeds: Sequence[Score], limits: Interval = UNLIMITED) -> Score:
    """Return the mean of `seeds`, with an interval for the mean over all seeds.

    Their spread shows all noise but that of the queries which they share. So that is added.
    The interval ends at the `limits` of what the score can be.
    """
    count, centre = len(seeds), fmean(seed.value for seed in seeds)
    widths = [seed.interval[1] - seed.interval[0] for seed in seeds if seed.interval]
    if len(widths) < count:
        return Score(centre, None)
    own = fmean((width / 2 / _Z) ** 2 for width in widths)
    between = variance(seed.value for seed in seeds) / count
    shared = own  # Without values by query, all of a seed's noise may be shared.
    if all(len(seed.ids) > 1 for seed in seeds):
        shared = max(fmean(_covariance(*pair) for pair in combinations(seeds, 2)), 0.0)
    # With so few seeds Welch's interval covers as little as 92 %, and Banerjee's up to 98 %.
    freedom = (count - 1) * (1 + shared / max(between, 1e-30)) ** 2
    welch = float(stdtrit(min(freedom, 1e9), 0.975)) * math.sqrt(between + shared)
    banerjee = math.sqrt(float(stdtrit(count - 1, 0.975)) ** 2 * between + _Z**2 * shared)
    # Seeds that agree by luck must not make a noisy score look exact.
    half = max(math.sqrt(welch * banerjee), _Z / 2 * math.sqrt(own / count))
    return seeds[0]._replace(value=centre, interval=within((centre - half, centre + half), limits))


def _covariance(a: Score, b: Score) -> float:
    """Return the covariance of two means that comes from the queries which both have."""
    m, n = len(a.ids), len(b.ids)
    if min(m, n) < 2:
        return 0.0
    _, in_a, in_b = np.intersect1d(a.ids, b.ids, return_indices=True)
    products = (a.values[in_a] - a.values.mean()) * (b.values[in_b] - b.values.mean())
    return math.fsum(products.tolist()) / math.sqrt(m * (m - 1) * n * (n - 1))
