"""The official metric of mislabeling detection."""

import numpy as np
import torch
from torch import Tensor

from tdahub.metrics.base import UndefinedScore
from tdahub.metrics.noise import Noise, ResampledMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import centred_ranks, rows_of
from tdahub.metrics.truth import RelevanceTruth, require


def detection_auc(suspicion: np.ndarray, flipped: np.ndarray) -> tuple[float, Noise | None]:
    """Return the area under the share of flipped rows found against the share inspected."""
    n, ranks = len(suspicion), centred_ranks(suspicion)
    area = 0.5 + ranks[flipped].sum() / flipped.sum() / (2 * n)
    if flipped.all():
        return area, None
    # A row's rank among all, less its rank among its own kind, is its lead over the other kind.
    leads = [ranks[kind] - centred_ranks(suspicion[kind]) for kind in (flipped, ~flipped)]
    odds = len(leads[1]) / len(leads[0])
    return area, Noise.of_rows(leads[0] / (2 * n), -leads[1] * odds / (2 * n))


def detection_curve(suspicion: np.ndarray, flipped: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the expected share of flipped rows found after inspecting `shares` of all rows."""
    _, group, sizes = np.unique(-suspicion, return_inverse=True, return_counts=True)
    found = np.append(0, np.bincount(group, flipped).cumsum()) / flipped.sum()
    return np.interp(shares, np.append(0, sizes.cumsum()) / len(suspicion), found)


@register_metric(TaskType.MISLABELING_DETECTION, official=True)
class DetectionAUC(ResampledMetric):
    """Area under the cumulative detection curve: 0.5 by chance, at best 1 − fraction / 2."""

    name = "detection_auc"
    _limits = (0.0, 1.0)

    def measure(
        self, prediction: Tensor, ground_truth: RelevanceTruth
    ) -> tuple[dict[str, Tensor], list[Noise | None]]:
        flipped = require(RelevanceTruth, ground_truth, self.name).relevant.numpy()
        found = []
        for query, row in enumerate(rows_of(prediction, self.name)):
            if not flipped[query].any():
                raise UndefinedScore("none of the scored training rows is flipped", query)
            found.append(detection_auc(row, flipped[query]))
        areas, noises = zip(*found, strict=True)
        return {self.name: torch.tensor(areas, dtype=torch.float64)}, list(noises)

    def noise(self, rows: list[Noise | None]) -> dict[str, Noise | None]:
        # With real queries, as on another task, they are the sample.
        return {self.name: rows[0] if len(rows) == 1 else None}
