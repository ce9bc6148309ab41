"""The official metrics of the tasks whose truth names the rows to be found."""

import numpy as np
import torch
from torch import Tensor

from tdahub.metrics.base import QueryMetric, TaskType, UndefinedScore
from tdahub.metrics.noise import Noise, ResampledMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.ties import centred_ranks, check_fits, checked_k, first_hits, rows_of, top_k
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
