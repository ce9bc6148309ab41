"""Retraining on a loaded benchmark: at a user's request, and the cost of scoring by it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.errors import ConfigError, whole_number
from tdahub.training.estimate import Estimate, estimate
from tdahub.training.scheduler import Scheduler
from tdahub.training.subsets import checked_masks, is_fixed


def retrain(bench: LoadedBenchmark, keep: Any, queries: Queries, seeds: int, run: str) -> Tensor:
    masks, fixed = checked_masks(keep, len(bench.data.train)), is_fixed(run)
    seeds = whole_number("seeds", seeds, 1)
    if fixed and seeds > 1:
        raise ConfigError("A fixed run has the main run's seed alone, so seeds must be 1.")
    if not _are_of(bench, queries):
        raise ConfigError(
            f"queries must be one or more of those that queries() of {bench.card.id} returns. A "
            "mislabeling benchmark has none."
        )
    rows, measurement = queries.ids.expand(len(masks), -1), bench.task.measurement(bench.objective)
    return bench.retrained(masks, rows, seeds, fixed, measurement).measurements


def _are_of(bench: LoadedBenchmark, queries: Any) -> bool:
    """Only outputs on the benchmark's own rows are kept, so others would be ignored."""
    if not isinstance(queries, Queries) or not len(queries):
        return False
    if not 0 <= queries.ids.min() <= queries.ids.max() < len(bench.data.pool):
        return False
    inputs, answers = bench.data.pool.take(queries.ids)
    targets = answers if bench.data.pool.per_token else bench.truth["targets"][queries.ids]
    own = replace(queries, inputs=inputs, targets=targets).tensors()
    given = queries.tensors()
    return own.keys() == given.keys() and all(torch.equal(own[k], given[k]) for k in own)


def estimate_scoring(bench: LoadedBenchmark, draw: Draw) -> Estimate | None:
    """Estimate the retraining for one method's score, with nothing cached. None if it has none."""
    subsets = bench.task.scoring_plan(bench, bench.queries(draw))
    if not subsets:
        return None
    if not (retraining := bench.retraining()).recipe:
        raise ConfigError("The time of a train_fn cannot be estimated.")
    runs = [replace(run, place=None) for family in subsets for run in family.runs()]
    return estimate(Scheduler(retraining, bench.workers), runs, main=False)
