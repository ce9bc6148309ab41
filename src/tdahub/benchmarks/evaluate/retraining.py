"""Retraining on a loaded benchmark: for a user or an audit, and the cost of scoring by it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.errors import ConfigError, whole_number
from tdahub.training.estimate import Estimate, estimate
from tdahub.training.scheduler import Scheduler
from tdahub.training.subsets import checked_masks, is_fixed

_MOST_MODELS = 4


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


def effects_of_rows(
    bench: LoadedBenchmark, queries: Queries, relevant: Tensor
) -> tuple[Tensor, ...]:
    """Return how far each query has its target: as trained, without its rows, and without others.

    A few models are trained, each without the `relevant` ``[Q, N]`` rows of a part of the queries.
    One of them lacks a query's own rows, and the others are its controls. Rows that no query
    needs make up the numbers, so that all lack as many. Queries with one truth are all one part,
    and their control lacks only such rows.
    """
    sets, own_set = relevant.unique(dim=0, return_inverse=True)
    models = min(max(len(sets), 2), _MOST_MODELS)
    part = own_set % models
    dropped = torch.stack([relevant[part == each].any(0) for each in range(models)])
    order = permutation(relevant.shape[1], bench.card.seed, "audit")
    spare, most = order[~relevant.any(0)[order]], int(dropped.sum(1).max())
    for rows in dropped:
        rows[spare[: most - int(rows.sum())]] = True
    if dropped.all(1).any():
        raise ConfigError("Without the relevant rows there is nothing to train on.")
    classifies = bench.objective.labels == "classes"
    measurement = bench.objective.measurement("margin" if classifies else "log_prob")
    found = bench.retrained(~dropped, queries.ids.expand(models, -1), 1, False, measurement)
    if found.classes is None:
        effects = found.measurements[0].double().exp()
    else:
        effects = (found.classes[0] == queries.targets.flatten()).double()
    own = effects[part, torch.arange(len(queries))]
    main = _effect(bench, bench.truth["logits"][queries.ids], queries)
    return main, own, (effects.sum(0) - own) / (models - 1)


def _effect(bench: LoadedBenchmark, outputs: Tensor, queries: Queries) -> Tensor:
    """Return whether each target is predicted or, without classes, its probability."""
    objective = bench.objective
    if objective.labels == "classes":
        return (objective.classes(outputs) == queries.targets.flatten()).double()
    return objective.outcomes(outputs[None, None], queries.targets, "log_prob")[0, 0].double().exp()
