"""Counterfactual removal: does a prediction weaken when its top rows are not trained on?"""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.stages import Built, Prepared
from tdahub.benchmarks.tasks.causal.base import OnDemandArgs, OnDemandTask, listed
from tdahub.errors import ConfigError
from tdahub.metrics import TaskType
from tdahub.metrics.builtin.retraining import RANDOM_REMOVALS
from tdahub.training.subsets import Subsets


class _Args(OnDemandArgs):
    k: Annotated[list[PositiveInt], Field(min_length=1, max_length=20), listed]


@register_task
class CounterfactualRemovalTask(OnDemandTask[_Args]):
    name = TaskType.COUNTERFACTUAL_REMOVAL
    label = "removal"
    summary = "The mean fall in a query's measurement after retraining without its top k rows."
    args_type = _Args
    hides_truth = True

    def metric_args(self) -> dict[str, Any]:
        return {"k": self.args.k, "seed": self.card.seed}

    def check(self, prepared: Prepared) -> None:
        if (most := max(self.args.k)) >= (rows := len(prepared.data.train)):
            raise ConfigError(
                f"task_args.k {most:,} would remove all {rows:,} training rows. Methods differ "
                "most at 1 % of the rows or less."
            )
        super().check(prepared)

    def scoring_plan(self, built: Built, queries: Queries) -> list[Subsets]:
        rows, args = len(built.data.train), self.args
        count = (len(queries) + RANDOM_REMOVALS) * len(args.k) + 1
        size, seed = rows - 1, self.main_seed
        return [Subsets(rows, size, count, args.seeds, 0, self.name, main_seed=seed)]
