"""The official metric of data selection. The truth retrains; this chooses the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.errors import MetricError
from tdahub.metrics.base import MetricResult, StatefulMetric
from tdahub.metrics.noise import Noise
from tdahub.metrics.outputs import Output
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import ranking, rows_of
from tdahub.metrics.truth import RetrainingTruth, require

# Random selections of each size.
RANDOM_DRAWS = 4
# Ways to halve the queries. A query's half is the parity of these bits of its place, so each split
# parts neighbours, and any two splits agree on half of the queries.
SPLITS = (0b001, 0b011, 0b101, 0b111)


@register_metric(TaskType.DATA_SELECTION, official=True)
class SelectionQuality(StatefulMetric):
    """Held-out accuracy, or else the measurement, after training on the highest-scored rows.

    The score rests on one selection, and other queries would select other rows. To show how much
    that matters, the interval also trains on what each half of the queries selects.
    """

    name = "selection_quality"
    total: Any  # [N]: the attributions, summed over queries
    halves: Any  # [len(SPLITS), 2, N]: the same for each half
    queries: int
    truth: RetrainingTruth | None

    def __init__(self, keep: Sequence[float] = (0.5,), seed: int = 0) -> None:
        super().__init__()
        self.keep, self.seed = list(keep), seed
        for name, start in {"total": 0.0, "halves": None, "queries": 0, "truth": None}.items():
            self.add_state(name, start)

    def update(self, inputs: Any, ground_truths: RetrainingTruth, predictions: Tensor) -> None:
        self.truth = require(RetrainingTruth, ground_truths, self.name)
        if self.halves is None:
            self.halves = np.zeros((len(SPLITS), 2, predictions.shape[-1]))
        for row in rows_of(predictions, self.name):  # one by one, so that blocks change no sum
            self.total = self.total + row.astype(np.float64)
            for split, bits in enumerate(SPLITS):
                self.halves[split, (self.queries & bits).bit_count() % 2] += row
            self.queries += 1

    def compute(self) -> MetricResult:
        outputs = self.outputs(intervals=False)
        return MetricResult(self.name, {}, {key: output.value for key, output in outputs.items()})

    def outputs(self, intervals: bool) -> dict[str, Output]:
        if self.truth is None or self.truth.held_out is None:
            raise MetricError(f"{self.name} needs held-out rows. Use it on data_selection.")
        n = len(self.total)
        orders = [ranking(self.total, self.seed, "selection")]
        orders += [permutation(n, self.seed, "random selection", d) for d in range(RANDOM_DRAWS)]
        masks = torch.cat([self._tops(orders), torch.ones(1, n, dtype=torch.bool)])
        quality, is_share = self._quality(masks, None)
        by_order = quality[:, :-1].unflatten(1, (len(orders), -1))
        # [S, shares, H]. The draws stand in for the seeds, as they vary more.
        own, random = by_order[:, 0], by_order[:, 1:].mean(0)
        gaps = self._gaps_of_halves() if intervals and self.queries > 1 else None

        def output(values: Tensor, has_noise: bool = True) -> Output:
            noise = Noise.of_held_out(values.numpy(), is_share) if has_noise else None
            return Output(self.name, True, values.numpy().mean().reshape(1), False, noise=noise)

        def selected(shares: slice) -> Output:
            found = output(own[:, shares].mean(1), gaps is not None)
            if found.noise and gaps is not None:
                found.noise = found.noise.with_halves(gaps[:, shares].mean(1).numpy())
            return found

        outputs = {
            self.name: selected(slice(None)),
            "random_selection": output(random.mean(1)),
            "all_rows": output(quality[:, -1]),
        }
        for place, share in enumerate(self.keep):
            outputs[f"score@{share:g}"] = selected(slice(place, place + 1))
            outputs[f"random_selection@{share:g}"] = output(random[:, place])
        return outputs

    def _gaps_of_halves(self) -> Tensor:
        """Return ``[K, shares, H]``: for K splits, one half's model less the other's."""
        halves = self.halves[: self.queries // 2].reshape(-1, len(self.total))
        orders = [ranking(sums, self.seed, "half", place) for place, sums in enumerate(halves)]
        quality = self._quality(self._tops(orders), 1)[0][0].unflatten(0, (-1, 2, len(self.keep)))
        return quality[:, 0] - quality[:, 1]

    def _tops(self, orders: list[Tensor]) -> Tensor:
        """Return masks ``[len(orders) × shares, N]`` of the first rows of each order."""
        sizes = torch.tensor([round(share * len(self.total)) for share in self.keep])
        return (torch.stack(orders).argsort(1)[:, None] < sizes[:, None]).flatten(0, 1)

    def _quality(self, masks: Tensor, seeds: int | None) -> tuple[Tensor, bool]:
        """Return ``[S, len(masks), H]`` after training on `masks`, and whether it is accuracy."""
        assert self.truth is not None
        assert self.truth.held_out is not None
        found = self.truth.retrain(masks, self.truth.held_out.expand(len(masks), -1), seeds)
        if found.correct is None:
            return found.measurements.double(), False
        return found.correct.double(), True
