"""Fact tracing by effect: does one more step on the top rows make the answer likelier?"""

import torch
from pydantic import Field
from torch import Tensor

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.stages import Built
from tdahub.benchmarks.tasks.facts.planting import TopArgs, TopTracing
from tdahub.benchmarks.tasks.facts.steps import Steps
from tdahub.metrics import TaskType
from tdahub.metrics.truth import StepTruth


class _Args(TopArgs):
    step_size: float = Field(3e-3, gt=0, allow_inf_nan=False, description="of gradient descent")


@register_task
class TailPatchTask(TopTracing[_Args]):
    name = TaskType.TAIL_PATCH
    label = "tail-patch"
    summary = "The mean rise in the answer's probability after one step on each of the top k rows."
    args_type = _Args

    def ground_truth(self, built: Built, queries: Queries) -> StepTruth:
        """Return the rows that state each query's fact, with the means to take steps."""

        def rises(asked: Tensor, rows: Tensor) -> Tensor:
            return built.once(self._steps).rises(asked, rows)

        relevant = super().ground_truth(built, queries).relevant
        return StepTruth(relevant, query_ids=queries.ids, rises=rises)

    def _steps(self, built: Built) -> Steps:
        with torch.inference_mode(False):
            return Steps(built.model(), built.data.train, built.data.pool, self.args.step_size)
