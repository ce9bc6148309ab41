"""The official metrics of top-k cardinality and model randomization, which rank nobody."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub.errors import MetricError
from tdahub.metrics.base import MetricResult, QueryMetric, StatefulMetric, TaskType, UndefinedScore
from tdahub.metrics.registry import register_metric
from tdahub.metrics.ties import checked_k, rows_of, spearman, top_k_chances


@register_metric(TaskType.TOP_K_CARDINALITY, official=True)
class TopKDistinctShare(StatefulMetric):
    """Distinct training examples in all queries' top `k`, as a share of the Q·k places.

    Each query breaks its ties independently of the others.
    """

    name = "top_k_cardinality"
    unseen: np.ndarray | None  # [N]: the chance that an example is in no top k so far
    queries: int

    def __init__(
        self, k: int = 5, call_type: str | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(call_type, name=name)
        self.k = checked_k(k)
        self.add_state("unseen", None)
        self.add_state("queries", 0)

    def update(self, inputs: Any, ground_truths: Any, predictions: Tensor) -> None:
        for row in rows_of(predictions, self.name):
            if self.unseen is None:
                self.unseen = np.ones(len(row))
            self.unseen *= 1 - top_k_chances(row, self.k)
            self.queries += 1

    def compute(self) -> MetricResult:
        if self.unseen is None:
            raise MetricError("There are no queries to score.")
        share = math.fsum(1 - self.unseen) / (self.queries * self.k)
        return MetricResult(self.name, {"k": self.k}, share)


@register_metric(TaskType.MODEL_RANDOMIZATION, official=True)
class RandomizationCorrelation(QueryMetric):
    """Rank correlation of attributions under trained and random weights; near 0 is good."""

    name = "randomization_correlation"
    _limits = (-1.0, 1.0)
    higher_is_better = None

    def compute(self, prediction: Tensor, ground_truth: None) -> dict[str, Tensor]:
        if prediction.ndim != 3 or len(prediction) != 2:
            raise MetricError(
                f"{self.name} scores two passes, of shape [2, Q, N], not {list(prediction.shape)}."
            )
        passes = prediction.numpy()
        for weights, rows in zip(("trained", "random"), passes, strict=True):
            constant = rows.min(1) == rows.max(1)
            if constant.any():
                raise UndefinedScore(
                    f"its attributions under the {weights} weights are constant, and counting "
                    "that as no correlation would look perfect",
                    int(constant.argmax()),
                )
        return {self.name: torch.from_numpy(spearman(*passes))}
