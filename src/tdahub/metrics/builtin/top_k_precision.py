"""The official metric of class and subclass detection."""

import numpy as np
import torch
from torch import Tensor

from tdahub.metrics.base import QueryMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import checked_k, rows_of, top_k
from tdahub.metrics.truth import RelevanceTruth, require


def top_k_precision(attributions: np.ndarray, relevant: np.ndarray, k: int) -> np.ndarray:
    """Return the expected relevant share of each row's top `k`."""
    shares = np.empty(len(attributions))
    for query, (row, flags) in enumerate(zip(attributions, relevant, strict=True)):
        above, tied = top_k(row, k)
        shares[query] = (flags[above].sum() + (k - len(above)) * flags[tied].mean()) / k
    return shares


@register_metric(TaskType.CLASS_DETECTION, TaskType.SUBCLASS_DETECTION, official=True)
class TopKPrecision(QueryMetric):
    """Whether the top training example is relevant, or the relevant share of the top `k`."""

    name = "top_k_precision"
    _limits = (0.0, 1.0)

    def __init__(self, k: int = 1) -> None:
        self.k = checked_k(k)

    def compute(self, prediction: Tensor, ground_truth: RelevanceTruth) -> dict[str, Tensor]:
        relevant = require(RelevanceTruth, ground_truth, self.name).relevant.numpy()
        shares = top_k_precision(rows_of(prediction, self.name), relevant, self.k)
        return {self.name: torch.from_numpy(shares)}
