"""The official metric of fact tracing by recall at k."""

import numpy as np
import torch
from torch import Tensor

from tdahub.metrics.base import QueryMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import check_fits, checked_k, first_hits, rows_of
from tdahub.metrics.truth import RelevanceTruth, require


def top_k_recall(attributions: np.ndarray, relevant: np.ndarray, k: int) -> np.ndarray:
    """Return the chance that each row's top `k` hold a relevant example."""
    check_fits(k, attributions.shape[1])
    return np.array(
        [1 - missed[(ranks <= k).sum()] for ranks, missed in first_hits(attributions, relevant)]
    )


@register_metric(TaskType.RECALL_AT_K, official=True)
class TopKRecall(QueryMetric):
    """Whether any of the top `k` training examples is relevant."""

    name = "top_k_recall"
    _limits = (0.0, 1.0)

    def __init__(self, k: int = 3) -> None:
        self.k = checked_k(k)

    def compute(self, prediction: Tensor, ground_truth: RelevanceTruth) -> dict[str, Tensor]:
        relevant = require(RelevanceTruth, ground_truth, self.name).relevant.numpy()
        chances = top_k_recall(rows_of(prediction, self.name), relevant, self.k)
        return {self.name: torch.from_numpy(chances)}
