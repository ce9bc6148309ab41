"""Rank correlations with each observation left out in turn, without visiting every pair.

Arrays are ``[B, M]``. Every sum is of whole numbers, so no rounding depends on the block.
"""

import numpy as np

from tdahub.metrics.ties import centred_ranks, cosine

_VALUES = 2**15  # of the rows that are worked on together, to stay in the processor's cache


def rank_correlation(a: np.ndarray, b: np.ndarray, kendall: bool) -> np.ndarray:
    """Correlate centred ranks: ``[B, 1 + M]``, with all observations and then without each."""
    step = max(1, _VALUES // a.shape[1])
    runs = [slice(start, start + step) for start in range(0, len(a), step)]
    return np.concatenate([_correlation(a[run], b[run], kendall) for run in runs])


def _correlation(a: np.ndarray, b: np.ndarray, kendall: bool) -> np.ndarray:
    sums = []
    for x, y, pairs in ((a, b, _concordance(a, b)), (a, a, _untied(a)), (b, b, _untied(b))):
        if kendall:
            total, lost = pairs.sum(1), 2 * pairs
        else:
            # Leaving out m moves every other centred rank by its sign against m.
            total, lost = (x * y).sum(1), x * y + _above(x, y) + _above(y, x) - pairs
        sums.append(total[:, None] - np.pad(lost, ((0, 0), (1, 0))))
    return cosine(*sums)


def _concordance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return for each m the sum over k of ``sign(a[k] - a[m]) * sign(b[k] - b[m])``.

    Groups of neighbours in `a` are joined in pairs, as in a merge sort. Each joining changes m's
    centred rank in `b` within its group by its signs against the other half.
    """
    n = a.shape[1]
    groups = (a.astype(np.int64) + n) // 2  # equal where `a` is, and in its order

    def within(groups: np.ndarray) -> np.ndarray:
        return centred_ranks(groups * (2 * n) + b) + _above(None, groups)

    total, before = np.zeros_like(a), within(groups)
    while groups.any():
        groups, side = groups >> 1, 2 * (groups & 1) - 1
        after = within(groups)
        total += side * (after - before)
        before = after
    return total


def _above(weights: np.ndarray | None, ranks: np.ndarray) -> np.ndarray:
    """Return for each rank the weight of those above it in its row, less that of those below."""
    bins, sums = _tally(ranks, weights)
    below = sums.cumsum(1)
    return (below[:, -1:] - 2 * below + sums).take(bins)


def _untied(ranks: np.ndarray) -> np.ndarray:
    """Return for each rank how many in its row differ from it."""
    bins, counts = _tally(ranks, None)
    return ranks.shape[1] - counts.take(bins).astype(np.float64)


def _tally(ranks: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each rank's flat place in a table with a column for each value, and that table."""
    columns = (ranks - ranks.min()).astype(np.int64)
    rows, width = len(ranks), columns.max() + 1
    bins = columns + width * np.arange(rows)[:, None]
    sums = np.bincount(bins.ravel(), None if weights is None else weights.ravel(), rows * width)
    return bins, sums.reshape(rows, width)
