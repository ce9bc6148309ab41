"""The official metrics of the tasks whose truth names the rows to be found."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from tdahub.metrics.base import QueryMetric, TaskType, UndefinedScore
from tdahub.metrics.noise import Noise, ResampledMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.ties import centred_ranks, check_fits, checked_k, first_hits, rows_of, top_k
from tdahub.metrics.truth import RelevanceTruth, require


class RetrievalMetric(QueryMetric):
    """How high a query's relevant training examples come, as expected over all orders of ties."""

    _limits = (0.0, 1.0)

    def compute(self, prediction: Tensor, ground_truth: RelevanceTruth) -> dict[str, Tensor]:
        relevant = require(RelevanceTruth, ground_truth, self.name).relevant.numpy()
        return {self.name: torch.from_numpy(self._scores(rows_of(prediction, self.name), relevant))}

    @abstractmethod
    def _scores(self, attributions: np.ndarray, relevant: np.ndarray) -> np.ndarray:
        """Return ``[B]``, from `attributions` and bool `relevant`, which are both ``[B, N]``."""


@register_metric(TaskType.CLASS_DETECTION, TaskType.SUBCLASS_DETECTION, official=True)
class TopKPrecision(RetrievalMetric):
    """Whether the top training example is relevant, or the relevant share of the top `k`."""

    name = "top_k_precision"

    def __init__(self, k: int = 1) -> None:
        self.k = checked_k(k)

    def _scores(self, attributions: np.ndarray, relevant: np.ndarray) -> np.ndarray:
        hits = np.empty(len(attributions))
        for query, (row, flags) in enumerate(zip(attributions, relevant, strict=True)):
            above, tied = top_k(row, self.k)
            hits[query] = flags[above].sum() + (self.k - len(above)) * flags[tied].mean()
        return hits / self.k


@register_metric(TaskType.RECALL_AT_K, official=True)
class TopKRecall(RetrievalMetric):
    """Whether any of the top `k` training examples is relevant."""

    name = "top_k_recall"

    def __init__(self, k: int = 3) -> None:
        self.k = checked_k(k)

    def _scores(self, attributions: np.ndarray, relevant: np.ndarray) -> np.ndarray:
        check_fits(self.k, attributions.shape[1])
        firsts = first_hits(attributions, relevant)
        return np.array([1 - missed[(ranks <= self.k).sum()] for ranks, missed in firsts])


@register_metric(TaskType.MRR, official=True)
class ReciprocalRank(RetrievalMetric):
    """One over the rank of the first relevant training example."""

    name = "reciprocal_rank"

    def _scores(self, attributions: np.ndarray, relevant: np.ndarray) -> np.ndarray:
        firsts = first_hits(attributions, relevant)
        return np.array([-(np.diff(missed) / ranks).sum() for ranks, missed in firsts])


@register_metric(TaskType.SHORTCUT_DETECTION, TaskType.MIXED_DATASETS, official=True)
class AveragePrecision(RetrievalMetric):
    """Average precision of the relevant training examples."""

    name = "average_precision"

    def _scores(self, attributions: np.ndarray, relevant: np.ndarray) -> np.ndarray:
        n = attributions.shape[1]
        harmonic = np.concatenate(([0.0], np.cumsum(1 / np.arange(1, n + 1))))
        scores = np.empty(len(attributions))
        for query, (row, flags) in enumerate(zip(attributions, relevant, strict=True)):
            # One entry for each group of ties that holds a relevant example, from the lowest up.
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
            # and has the precision (hits_above + 1 + (j - 1) * density) / (above + j). Average it.
            density = (hits - 1) / np.maximum(size - 1, 1)
            excess = hits_above + 1 - density * (above + 1)
            tied = density + excess * (harmonic[above + size] - harmonic[above]) / size
            precision = np.where(size == 1, (hits_above + 1) / (above + 1), tied)
            scores[query] = (precision * hits).sum() / hits.sum()
        return scores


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
