"""The records of results on the same queries, and which of their gaps are more than noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isclose

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.results.pictures import Sample
from tdahub.benchmarks.results.result_file import ResultRecord
from tdahub.metrics.intervals import Interval, mean, paired_interval
from tdahub.metrics.outputs import SCORE


@dataclass(frozen=True, eq=False)
class Compared:
    """What a table or a plot shows. Only the process that ran them has `samples` and `bench`."""

    records: Mapping[str, ResultRecord]
    refusals: Mapping[str, str] = field(default_factory=dict)
    baselines: tuple[str, ...] = ()
    reference: str | None = None
    samples: Mapping[str, Sample] = field(default_factory=dict)
    bench: LoadedBenchmark | None = None

    @property
    def builds(self) -> "Sequence[Compared]":
        """What this is made of: one comparison for each card seed."""
        return (self,)

    def gap(self, a: str, b: str, key: str = SCORE) -> tuple[float, Interval | None]:
        """Return `a` less `b`, and the interval of that."""
        return paired(self.records[a], self.records[b], key)

    def beats(self, a: str, b: str) -> bool:
        """Return whether the score of `a` is better than that of `b` beyond noise."""
        first, second = self.records[a], self.records[b]
        # Two perfect scores may differ in their last digit, on every query alike.
        leads = first.merit > second.merit and not isclose(first.merit, second.merit, rel_tol=1e-12)
        interval = self.gap(a, b)[1] if leads and first.pairs(SCORE) else None
        return interval is not None and not interval[0] <= 0 <= interval[1]

    @cached_property
    def ranks(self) -> dict[str, int]:
        scored = {name: r for name, r in self.records.items() if r.ranked and SCORE in r.values}
        ranks: dict[str, int] = {}
        tier: list[str] = []
        for name in sorted(scored, key=lambda name: (-scored[name].merit, name)):
            if any(self.beats(better, name) for better in tier):
                tier = []
            ranks[name] = len(ranks) - len(tier) + 1
            tier.append(name)
        return ranks

    def separation(self, name: str) -> tuple[str, str]:
        """Return who ends the rank above that of `name`: ``(better, beaten)``, beyond noise."""
        order = list(self.ranks)
        beaten = (
            name if any(self.beats(each, name) for each in order) else order[self.ranks[name] - 1]
        )
        return next(each for each in order if self.beats(each, beaten)), beaten


def paired(a: ResultRecord, b: ResultRecord, key: str) -> tuple[float, Interval | None]:
    first, second = a.to_pair(key), b.to_pair(key)
    gap = mean(first - second)
    if a.ci[key] is None or b.ci[key] is None:
        return gap, None
    if gap < 0:  # so that swapping the two mirrors the interval exactly
        interval = paired(b, a, key)[1]
        return gap, None if interval is None else (-interval[1], -interval[0])
    noises = a.noise(key), b.noise(key)
    if noises[0] is None or noises[1] is None:
        return gap, paired_interval(first, second)
    return gap, (noises[0] - noises[1]).interval(first - second, paired=True)
