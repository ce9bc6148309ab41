"""The loaded benchmark: all that explaining, scoring and publishing need of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.core.stages import Built
from tdahub.benchmarks.core.task import Task
from tdahub.errors import ConfigError
from tdahub.metrics.suite import Metrics, MetricSuite
from tdahub.metrics.truth import SubsetTruth, Truth
from tdahub.store.seal import Folder, read_seal, unseal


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
        return *([passes] * (passes > 1)), len(queries), self.task.passes[0].width(self)

    def suite(self, metrics: Metrics = None) -> MetricSuite:
        """Return the task's metrics, and `metrics` after them."""
        return MetricSuite(self.card.task, metrics, official_args=self.task.metric_args())

    @property
    def seal(self) -> str | None:
        """The SHA-256 of the sealed truth, if there is any."""
        return read_seal(self.bundle) if self.task.seals else None

    def sealed_truth(self, queries: Queries, sealed_dir: Folder | None) -> SubsetTruth:
        if not self.task.seals:
            raise ConfigError(f"{self.card.id} has no sealed truth: its card seals nothing.")
        stored = unseal(self.bundle, sealed_dir)
        return self.subset_truth(stored, queries, self.task.measurement(self.objective))
