"""Class detection: is the most influential training example of the query's class?"""

from typing import Any

from pydantic import PositiveInt

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.task import Built, Task
from tdahub.config.strict import Strict
from tdahub.metrics import RelevanceTruth, TaskType


class _Args(Strict):
    k: PositiveInt = 1


class _Rules(Task[_Args]):
    name = TaskType.CLASS_DETECTION
    summary = "The share of each query's top k training examples that have its class."
    args_type = _Args

    def metric_args(self) -> dict[str, Any]:
        return {"k": self.args.k}

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        return RelevanceTruth(queries.labels[:, None] == built.data.train.labels)


class ClassDetection(Benchmark, rules=_Rules):
    """Scores whether a query's top training example has the query's class."""
