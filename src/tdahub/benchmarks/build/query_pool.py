"""Which evaluation rows are queries. A build fixes that, and each run draws from them."""

from typing import Any

import torch

from tdahub.benchmarks.core.stages import Build
from tdahub.benchmarks.core.task import Task, tune_rows
from tdahub.benchmarks.core.task_data import Tensors
from tdahub.errors import ConfigError


def fix_queries(task: Task[Any], build: Build) -> Tensors:
    """Return the pool's targets, and the rows that are test and tune queries."""
    card, data, objective = task.card, build.data, build.objective
    predictions = data.pool.labels
    if (outputs := build.truth.get("logits")) is not None:
        predictions = objective.classes(outputs) if objective.labels == "classes" else outputs
    rows = torch.arange(len(data.pool))
    is_tune = tune_rows(build)
    is_query = task.is_query(build, predictions)
    if not torch.is_tensor(is_query) or (is_query.shape, is_query.dtype) != (
        rows.shape,
        torch.bool,
    ):
        raise ConfigError(f"is_query of {task.name} must return a bool tensor [{len(rows)}].")
    test_ids = rows[is_query & ~is_tune]
    needed = getattr(task.args, "min_queries", 1)
    if len(test_ids) < needed:
        raise ConfigError(
            f"{card.id} would have too few queries: {len(test_ids)} of {int((~is_tune).sum()):,} "
            f"test rows pass the filter of {task.name}, and task_args.min_queries is {needed}. "
            "Train for longer, plant a stronger effect, or give more evaluation rows."
        )
    return {
        "targets": task.targets(build, predictions).clone(),
        "test_ids": test_ids,
        "tune_ids": rows[is_query & is_tune],
    }
