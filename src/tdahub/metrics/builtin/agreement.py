"""Metrics that say how alike two sets of attributions are."""

from abc import abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from tdahub.metrics.base import MetricResult, StatefulMetric, is_pairwise
from tdahub.metrics.intervals import mean
from tdahub.metrics.registry import register_metric
from tdahub.metrics.ties import checked_k, rows_of, spearman, top_k_chances
from tdahub.metrics.truth import RelevanceTruth, require


class Agreement(StatefulMetric):
    """The mean over queries of the agreement with the first explainer, or with the truth."""

    default_call_type = "pairwise_y_gt"
    higher_is_better = None
    values: list[float]

    def __init__(self, call_type: str | None = None, *, name: str | None = None) -> None:
        super().__init__(call_type, name=name)
        self.params: dict[str, Any] = {}
        self.add_state("values", [])

    @abstractmethod
    def agreement(self, attributions: np.ndarray, other: np.ndarray) -> list[float]:
        """Compare ``[B, N]`` attributions with others, or with boolean relevance, row by row."""

    def update(self, inputs: Any, ground_truths: Any, predictions: Tensor) -> None:
        if not is_pairwise(self):
            ground_truths = require(RelevanceTruth, ground_truths, self.name).relevant
        elif predictions.ndim == 3:  # model randomization: the pass under the trained weights
            predictions, ground_truths = predictions[0], ground_truths[0]
        self.values += self.agreement(
            rows_of(predictions, self.name), rows_of(ground_truths, self.name)
        )

    def compute(self) -> MetricResult:
        return MetricResult(self.name, self.params, mean(np.array(self.values)))


@register_metric()
class RankAgreement(Agreement):
    """Spearman correlation with the first explainer's attributions.

    With ``call_type="single"`` it is the correlation with relevance.
    """

    name = "rank_agreement"

    def agreement(self, attributions: np.ndarray, other: np.ndarray) -> list[float]:
        return spearman(attributions, other).tolist()


@register_metric()
class TopKOverlap(Agreement):
    """Share of the top `k` that is also in the first explainer's top `k`.

    With ``call_type="single"`` it is the share that is relevant: precision at `k`.
    """

    name = "top_k_overlap"

    def __init__(
        self, k: int = 5, call_type: str | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(call_type, name=name)
        self.k = self.params["k"] = checked_k(k)

    def agreement(self, attributions: np.ndarray, other: np.ndarray) -> list[float]:
        return [
            float(self._members(a) @ self._members(b)) / self.k
            for a, b in zip(attributions, other, strict=True)
        ]

    def _members(self, row: np.ndarray) -> np.ndarray:
        return row if row.dtype == bool else top_k_chances(row, self.k)
