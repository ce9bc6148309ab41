"""The loaded benchmark: all that explaining, scoring and publishing need of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.core.stages import Built
from tdahub.benchmarks.core.task import Task
from tdahub.metrics.suite import Metrics, MetricSuite
from tdahub.metrics.truth import Truth


@dataclass(frozen=True, eq=False)
class LoadedBenchmark(Built):
    """A bundle with its task and, if it was published, its place on the Hub.

    `queries` and `ground_truth` are the task's, unless a subclass of `Benchmark` has its own.
    """

    task: Task[Any]
    repo_id: str | None
    commit: str | None
    queries: Callable[[Draw], Queries]
    ground_truth: Callable[[Queries], Truth]

    def shape(self, queries: Queries) -> tuple[int, ...]:
        """Return the shape of the attributions: ``[Q, N]``, after the passes if there are more."""
        passes = len(self.task.passes)
        return *([passes] * (passes > 1)), len(queries), len(self.data.train)

    def suite(self, metrics: Metrics = None) -> MetricSuite:
        """Return the task's metrics, and `metrics` after them."""
        return MetricSuite(self.card.task, metrics, official_args=self.task.metric_args())
