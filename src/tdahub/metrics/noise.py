"""Sampling noise that the per-query values do not show: of subsets, rows and seeds.

Each kind is kept as a few hundred numbers that are linear in the score. So repeats average
them, a paired difference subtracts them, and a result read from JSON can still be compared.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
    FiniteFloat,
    GetPydanticSchema,
    PlainSerializer,
    PositiveInt,
)
from scipy.special import stdtrit
from torch import Tensor

from tdahub.metrics.base import QueryMetric
from tdahub.metrics.intervals import Interval, bootstrap, mean, mean_interval, wilson, within

_QUERY_GROUPS = 5
_ROW_GROUPS = 500
_HELD_OUT_GROUPS = 16


# An array that is stored as a list of finite numbers.
Floats = Annotated[
    np.ndarray,
    GetPydanticSchema(lambda _, schema_of: schema_of(list[FiniteFloat])),
    AfterValidator(np.array),
    PlainSerializer(np.ndarray.tolist),
]


@dataclass(frozen=True, eq=False)
class Noise:
    """How a score moves when what it rests on is drawn again.

    Attributes
    ----------
    kind, parts, counts
        For ``subsets``, a part ``[M]`` for each group of queries: the summed change in their
        scores when a subset is left out. For ``rows``, the influence on the score of groups of
        flipped rows, and of clean rows. For ``held_out``, that of groups of held-out rows or
        queries, and that of each seed. `counts` says how many each part stands for.
    share
        Whether the score is a share, and so lies between 0 and 1.
    by_query
        ``[Q, M]`` or ``[Q, S]``, in the order of the query ids: what the parts were condensed from.
        It is too large for JSON, and serves only to give the noise `of_some` queries.

    Selection adds a third part to ``held_out``. The queries are split in two in several ways, and
    each half selects rows. It holds the gap between the two models, on groups of held-out rows.
    """

    kind: Literal["subsets", "rows", "held_out"]
    parts: Sequence[Floats]
    counts: Sequence[PositiveInt]
    share: bool = False
    by_query: Annotated[Any, Field(exclude=True)] = None

    def fits(self, n_queries: int) -> bool:
        """Return whether stored noise has the shape that its kind needs."""
        sizes = [len(part) for part in self.parts]
        if len(sizes) != len(self.counts) or 0 in sizes:
            return False
        if self.kind == "subsets":
            return len(set(sizes)) == 1 and sum(self.counts) == n_queries
        return len(sizes) == 2 or (len(sizes) == 3 and sizes[2] % self.counts[2] == 0)

    @classmethod
    def of_subsets(cls, changes: np.ndarray) -> "Noise":
        """Condense `changes` ``[Q, M]``, whose rows are in the order of the query ids."""
        groups = [changes[start::_QUERY_GROUPS] for start in range(_QUERY_GROUPS)][: len(changes)]
        parts, counts = [group.sum(0) for group in groups], [len(group) for group in groups]
        return cls("subsets", parts, counts, by_query=changes)

    @classmethod
    def of_rows(cls, flipped: np.ndarray, clean: np.ndarray) -> "Noise":
        """Condense the values of two strata of rows, if the score moves as their two means."""
        return cls("rows", [_grouped(flipped), _grouped(clean)], [len(flipped), len(clean)])

    @classmethod
    def of_held_out(cls, values: np.ndarray, share: bool = False) -> "Noise":
        """Condense `values` ``[S, H]``, of seeds by held-out rows, whose mean is the score."""
        parts = [_grouped(values.mean(0)), _grouped(values.mean(1))]
        return cls("held_out", parts, values.shape[::-1], share, values.T)

    def of_some(self, places: np.ndarray) -> "Noise":
        """Return the noise of some queries' score, given their rising `places` in `by_query`."""
        rows = self.by_query[places]
        return (
            self.of_subsets(rows)
            if self.kind == "subsets"
            else self.of_held_out(rows.T, self.share)
        )

    def with_halves(self, gaps: np.ndarray) -> "Noise":
        """Add `gaps` ``[K, H]`` between the models of two halves of the queries, for K splits."""
        groups = np.array_split(gaps, min(_HELD_OUT_GROUPS, gaps.shape[1]), axis=1)
        part = np.stack([group.mean(1) for group in groups], 1).ravel()
        return replace(self, parts=[*self.parts, part], counts=[*self.counts, len(gaps)])

    def gap_interval(self, other: "Noise", gaps: np.ndarray) -> Interval | None:
        """Return the interval of the mean of `gaps` ``[Q]``: this score less that of `other`."""
        if (self.kind, list(self.counts)) != (other.kind, list(other.counts)):
            return None
        parts = [a - b for a, b in zip(self.parts, other.parts, strict=True)]
        return replace(self, parts=parts).interval(gaps, paired=True)

    def interval(self, values: np.ndarray, *, paired: bool = False) -> Interval | None:
        """Return the interval of the mean of `values` ``[Q]``: scores, or `paired` differences."""
        if self.kind == "rows":
            return self._over_rows(mean(values), paired)
        if self.kind == "held_out":
            interval = self._over_held_out(mean(values), paired)
            return within(interval, (-1.0 if paired else 0.0, 1.0)) if self.share else interval
        if len(values) < 2 or len(self.parts[0]) < 4:
            return None
        half = self._half_width(values)
        if half == 0 and not paired and values[0] == 1:
            return mean_interval(values)
        limit = 2.0 if paired else 1.0
        return within((mean(values) - half, mean(values) + half), (-limit, limit))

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
        """Add the variances from rows, seeds and the selection, with Welch's degrees of freedom."""
        if len(self.parts[0]) < 2:
            return None
        samples = [part for part in self.parts[:2] if len(part) > 1]
        terms = [(part.var(ddof=1) / len(part), len(part) - 1) for part in samples]
        variance = sum(term for term, _ in terms)
        if len(self.parts) == 3:
            gaps = self.parts[2].reshape(self.counts[2], -1)
            whole = np.mean(gaps.mean(1) ** 2) / 2
            terms.append((whole, len(gaps)))
            # Only what the held-out rows agree on is new. The rest is in their own variance.
            variance += max(whole - gaps.var(1, ddof=1).mean() / gaps.shape[1] / 2, 0.0)
        if variance < 1e-30:
            return (score, score) if paired else None  # Equal values show nothing of the spread.
        freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms)
        freedom = max(freedom, min(degrees for _, degrees in terms))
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


class ResampledMetric(QueryMetric):
    """A query metric whose interval must also cover the drawing of its ground truth."""

    def compute(self, prediction: Tensor, ground_truth: Any) -> Mapping[str, Tensor]:
        return self.measure(prediction, ground_truth)[0]

    @abstractmethod
    def measure(self, prediction: Tensor, ground_truth: Any) -> tuple[dict[str, Tensor], list[Any]]:
        """Return key -> ``[B]``, and for each query whatever `noise` needs of it."""

    def noise(self, rows: list[Any]) -> Mapping[str, Noise | None]:
        """Condense what `measure` kept of all queries, in the order of their ids, for each key.

        By default that is the change in a query's score when each subset is left out.
        """
        return {self.name: Noise.of_subsets(np.stack(rows))}
