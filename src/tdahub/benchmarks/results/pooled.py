"""Comparisons of one card under several seeds, as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tdahub.benchmarks.results.compared import Compared
from tdahub.benchmarks.results.result_file import ResultRecord
from tdahub.errors import MetricError
from tdahub.metrics.intervals import UNLIMITED, Interval
from tdahub.metrics.outputs import SCORE
from tdahub.metrics.pooling import SeedScore, pool
from tdahub.metrics.registry import available_metrics, metric_class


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
        least, most = _limits(self.records[a], key)
        return pool(gaps, (least - most, most - least))


def pooled(seeds: Sequence[Compared]) -> Compared:
    """An explainer that one seed refuses has no score: its other seeds would flatter it."""
    first, *others = seeds
    if not others:
        return first
    _check_poolable(seeds)
    refusals = {name: reason for seed in seeds for name, reason in seed.refusals.items()}
    names = [name for name in first.records if all(name in seed.records for seed in others)]
    records = {name: _pooled_record([seed.records[name] for seed in seeds]) for name in names}
    samples = {name: sample for name, sample in first.samples.items() if name in records}
    return Pooled(records, refusals, first.baselines, first.reference, samples, first.bench, seeds)


def _check_poolable(seeds: Sequence[Compared]) -> None:
    firsts = [next(iter(seed.records.values())) for seed in seeds if seed.records]
    kinds = {(each.task, each.label, each.split) for each in firsts}
    if len(kinds) > 1 or len({each.fingerprint for each in firsts}) < len(firsts):
        given = ", ".join(f"{r.bench_id} ({r.fingerprint[:8]}, {r.split} split)" for r in firsts)
        raise MetricError(
            f"Only different builds of one card, on the same split, can be pooled. Got {given}."
        )


def _pooled_record(records: Sequence[ResultRecord]) -> ResultRecord:
    keys = [key for key in records[0].values if all(key in each.values for each in records)]
    found = {
        key: pool(
            [SeedScore(r.values[key], r.ci[key], _by_query(r, key)) for r in records],
            _limits(records[0], key),
        )
        for key in keys
    }
    failed = (each.audit for each in records if each.audit and not each.audit.passed)
    changes: dict[str, Any] = {
        "values": {key: value for key, (value, _) in found.items()},
        "ci": {key: interval for key, (_, interval) in found.items()},
        "caveats": list(dict.fromkeys(caveat for each in records for caveat in each.caveats)),
        "cached": any(each.cached for each in records),
        "audit": next(failed, records[0].audit),
    }
    for name in ("seconds", "setup_seconds", "seconds_per_query"):
        costs = [getattr(each, name) for each in records]
        changes[name] = None if None in costs else fmean(costs)
    return records[0].model_copy(update=changes)


def _limits(record: ResultRecord, key: str) -> Interval:
    name = record.outputs[key].metric
    # A result from JSON may be of a metric that is not installed here.
    return metric_class(name)._limits if key == SCORE and name in available_metrics() else UNLIMITED


def _by_query(record: ResultRecord, key: str) -> dict[int, float]:
    return dict(zip(record.query_ids, record.per_query.get(key, ()), strict=False))
