"""Mislabeling detection: does self-influence put flipped labels first?"""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from tdahub._randomness import permutation
from tdahub.benchmarks.core.passes import SelfInfluencePass
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Draw, Queries, Tensors, share
from tdahub.benchmarks.core.stages import Built, Prepared
from tdahub.benchmarks.core.task import (
    TUNE_SHARE,
    ClassifierTask,
    Task,
    TaskArgs,
    planted_truth,
    random_share,
)
from tdahub.data.table import Table
from tdahub.errors import ConfigError, DataError
from tdahub.metrics import RelevanceTruth, TaskType


class _MislabelingArgs(TaskArgs):
    fraction: float = Field(0.1, gt=0, lt=1)


def flipped_labels(
    task: Task[Any], labels: Tensor, key: str, *, to_next: bool = False
) -> dict[str, Tensor]:
    """Return the ``planted`` rows and their ``new_labels``, for the share in the argument `key`."""
    classes, index = labels.unique(return_inverse=True)
    if len(classes) < 2:
        raise DataError("The training data has one class, so no label can be flipped.")
    rows = random_share(task, torch.arange(len(labels)), key, "training rows")
    shift = 1 + permutation(len(labels), task.card.seed, "new labels")[rows] % (len(classes) - 1)
    return {
        "planted": rows,
        "new_labels": classes[(index[rows] + (1 if to_next else shift)) % len(classes)],
    }


@register_task
class MislabelingDetectionTask(ClassifierTask[_MislabelingArgs]):
    name = TaskType.MISLABELING_DETECTION
    label = "mislabel"
    summary = "The area under the curve of flipped labels found, in order of self-influence."
    args_type = _MislabelingArgs
    passes = (SelfInfluencePass(),)
    relabels = True
    makes = ("tune_dataset",)

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        labels, seed = tables["train"].labels, self.card.seed
        truth = flipped_labels(self, labels, "fraction")
        flipped = truth["planted"]
        if min(len(flipped), len(labels) - len(flipped)) < TUNE_SHARE:
            raise ConfigError(
                f"task_args.fraction flips {len(flipped)} of {len(labels)} labels. The test and "
                f"tune splits need at least {TUNE_SHARE} flipped and {TUNE_SHARE} clean rows."
            )
        # Each split gets the same share of flipped rows, and so the same best score.
        order = permutation(len(labels), seed, "tune")
        is_flipped = torch.isin(order, flipped)
        tune = [rows[: len(rows) // TUNE_SHARE] for rows in (order[is_flipped], order[~is_flipped])]
        return truth | {"tune_rows": torch.cat(tune).sort().values}

    def plant(self, tables: dict[str, Table], truth: Tensors) -> Tensor | None:
        tables["train"].labels[truth["planted"]] = truth["new_labels"]
        return None

    def queries(self, built: Built, draw: Draw) -> Queries:
        """Return one stand-in, so that the ``[1, N]`` attributions are a matrix like any other."""
        no_class = torch.tensor([-1])
        return Queries(torch.tensor([0]), torch.empty(1, 0), no_class, no_class.clone(), draw)

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        tune = torch.isin(torch.arange(len(built.data.train)), built.truth["tune_rows"])
        scored = tune if queries.split == "tune" else ~tune
        return RelevanceTruth(planted_truth(built, queries).relevant, scored)

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        predictions = built.classes(model, built.data.train.subset(built.truth["planted"]))
        return {"mislabeling_memorization": share(predictions == built.truth["new_labels"])}
