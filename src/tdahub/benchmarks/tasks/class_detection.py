"""Class and subclass detection: is the most influential training example of the query's class?"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from tdahub._randomness import permutation
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Queries, Tensors, share
from tdahub.benchmarks.core.stages import Build, Built, Prepared
from tdahub.benchmarks.core.task import ClassifierTask, FilterArgs, TaskArgs
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.metrics import RelevanceTruth, TaskType


class _ClassArgs(TaskArgs):
    k: PositiveInt = 1


@register_task
class ClassDetectionTask(ClassifierTask[_ClassArgs]):
    name = TaskType.CLASS_DETECTION
    label = "class"
    summary = "The share of each query's top k training examples that have its class."
    args_type = _ClassArgs

    def metric_args(self) -> dict[str, Any]:
        return {"k": self.args.k}

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        return RelevanceTruth(queries.labels[:, None] == built.data.train.labels)


class _SubclassArgs(FilterArgs):
    n_groups: int | None = Field(None, ge=2, description="2, or as many as the mapping has")
    class_to_group: Literal["random"] | dict[NonNegativeInt, NonNegativeInt] = "random"
    k: PositiveInt = 1


@register_task
class SubclassDetectionTask(ClassifierTask[_SubclassArgs]):
    name = TaskType.SUBCLASS_DETECTION
    label = "subclass"
    summary = "The share of each query's top k training examples that have its original class."
    args_type = _SubclassArgs
    relabels = True

    def metric_args(self) -> dict[str, Any]:
        return {"k": self.args.k}

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        classes = torch.cat([table.labels for table in tables.values()]).unique().tolist()
        mapping = self.args.class_to_group
        if isinstance(mapping, str):
            n_groups = self.args.n_groups or 2
            groups = (permutation(len(classes), self.card.seed, self.name) % n_groups).tolist()
        elif missing := [label for label in classes if label not in mapping]:
            raise ConfigError(f"task_args.class_to_group gives no group for the classes {missing}.")
        else:
            groups = [mapping[label] for label in classes]
            n_groups = self.args.n_groups or max(groups) + 1
        if not 2 <= n_groups < len(classes):
            raise ConfigError(
                f"{len(classes)} classes cannot be merged into {n_groups} groups. "
                "There must be at least 2 groups, and fewer groups than classes."
            )
        if len(set(groups)) != n_groups or max(groups) >= n_groups:
            raise ConfigError(
                f"task_args.class_to_group uses the groups {sorted(set(groups))}. "
                f"With n_groups {n_groups} it must use each of 0 to {n_groups - 1}."
            )
        truth = {"classes": torch.tensor(classes), "groups": torch.tensor(groups)}
        labels = tables["train"].labels
        return {**truth, "planted": (_grouped(labels, truth) != labels).nonzero()[:, 0]}

    def plant(self, tables: dict[str, Table], truth: Tensors) -> Tensor:
        before = tables["eval"].labels.clone()
        for table in tables.values():
            table.labels.copy_(_grouped(table.labels, truth))
        return (tables["eval"].labels != before).nonzero()[:, 0]

    def is_query(self, built: Build, predictions: Tensor) -> Tensor:
        return predictions == built.data.pool.labels

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        classes = built.data.classes
        return RelevanceTruth(classes["pool"][queries.ids, None] == classes["train"])

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        labels = built.data.eval.labels
        return {"majority_group_share": share(labels == labels.mode().values)}

    def marked(self, built: Built, query: Queries) -> tuple[str, list[int]]:
        """Merging classes changes nearly every label, and plants nothing to be found."""
        return "planted", []


def _grouped(labels: Tensor, truth: Tensors) -> Tensor:
    return truth["groups"][torch.searchsorted(truth["classes"], labels)]
