"""The official metric of fact tracing by mean reciprocal rank."""

import numpy as np
import torch
from torch import Tensor

from tdahub.metrics.base import QueryMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import first_hits, rows_of
from tdahub.metrics.truth import RelevanceTruth, require


def reciprocal_rank(attributions: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """Return each row's expected reciprocal rank of its first relevant example."""
    return np.array(
        [-(np.diff(missed) / ranks).sum() for ranks, missed in first_hits(attributions, relevant)]
    )


@register_metric(TaskType.MRR, official=True)
class ReciprocalRank(QueryMetric):
    """One over the rank of the first relevant training example."""

    name = "reciprocal_rank"
    _limits = (0.0, 1.0)

    def compute(self, prediction: Tensor, ground_truth: RelevanceTruth) -> dict[str, Tensor]:
        relevant = require(RelevanceTruth, ground_truth, self.name).relevant.numpy()
        scores = reciprocal_rank(rows_of(prediction, self.name), relevant)
        return {self.name: torch.from_numpy(scores)}
