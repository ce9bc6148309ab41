"""The official metric of leave-one-out."""

import numpy as np
import torch
from torch import Tensor

from tdahub.errors import MetricError
from tdahub.metrics.noise import ResampledMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import rows_of
from tdahub.metrics.truth import SubsetTruth, left_out, require


def pearson(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's correlation ``[B]``, and ``[B, M]`` with one column left out.

    Where either side is constant, it is 0.
    """
    x, y = _standardised(x), _standardised(y)
    products, share = (x * y).sum(1), x.shape[1] / (x.shape[1] - 1)
    rest_x, rest_y = ((v * v).sum(1, keepdims=True) - share * v * v for v in (x, y))
    varies = np.minimum(rest_x, rest_y) > 1e-12
    spread = np.sqrt(np.where(varies, rest_x * rest_y, np.inf))
    return products.clip(-1, 1), ((products[:, None] - share * x * y) / spread).clip(-1, 1)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Give each row mean 0 and length 1, at any scale. A constant row becomes zeros."""
    shifted = values - values[:, :1]
    scaled = shifted / np.abs(shifted).max(1, keepdims=True).clip(min=np.finfo(float).tiny)
    centred = scaled - scaled.mean(1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-30)


@register_metric(TaskType.LEAVE_ONE_OUT, official=True)
class LeaveOneOutPearson(ResampledMetric):
    """Pearson's correlation, across rows, of attribution and the measurement lost without one."""

    name = "leave_one_out_pearson"
    _limits = (-1.0, 1.0)

    def measure(
        self, prediction: Tensor, ground_truth: SubsetTruth
    ) -> tuple[dict[str, Tensor], list[np.ndarray]]:
        truth = require(SubsetTruth, ground_truth, self.name)
        if (rows := left_out(truth.masks)) is None or len(rows) < 3:
            raise MetricError(f"{self.name} needs at least 3 subsets that each lack one row.")
        attributions = rows_of(prediction, self.name)[:, rows.numpy()].astype(np.float64)
        # What is lost is a constant, the measurement with all rows, less the outcome.
        scores, without = pearson(attributions, -truth.outcomes.double().mean(0).numpy().T)
        return {self.name: torch.from_numpy(scores)}, list(without - scores[:, None])
