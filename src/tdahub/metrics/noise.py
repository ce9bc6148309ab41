"""Sampling noise that the per-query values do not show: of subsets, and of training rows.

Each kind is kept as a few hundred numbers that are linear in the score. So repeats average
them, a paired difference subtracts them, and a result read from JSON can still be compared.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

from tdahub.metrics.base import MetricResult, QueryMetric
from tdahub.metrics.intervals import Interval, bootstrap, mean, mean_interval, wilson
from tdahub.metrics.stateful import StatefulMetric

_QUERY_GROUPS = 5
_ROW_GROUPS = 500


@dataclass(frozen=True, eq=False)
class Noise:
    """How a score moves when its ground truth is drawn again.

    For ``subsets``, `parts` has one ``[M]`` array for each group of queries: the sum over the
    group of the change in each query's score when a subset is left out. For ``rows``, it has the
    influence on the score of groups of flipped and of clean rows, and `counts` counts those rows.
    For ``held_out``, it has the same for groups of held-out rows or queries, then for each seed.
    """

    kind: Literal["subsets", "rows", "held_out"]
    parts: Sequence[np.ndarray]
    counts: Sequence[int]

    @classmethod
    def of_subsets(cls, changes: np.ndarray) -> "Noise":
        """Condense `changes` ``[Q, M]``, whose rows are in the order of the query ids."""
        groups = [changes[start::_QUERY_GROUPS] for start in range(_QUERY_GROUPS)][: len(changes)]
        return cls("subsets", [group.sum(0) for group in groups], [len(g) for g in groups])

    @classmethod
    def of_rows(cls, flipped: np.ndarray, clean: np.ndarray) -> "Noise":
        """Condense the values of two strata of rows, if the score moves as their two means."""
        return cls("rows", [_grouped(flipped), _grouped(clean)], [len(flipped), len(clean)])

    @classmethod
    def of_held_out(cls, values: np.ndarray) -> "Noise":
        """Condense `values` ``[S, H]``, of seeds by held-out rows, whose mean is the score."""
        parts = [_grouped(values.mean(0)), _grouped(values.mean(1))]
        return cls("held_out", parts, values.shape[::-1])

    def __sub__(self, other: "Noise") -> "Noise":
        parts = [a - b for a, b in zip(self.parts, other.parts, strict=True)]
        return Noise(self.kind, parts, self.counts)

    def interval(self, values: np.ndarray, *, paired: bool = False) -> Interval | None:
        """Return the interval of the mean of `values` ``[Q]``: scores, or `paired` differences."""
        if self.kind == "rows":
            return self._over_rows(mean(values), paired)
        if self.kind == "held_out":
            return self._over_held_out(mean(values), paired)
        if len(values) < 2 or len(self.parts[0]) < 4:
            return None
        half = self._half_width(values)
        if half == 0 and not paired and values[0] == 1:
            return mean_interval(values)
        limit = 2.0 if paired else 1.0
        return max(mean(values) - half, -limit), min(mean(values) + half, limit)

    def _over_rows(self, score: float, paired: bool) -> Interval | None:
        if min(self.counts) < 2:
            return None
        floor = self.counts[0] / sum(self.counts) / 2
        low, high = bootstrap(score, *self.parts)
        if paired:
            return low, high
        if low == high and score != 0.5:
            # Every flipped row is on one side of every clean row, which no resample changes.
            shares = wilson(min(self.counts) if score > 0.5 else 0, min(self.counts))
            low, high = (floor + (1 - 2 * floor) * share for share in shares)
        return min(max(low, floor), score), max(min(high, 1 - floor), score)

    def _over_held_out(self, score: float, paired: bool) -> Interval | None:
        """Add the variances from rows and from seeds, with Welch's degrees of freedom."""
        terms = [
            (part.var(ddof=1) / len(part), len(part) - 1) for part in self.parts if part[1:].size
        ]
        if len(self.parts[0]) < 2:
            return None
        if (variance := sum(term for term, _ in terms)) < 1e-30:
            return (score, score) if paired else None  # Equal values show nothing of the spread.
        freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms)
        half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
        return score - half, score + half

    def _half_width(self, values: np.ndarray) -> float:
        """Add the variance from queries to the jackknife's from subsets, as crossed effects."""
        n_queries, n_subsets = len(values), len(self.parts[0])
        sizes = np.array(self.counts)[:, None]
        groups = np.stack(self.parts) / sizes
        groups -= groups.mean(1, keepdims=True)
        overall = (groups * sizes).sum(0) / n_queries
        jackknife = (n_subsets - 1) / n_subsets
        subsets = jackknife * (overall**2).sum()
        queries = np.sort(values - mean(values)).var(ddof=1) / n_queries
        # Both of those hold the noise that is particular to one query and one subset.
        shared = jackknife * (sizes * (groups - overall) ** 2).sum() / (len(sizes) - 1) / n_queries
        variance = max(queries + subsets - shared, queries, subsets)
        if variance < 1e-30:
            return 0.0
        freedom = variance**2 / (queries**2 / (n_queries - 1) + subsets**2 / (n_subsets - 1))
        return float(stdtrit(max(freedom, 1.0), 0.975)) * math.sqrt(variance)


def _grouped(values: np.ndarray) -> np.ndarray:
    """Return at most `_ROW_GROUPS` numbers whose mean varies as that of `values` does."""
    groups = min(len(values), _ROW_GROUPS)
    sums = np.bincount(np.arange(len(values)) % groups, values - mean(values))
    return sums * groups / len(values)


class SeededMetric(QueryMetric):
    """A query metric whose interval must also cover the seeds that models were retrained under."""

    def compute(self, prediction: Tensor, ground_truth: Any) -> Mapping[str, Tensor]:
        return {key: v.mean(0) for key, v in self.by_seed(prediction, ground_truth).items()}

    @abstractmethod
    def by_seed(self, prediction: Tensor, ground_truth: Any) -> dict[str, Tensor]:
        """Return key -> ``[S, B]``."""


class HeldOutMetric(StatefulMetric):
    """A metric of the whole run that has an interval, as it is a mean over held-out rows."""

    def compute(self) -> MetricResult:
        return MetricResult(self.name, {}, {key: v.mean() for key, v in self.measure().items()})

    @abstractmethod
    def measure(self) -> dict[str, np.ndarray]:
        """Return key -> ``[S, H]``, by training seed and held-out row."""


class ResampledMetric(QueryMetric):
    """A query metric whose interval must also cover the drawing of its ground truth."""

    def compute(self, prediction: Tensor, ground_truth: Any) -> Mapping[str, Tensor]:
        return {self.name: self.measure(prediction, ground_truth)[0]}

    @abstractmethod
    def measure(self, prediction: Tensor, ground_truth: Any) -> tuple[Tensor, list[Any]]:
        """Return the scores ``[B]``, and for each query whatever `noise` needs of it."""

    @abstractmethod
    def noise(self, rows: list[Any]) -> Noise | None:
        """Condense what `measure` kept of all queries, in the order of their ids."""
