"""The official metrics of LDS and leave-one-out, and the ceiling that training noise sets."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from tdahub.errors import MetricError
from tdahub.metrics.base import TaskType
from tdahub.metrics.jackknife import rank_correlation
from tdahub.metrics.noise import ResampledMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.ties import centred_ranks, cosine, rows_of
from tdahub.metrics.truth import SubsetTruth, left_out, require

_COLUMNS = 1024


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
    ) -> tuple[dict[str, Tensor], list[np.ndarray]]:
        truth = require(SubsetTruth, ground_truth, self.name)
        if len(truth.masks) < 2:
            raise MetricError(f"A correlation needs at least 2 subsets, not {len(truth.masks)}.")
        predicted = subset_ranks(torch.from_numpy(rows_of(prediction, self.name)), truth.masks)
        # Seed by seed, so that the order of additions is the same in a block of any shape.
        actual = reduce(np.add, truth.outcomes.double().numpy()).T
        scores = rank_correlation(predicted, centred_ranks(actual), self.correlation == "kendall")
        changes = list(scores[:, 1:] - scores[:, :1])
        return {self.name: torch.from_numpy(scores[:, 0].copy())}, changes

    def ceiling(self, ground_truth: SubsetTruth) -> np.ndarray | None:
        """Return what a perfect predictor would score on each query, if the truth can tell."""
        if len(ground_truth.outcomes) < 2 or self.correlation == "kendall":
            return None
        return noise_ceiling(ground_truth.outcomes.double().numpy())


def subset_sums(attributions: Tensor, masks: Tensor) -> Tensor:
    """Return ``attributions @ masks.T`` in float64, ``[B, M]``, with no whole copy of either."""
    sums = torch.zeros(len(attributions), len(masks), dtype=torch.float64)
    members = masks.view(torch.uint8)  # converts several times faster than bool
    for left, right in zip(
        attributions.split(_COLUMNS, 1), members.split(_COLUMNS, 1), strict=True
    ):
        sums.addmm_(left.double(), right.double().T)
    return sums


def subset_ranks(attributions: Tensor, masks: Tensor) -> np.ndarray:
    """Return the centred ranks ``[B, M]`` that the subset sums have in exact arithmetic.

    Rounding would turn ties into noise, and make the score depend on the block and the BLAS. So
    a row in which two sums are within the rounding error of each other is summed again, exactly.
    """
    sums = subset_sums(attributions, masks).numpy()
    values, n = attributions.numpy(), attributions.shape[1]
    largest = np.maximum(values.max(1), -values.min(1)).astype(np.float64)
    additions = min(n, _COLUMNS) + n // _COLUMNS + 1
    with np.errstate(over="ignore", invalid="ignore"):
        error = largest * (2 * n) * (additions * np.finfo(np.float64).eps)
        close = ~(np.diff(np.sort(sums)).min(1) > error)
    if close.any():
        sums[close] = _exact_order(values[close], largest[close], masks)
    return centred_ranks(sums)


def _exact_order(values: np.ndarray, largest: np.ndarray, masks: Tensor) -> np.ndarray:
    """Sum a few dozen bits of every value at a time: whole numbers that float64 adds exactly."""
    bits = 53 - values.shape[1].bit_length()
    rest = values.astype(np.float64)
    np.ldexp(rest, -np.frexp(largest)[1][:, None], out=rest)
    totals = np.zeros((len(values), len(masks)), dtype=object)
    while rest.any():
        rest *= 2.0**bits
        digits = np.trunc(rest)
        rest -= digits
        sums = subset_sums(torch.from_numpy(digits), masks).long().numpy()
        totals = (totals << bits) + sums.astype(object)
    return np.stack([np.unique(row, return_inverse=True)[1] for row in totals])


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
