"""Which evaluation rows are queries. A build fixes that, and each run draws from them."""

from typing import Any

import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.benchmarks.core.task import TUNE_SHARE, Task
from tdahub.benchmarks.core.task_data import TaskData, Tensors
from tdahub.errors import ConfigError


def fix_queries(task: Task[Any], data: TaskData, truth: Tensors, kept: Tensor | None) -> Tensors:
    """Return the pool's targets, and those of the `kept` rows that are test and tune queries."""
    card = task.card
    labels = predictions = data.pool.labels
    if "logits" in truth and not data.pool.generates:
        predictions = truth["logits"].argmax(1)
    rows = torch.arange(len(labels))
    is_tune = rows >= len(data.eval)
    if not card.tune_dataset:
        is_tune[permutation(len(rows), card.seed, "tune")[: len(rows) // TUNE_SHARE]] = True
    is_query = task.is_query(labels, predictions)
    if kept is not None:
        is_query &= kept
    test_ids = rows[is_query & ~is_tune]
    needed = getattr(task.args, "min_queries", 1)
    if len(test_ids) < needed:
        raise ConfigError(
            f"{card.id} would have too few queries: {len(test_ids)} of {int((~is_tune).sum()):,} "
            f"test rows pass the filter of {task.name}, and task_args.min_queries is {needed}. "
            "Train for longer, plant a stronger effect, or give more evaluation rows."
        )
    return {
        "targets": task.targets(labels, predictions),
        "test_ids": test_ids,
        "tune_ids": rows[is_query & is_tune],
    }
