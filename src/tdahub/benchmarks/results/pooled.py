"""Comparisons of one card under several seeds, as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tdahub.benchmarks.results.compared import Compared
from tdahub.benchmarks.results.result_file import ResultRecord
from tdahub.metrics.intervals import Interval
from tdahub.metrics.outputs import SCORE
from tdahub.metrics.pooling import SeedScore, pool


@dataclass(frozen=True, eq=False)
class Pooled(Compared):
    """Its records have the pooled values, intervals and costs, and all else of the first seed."""

    seeds: Sequence[Compared] = ()

    @property
    def builds(self) -> Sequence[Compared]:
        return self.seeds

    def gap(self, a: str, b: str, key: str = SCORE) -> tuple[float, Interval | None]:
        gaps = []
        for seed in self.seeds:
            first, second = (_by_query(seed.records[name], key) for name in (a, b))
            gaps.append(SeedScore(*seed.gap(a, b, key), {q: first[q] - second[q] for q in first}))
        return pool(gaps)


def pooled(seeds: Sequence[Compared]) -> Compared:
    """An explainer that one seed refuses has no score: its other seeds would flatter it."""
    first, *others = seeds
    if not others:
        return first
    refusals = {name: reason for seed in seeds for name, reason in seed.refusals.items()}
    names = [name for name in first.records if all(name in seed.records for seed in others)]
    records = {name: _pooled_record([seed.records[name] for seed in seeds]) for name in names}
    samples = {name: sample for name, sample in first.samples.items() if name in records}
    return Pooled(records, refusals, first.baselines, first.reference, samples, first.bench, seeds)


def _pooled_record(records: Sequence[ResultRecord]) -> ResultRecord:
    keys = [key for key in records[0].values if all(key in each.values for each in records)]
    found = {
        key: pool([SeedScore(r.values[key], r.ci[key], _by_query(r, key)) for r in records])
        for key in keys
    }
    changes: dict[str, Any] = {
        "values": {key: value for key, (value, _) in found.items()},
        "ci": {key: interval for key, (_, interval) in found.items()},
        "caveats": list(dict.fromkeys(caveat for each in records for caveat in each.caveats)),
    }
    for name in ("seconds", "setup_seconds", "seconds_per_query"):
        costs = [getattr(each, name) for each in records]
        changes[name] = None if None in costs else fmean(costs)
    return records[0].model_copy(update=changes)


def _by_query(record: ResultRecord, key: str) -> dict[int, float]:
    return dict(zip(record.query_ids, record.per_query.get(key, ()), strict=False))
