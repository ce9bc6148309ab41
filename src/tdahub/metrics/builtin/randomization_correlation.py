"""The official metric of model randomization."""

import torch
from torch import Tensor

from tdahub.errors import MetricError
from tdahub.metrics.base import QueryMetric, UndefinedScore
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import spearman


@register_metric(TaskType.MODEL_RANDOMIZATION, official=True)
class RandomizationCorrelation(QueryMetric):
    """Rank correlation of attributions under trained and random weights; near 0 is good."""

    name = "randomization_correlation"
    _limits = (-1.0, 1.0)
    higher_is_better = None

    def compute(self, prediction: Tensor, ground_truth: None) -> dict[str, Tensor]:
        if prediction.ndim != 3 or len(prediction) != 2:
            raise MetricError(
                f"{self.name} scores two passes, of shape [2, Q, N], not {list(prediction.shape)}."
            )
        passes = prediction.numpy()
        for weights, rows in zip(("trained", "random"), passes, strict=True):
            constant = rows.min(1) == rows.max(1)
            if constant.any():
                raise UndefinedScore(
                    f"its attributions under the {weights} weights are constant, and counting "
                    "that as no correlation would look perfect",
                    int(constant.argmax()),
                )
        return {self.name: torch.from_numpy(spearman(*passes))}
