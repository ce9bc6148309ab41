"""Class detection: is the most influential training example of the query's class?"""

from typing import Any

from pydantic import PositiveInt

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.stages import Built
from tdahub.benchmarks.core.task import ClassifierTask, TaskArgs
from tdahub.metrics import RelevanceTruth, TaskType


class _Args(TaskArgs):
    k: PositiveInt = 1


@register_task
class ClassDetectionTask(ClassifierTask[_Args]):
    name = TaskType.CLASS_DETECTION
    label = "class"
    summary = "The share of each query's top k training examples that have its class."
    args_type = _Args

    def metric_args(self) -> dict[str, Any]:
        return {"k": self.args.k}

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        return RelevanceTruth(queries.labels[:, None] == built.data.train.labels)
