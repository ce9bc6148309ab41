"""Benchmarks that compare attributions with real retraining, or with real shorter prompts."""

from typing import cast

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.rows import Queries
from tdahub.benchmarks.location import PathLike
from tdahub.benchmarks.tasks.in_context import InContextDatamodelingTask
from tdahub.evaluators import ModelEvaluator
from tdahub.metrics import SubsetTruth, TaskType

__all__ = [
    "CounterfactualRemoval",
    "DataSelection",
    "InContextDatamodeling",
    "LeaveOneOutCorrelation",
    "LinearDatamodeling",
]


class _Sealable(Benchmark):
    @property
    def seal(self) -> str | None:
        """The SHA-256 of the sealed truth, or None if the card seals nothing."""
        return self._loaded.seal

    def sealed_truth(self, queries: Queries, sealed_dir: PathLike | None = None) -> SubsetTruth:
        """Return the truth of the sealed subsets, once it is found to match `seal`.

        `sealed_dir` is the folder that the build wrote, or one that holds ``<id>.sealed``.
        By default it is looked for beside the bundle.
        """
        return self._loaded.sealed_truth(queries, sealed_dir)


class LinearDatamodeling(_Sealable, task=TaskType.LINEAR_DATAMODELING):
    """Compares attributions with models retrained on random subsets of the data."""


class LeaveOneOutCorrelation(_Sealable, task=TaskType.LEAVE_ONE_OUT):
    """Compares attributions with what the main run loses when one row has weight 0."""


class CounterfactualRemoval(Benchmark, task=TaskType.COUNTERFACTUAL_REMOVAL):
    """Retrains without each query's top rows, and scores how far its measurement falls."""


class DataSelection(Benchmark, task=TaskType.DATA_SELECTION):
    """Trains on the rows with the highest summed attributions, and scores on held-out rows."""


class InContextDatamodeling(Benchmark, task=TaskType.IN_CONTEXT_DATAMODELING):
    """Compares attributions with what a model does when its prompt has only some examples.

    The bundle holds outcomes and no model. Only explainers that prompt need the `evaluator`,
    which they reach through ``model.outcomes(masks, inputs, targets)``.
    """

    @property
    def evaluator(self) -> ModelEvaluator:
        """The one that was given, else the card's model, once it is seen to give the outcomes."""
        return self._loaded.once(cast(InContextDatamodelingTask, self._loaded.task).evaluator)
