"""Fact tracing by effect: does one more step on the top rows make the answer likelier?"""

from functools import cached_property

import torch
from pydantic import Field
from torch import Tensor

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.tasks.facts.planting import TopArgs, TopTracing
from tdahub.benchmarks.tasks.facts.steps import Steps
from tdahub.metrics import TaskType
from tdahub.metrics.truth import StepTruth


class _Args(TopArgs):
    step_size: float = Field(3e-3, gt=0, allow_inf_nan=False, description="of gradient descent")


class _Rules(TopTracing[_Args]):
    name = TaskType.TAIL_PATCH
    summary = "The mean rise in the answer's probability after one step on each of the top k rows."
    args_type = _Args


class TailPatch(Benchmark, rules=_Rules):
    """Plants invented facts; scores what a training step on each top row does to the answer."""

    _task: _Rules

    def ground_truth(self, queries: Queries) -> StepTruth:
        """Return the rows that state each query's fact, with the means to take steps."""
        relevant = self._task.ground_truth(self._built, queries).relevant
        return StepTruth(relevant, query_ids=queries.ids, rises=self._rises)

    def _rises(self, queries: Tensor, rows: Tensor) -> Tensor:
        return self._steps.rises(queries, rows)

    @cached_property
    def _steps(self) -> Steps:
        data = self._built.data
        with torch.inference_mode(False):
            model = self._model_at(self.checkpoints[-1])
            return Steps(model, data.train, data.pool, self._task.args.step_size)
