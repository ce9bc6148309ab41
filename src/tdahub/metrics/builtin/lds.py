"""The official metric of linear datamodeling, and the most that training noise lets it be."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from tdahub.errors import MetricError
from tdahub.metrics.jackknife import rank_correlation
from tdahub.metrics.noise import Noise, ResampledMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.subset_sums import subset_ranks
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import centred_ranks, cosine, rows_of
from tdahub.metrics.truth import SubsetTruth, require


def noise_ceiling(outcomes: np.ndarray) -> np.ndarray:
    """Return ``[B]``: the root of the Spearman-Brown reliability of `outcomes` ``[S, M, B]``."""
    seeds = len(outcomes)
    ranks = centred_ranks(outcomes.transpose(2, 0, 1))
    products = ranks @ ranks.transpose(0, 2, 1)
    i, j = np.triu_indices(seeds, 1)
    pairs = cosine(products[:, i, j], products[:, i, i], products[:, j, j])
    agreement = np.ascontiguousarray(pairs).mean(1).clip(0, 1)
    return np.sqrt(seeds * agreement / (1 + (seeds - 1) * agreement))


@register_metric(TaskType.LINEAR_DATAMODELING, TaskType.IN_CONTEXT_DATAMODELING, official=True)
class LDS(ResampledMetric):
    """Rank correlation, across subsets, of summed attributions and retrained outcomes.

    Parameters
    ----------
    correlation
        ``"spearman"``, or ``"kendall"`` for tau-b, which has no noise ceiling.
    """

    name = "lds"
    _limits = (-1.0, 1.0)

    def __init__(self, correlation: str = "spearman") -> None:
        if correlation not in ("spearman", "kendall"):
            raise MetricError(f"correlation must be 'spearman' or 'kendall', not {correlation!r}.")
        self.correlation = correlation

    def measure(
        self, prediction: Tensor, ground_truth: SubsetTruth
    ) -> tuple[Tensor, list[np.ndarray]]:
        truth = require(SubsetTruth, ground_truth, self.name)
        if len(truth.masks) < 2:
            raise MetricError(f"A correlation needs at least 2 subsets, not {len(truth.masks)}.")
        predicted = subset_ranks(torch.from_numpy(rows_of(prediction, self.name)), truth.masks)
        # Seed by seed, so that the order of additions is the same in a block of any shape.
        actual = reduce(np.add, truth.outcomes.double().numpy()).T
        scores = rank_correlation(predicted, centred_ranks(actual), self.correlation == "kendall")
        return torch.from_numpy(scores[:, 0].copy()), list(scores[:, 1:] - scores[:, :1])

    def noise(self, rows: list[np.ndarray]) -> Noise:
        return Noise.of_subsets(np.stack(rows))

    def ceiling(self, ground_truth: SubsetTruth) -> np.ndarray | None:
        """Return what a perfect predictor would score on each query, if the truth can tell."""
        if len(ground_truth.outcomes) < 2 or self.correlation == "kendall":
            return None
        return noise_ceiling(ground_truth.outcomes.double().numpy())
