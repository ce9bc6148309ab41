"""The official metric of data selection. The truth retrains; this chooses the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.errors import MetricError
from tdahub.metrics.noise import HeldOutMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import ranking, rows_of
from tdahub.metrics.truth import RetrainingTruth, require

# Random selections of each size.
RANDOM_DRAWS = 4


@register_metric(TaskType.DATA_SELECTION, official=True)
class SelectionQuality(HeldOutMetric):
    """Held-out accuracy, or else the measurement, after training on the highest-scored rows."""

    name = "selection_quality"
    total: Any
    truth: RetrainingTruth | None

    def __init__(self, keep: Sequence[float] = (0.5,), seed: int = 0) -> None:
        super().__init__()
        self.keep, self.seed = list(keep), seed
        self.add_state("total", 0.0)
        self.add_state("truth", None)

    def update(self, inputs: Any, ground_truths: RetrainingTruth, predictions: Tensor) -> None:
        self.truth = require(RetrainingTruth, ground_truths, self.name)
        for row in rows_of(predictions, self.name):  # one by one, so that blocks change no sum
            self.total = self.total + row.astype(np.float64)

    def measure(self) -> dict[str, np.ndarray]:
        if self.truth is None or self.truth.held_out is None:
            raise MetricError(f"{self.name} needs held-out rows. Use it on data_selection.")
        n = len(self.total)
        orders = [ranking(self.total, self.seed, "selection")]
        orders += [permutation(n, self.seed, "random selection", d) for d in range(RANDOM_DRAWS)]
        sizes = torch.tensor([round(share * n) for share in self.keep])
        masks = (torch.stack(orders).argsort(1)[:, None] < sizes[:, None]).flatten(0, 1)
        masks = torch.cat([masks, torch.ones(1, n, dtype=torch.bool)])
        found = self.truth.retrain(masks, self.truth.held_out.expand(len(masks), -1))
        quality = (found.measurements if found.correct is None else found.correct).double()
        by_order = quality[:, :-1].unflatten(1, (len(orders), -1))
        # [S, shares, H]. The draws stand in for the seeds, as they vary more.
        own, random = by_order[:, 0], by_order[:, 1:].mean(0)
        values = {
            self.name: own.mean(1),
            "random_selection": random.mean(1),
            "all_rows": quality[:, -1],
        }
        for place, share in enumerate(self.keep):
            values[f"score@{share:g}"] = own[:, place]
            values[f"random_selection@{share:g}"] = random[:, place]
        return {key: value.numpy() for key, value in values.items()}
