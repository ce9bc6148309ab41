"""Retraining on a loaded benchmark: at a user's request, and the cost of scoring by it."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.queries import Draw, Queries
from tdahub.errors import ConfigError
from tdahub.training.estimate import Estimate, estimate
from tdahub.training.on_demand import checked_masks, is_fixed
from tdahub.training.plan import Plan
from tdahub.training.subset_cache import shared_cache_root


def retrain(bench: LoadedBenchmark, keep: Any, queries: Queries, seeds: int, run: str) -> Tensor:
    masks, fixed = checked_masks(keep, len(bench.data.train)), is_fixed(run)
    if isinstance(seeds, bool) or not isinstance(seeds, Integral) or seeds < 1:
        raise ConfigError(f"seeds must be a whole number of 1 or more, not {seeds!r}.")
    if fixed and seeds > 1:
        raise ConfigError("A fixed run has the main run's seed alone, so seeds must be 1.")
    if not _are_of(bench, queries):
        raise ConfigError(
            f"queries must be one or more of those that queries() of {bench.card.id} returns. A "
            "mislabeling benchmark has none."
        )
    outputs = bench.retrained(masks, queries.ids.expand(len(masks), -1), int(seeds), fixed)
    objective = bench.objective
    return objective.outcomes(outputs, queries.targets, bench.task.measurement(objective))


def _are_of(bench: LoadedBenchmark, queries: Any) -> bool:
    """Only outputs on the benchmark's own rows are kept, so other inputs would be ignored."""
    if not isinstance(queries, Queries) or not len(queries):
        return False
    if not 0 <= queries.ids.min() <= queries.ids.max() < len(bench.data.pool):
        return False
    own = replace(queries, inputs=bench.data.pool.take(queries.ids)[0]).tensors()
    given = queries.tensors()
    return own.keys() == given.keys() and all(torch.equal(own[k], given[k]) for k in own)


def estimate_scoring(bench: LoadedBenchmark, draw: Draw) -> Estimate | None:
    """Estimate the retraining for one method's score, with nothing cached. None if it has none."""
    subsets = bench.task.scoring_plan(bench, bench.queries(draw))
    if not subsets:
        return None
    if not (retraining := bench.retraining()).recipe:
        raise ConfigError("The time of a train_fn cannot be estimated.")
    plan = Plan(retraining, dict.fromkeys(subsets, shared_cache_root()))
    return estimate(plan, bench.workers.count, main=False)
