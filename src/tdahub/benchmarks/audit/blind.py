"""The best ranking that is the same for all queries, found by looking at the truth."""

from itertools import permutations

import torch
from torch import Tensor

from tdahub.metrics.builtin.average_precision import AveragePrecision
from tdahub.metrics.builtin.reciprocal_rank import ReciprocalRank
from tdahub.metrics.builtin.top_k_precision import TopKPrecision
from tdahub.metrics.builtin.top_k_recall import TopKRecall

_MOST_TO_PERMUTE = 7


def best_blind_ranking(metric: object, relevant: Tensor) -> Tensor | None:
    """Return scores ``[N]`` that no other beats over the queries of `relevant` ``[Q, N]``.

    It is None where that is not known: for other metrics, and for sets that overlap in part.
    """
    if type(metric) is TopKPrecision:
        return relevant.sum(0).double()
    sets, counts = relevant.unique(dim=0, return_counts=True)
    if sets.sum(0).max() > 1:
        return None
    if type(metric) in (ReciprocalRank, TopKRecall):  # Only a set's first row counts.
        return counts.double() @ (sets & (sets.cumsum(1) == 1)).double()
    if type(metric) is not AveragePrecision:
        return None
    # A row's precision grows with those of its set above it, so each set stays in one piece.
    sizes = sets.sum(1).tolist()
    if len(set(sizes)) == 1:
        order = counts.argsort(descending=True, stable=True).tolist()
    elif len(sets) <= _MOST_TO_PERMUTE:
        orders = permutations(range(len(sets)))
        order = list(max(orders, key=lambda order: _summed_precision(order, sizes, counts)))
    else:
        return None
    return torch.arange(len(sets), 0, -1).double() @ sets[order].double()


def _summed_precision(order: tuple[int, ...], sizes: list[int], counts: Tensor) -> float:
    total, above = 0.0, 0
    for index in order:
        places = torch.arange(1, sizes[index] + 1, dtype=torch.float64)
        total += float(counts[index] * (places / (above + places)).mean())
        above += sizes[index]
    return total
