"""Which evaluation rows are queries: fixed at build time, and drawn from at each run."""

from numbers import Integral
from typing import Any

import torch

from tdahub._randomness import permutation
from tdahub.benchmarks.core.queries import SPLITS, Queries
from tdahub.benchmarks.core.task import TUNE_SHARE, Build, Built, Task, Tensors
from tdahub.config.names import suggest
from tdahub.errors import ConfigError, MetricError
from tdahub.training.predict import predict


def fix_queries(task: Task[Any], build: Build) -> Tensors:
    """Return the pool's logits and targets, and the rows that are test and tune queries."""
    data, card = build.data, task.card
    labels = predictions = data.pool.labels
    stored = {"logits": predict(build.model, data.pool)} if task.trains else {}
    if task.trains and not data.pool.generates:
        predictions = stored["logits"].argmax(1)
    rows = torch.arange(len(labels))
    is_tune = rows >= len(data.eval)
    if not card.tune_dataset:
        is_tune[permutation(len(rows), card.seed, "tune")[: len(rows) // TUNE_SHARE]] = True
    is_query = task.is_query(labels, predictions)
    if (kept := task.keeps(build)) is not None:
        is_query &= kept
    test_ids = rows[is_query & ~is_tune]
    needed = getattr(task.args, "min_queries", 1)
    if len(test_ids) < needed:
        raise ConfigError(
            f"{card.id} would have too few queries: {len(test_ids)} of {int((~is_tune).sum()):,} "
            f"test rows pass the filter of {task.name}, and task_args.min_queries is {needed}. "
            "Train for longer, plant a stronger effect, or give more evaluation rows."
        )
    return stored | {
        "targets": task.targets(labels, predictions),
        "test_ids": test_ids,
        "tune_ids": rows[is_query & is_tune],
    }


def draw_queries(
    task: Task[Any], built: Built, max_eval_n: int | None, eval_seed: int, split: str
) -> Queries:
    """Return the first `max_eval_n` queries of `split` in the order that `eval_seed` gives."""
    if split not in SPLITS:
        raise ConfigError(f"Unknown split {split!r}. {suggest(split, SPLITS)}")
    if not isinstance(eval_seed, Integral):
        raise ConfigError(f"eval_seed must be a whole number, not {eval_seed!r}.")
    if not isinstance(max_eval_n, Integral | None):
        raise ConfigError(f"max_eval_n must be a whole number or None, not {max_eval_n!r}.")
    if max_eval_n is not None and max_eval_n < 1:
        raise MetricError(f"max_eval_n={max_eval_n} leaves no queries to score. Ask for 1 or more.")
    draw = (None if max_eval_n is None else int(max_eval_n), int(eval_seed), split)
    if task.passes == "self_influence":
        no_class = torch.tensor([-1])
        return Queries(torch.tensor([0]), torch.empty(1, 0), no_class, no_class.clone(), *draw)
    order = permutation(len(built.data.pool), eval_seed, "queries")
    ids = order[torch.isin(order, built.truth[f"{split}_ids"])][:max_eval_n]
    if not len(ids):
        raise MetricError(
            f"The {split} split of {task.card.id} has no queries. Give it more evaluation rows."
        )
    pool = built.data.pool
    inputs, answers = pool.take(ids)
    targets = answers if pool.generates else built.truth["targets"][ids]
    return Queries(ids, inputs, targets, pool.labels[ids], *draw)
