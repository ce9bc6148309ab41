"""The official metric of shortcut detection and mixed data sets."""

import numpy as np
import torch
from torch import Tensor

from tdahub.metrics.base import QueryMetric, UndefinedScore
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import rows_of
from tdahub.metrics.truth import RelevanceTruth, require


def average_precision(attributions: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """Return each row's expected average precision over all orders of its ties."""
    n = attributions.shape[1]
    harmonic = np.concatenate(([0.0], np.cumsum(1 / np.arange(1, n + 1))))
    scores = np.empty(len(attributions))
    for query, (row, flags) in enumerate(zip(attributions, relevant, strict=True)):
        # One entry for each group of tied examples that holds a relevant one, from the lowest up.
        levels, hits = np.unique(row[flags], return_counts=True)
        if not len(hits):
            raise UndefinedScore("no training example is relevant to it", query)
        ordered = np.sort(row)
        end = np.searchsorted(ordered, levels, "right")
        size, above = np.ones_like(end), n - end
        shared = ordered[end - 2] == levels  # most levels are not, and need no second search
        size[shared] = end[shared] - np.searchsorted(ordered, levels[shared], "left")
        hits_above = hits.sum() - hits.cumsum()
        # At place j of its group, a relevant example follows (j - 1) * density relevant mates,
        # so its precision is (hits_above + 1 + (j - 1) * density) / (above + j). Average over j.
        density = (hits - 1) / np.maximum(size - 1, 1)
        excess = hits_above + 1 - density * (above + 1)
        tied = density + excess * (harmonic[above + size] - harmonic[above]) / size
        precision = np.where(size == 1, (hits_above + 1) / (above + 1), tied)
        scores[query] = (precision * hits).sum() / hits.sum()
    return scores


@register_metric(TaskType.SHORTCUT_DETECTION, TaskType.MIXED_DATASETS, official=True)
class AveragePrecision(QueryMetric):
    """Average precision of the relevant training examples."""

    name = "average_precision"
    _limits = (0.0, 1.0)

    def compute(self, prediction: Tensor, ground_truth: RelevanceTruth) -> dict[str, Tensor]:
        relevant = require(RelevanceTruth, ground_truth, self.name).relevant.numpy()
        scores = average_precision(rows_of(prediction, self.name), relevant)
        return {self.name: torch.from_numpy(scores)}
