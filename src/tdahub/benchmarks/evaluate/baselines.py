"""The trivial scores, which ignore the model or ignore the query, in families."""

from dataclasses import dataclass, replace
from itertools import permutations, product

import torch
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.rows import Draw
from tdahub.benchmarks.evaluate.evaluation import Options
from tdahub.benchmarks.evaluate.grid_search import Points, TunedMethod, choose
from tdahub.errors import ExplainerError, MetricError
from tdahub.explainers.registry import resolve_explainer
from tdahub.metrics.builtin.retrieval import (
    AveragePrecision,
    ReciprocalRank,
    TopKPrecision,
    TopKRecall,
)

_MOST_TO_PERMUTE = 7
_TUNE_QUERIES = 100  # enough to tell a family's members apart
_BY_LABEL: Points = ({}, {"within_label": True})


@dataclass(frozen=True)
class Family:
    """A built-in explainer's name, and the arguments that make its members."""

    name: str
    members: Points = ({},)

    def best(self, bench: LoadedBenchmark, options: Options) -> TunedMethod:
        """Return the best member on the tune split or, where there is no best, the first."""
        first = Method(resolve_explainer(self.name), None, options.batch_size, use_model=False)
        most = min(options.draw.max_eval_n or _TUNE_QUERIES, _TUNE_QUERIES)
        draw = Draw(most, options.draw.eval_seed, "tune")
        if not self.members[1:] or not bench.task.ranked or not _has_queries(bench, draw):
            return TunedMethod(first)
        try:
            return choose(bench, first, self.members, replace(options, draw=draw, repeats=1))
        except ExplainerError:  # Running it gives the reason.
            return TunedMethod(first)


_GENERAL = [Family("random"), Family("same_label"), Family("input_similarity", _BY_LABEL)]
_WORDS = Family("bm25", _BY_LABEL)
# It downloads its encoder, so it runs only where it is named.
EMBEDDING = Family("embedding", _BY_LABEL)
_BLIND = Family(
    "query_blind",
    [
        {"by": by, "sign": sign, **label}
        for label, by, sign in product(_BY_LABEL, ("loss", "margin"), (1, -1))
    ],
)
# Tuning these takes longer than most methods do, so a table shows them only where they are named.
_FITTED = [
    Family(
        "weighted_overlap",
        [{"rarity": rarity, "link": link} for link, rarity in product((0, 1, 3), (1, 3))],
    ),
    Family(
        "kernel_learner",
        [
            *({"width": width, "ridge": ridge} for width in (0.5, 2, 8) for ridge in (0.1, 1, 10)),
            *({"width": width, "ridge": 1, "labels": False} for width in (0.1, 0.5, 2)),
        ],
    ),
    Family(
        "neighbour_labels",
        [
            {"among": "none"},
            *({"among": "queries", "k": k} for k in (5, 30)),
            *({"among": "rows", "shift": shift} for shift in (0, 1, -1)),
        ],
    ),
    Family(
        "ngram_learner",
        [{"order": order, "prior": prior} for order, prior in product((1, 2, 3), (30, 1000))],
    ),
]


def families(bench: LoadedBenchmark) -> list[Family]:
    """Return those that a table of `bench` shows. Only the last kind needs the model's code."""
    is_fitted = bench.task.ranked and bool(bench.bundle.checkpoints)
    return _GENERAL + [_WORDS] * (bench.task.kind != "tensors") + [_BLIND] * is_fitted


def audited_families(bench: LoadedBenchmark) -> list[Family]:
    """Return those that an audit runs. One that does not apply to the rows refuses them."""
    return families(bench) + _FITTED


def is_trivial(method: Method) -> bool:
    every = [*_GENERAL, _WORDS, EMBEDDING, _BLIND, *_FITTED]
    return any(method.cls is resolve_explainer(each.name) for each in every)


def _has_queries(bench: LoadedBenchmark, draw: Draw) -> bool:
    try:
        bench.queries(draw)
    except MetricError:
        return False
    return True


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
