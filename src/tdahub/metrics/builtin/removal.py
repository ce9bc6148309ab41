"""The official metric of counterfactual removal. The truth retrains; this chooses the rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.errors import MetricError
from tdahub.metrics.noise import Noise, ResampledMetric
from tdahub.metrics.registry import register_metric
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.ties import checked_k, ranking, rows_of
from tdahub.metrics.truth import RetrainingTruth, require

# Random removals of each size. All queries share them.
RANDOM_DRAWS = 5


@register_metric(TaskType.COUNTERFACTUAL_REMOVAL, official=True)
class RemovalFall(ResampledMetric):
    """The fall in a query's measurement after retraining without its top k rows, over `k`."""

    name = "removal_fall"

    def __init__(self, k: Sequence[int] = (1,), seed: int = 0) -> None:
        self.k, self.seed = [checked_k(size) for size in k], seed

    def measure(
        self, prediction: Tensor, ground_truth: RetrainingTruth
    ) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
        values = self._by_seed(prediction, ground_truth)
        queries = [{key: values[key][:, row] for key in values} for row in range(len(prediction))]
        return {key: by_seed.mean(0) for key, by_seed in values.items()}, queries

    def noise(self, rows: list[dict[str, Tensor]]) -> dict[str, Noise]:
        return {
            key: Noise.of_held_out(np.stack([row[key] for row in rows], 1), share=key == "flipped")
            for key, by_seed in rows[0].items()
            if len(by_seed) > 1
        }

    def _by_seed(self, prediction: Tensor, ground_truth: RetrainingTruth) -> dict[str, Tensor]:
        """Return key -> ``[S, B]``."""
        truth, n = require(RetrainingTruth, ground_truth, self.name), prediction.shape[1]
        if max(self.k) >= n:
            raise MetricError(
                f"k must leave some of the {n:,} training rows, and is {max(self.k)}."
            )
        ids, sizes = truth.query_ids, len(self.k)
        rows = zip(rows_of(prediction, self.name), ids.tolist(), strict=True)
        tops = self._without([ranking(row, self.seed, query) for row, query in rows])
        draws = [permutation(n, self.seed, "random removal", draw) for draw in range(RANDOM_DRAWS)]
        shared = torch.cat([torch.ones(1, n, dtype=torch.bool), self._without(draws)])
        common = truth.retrain(shared, ids.expand(len(shared), -1), None)
        own = truth.retrain(tops, ids.repeat_interleave(sizes)[:, None], None)
        measured = common.measurements.double()  # with all rows, then without each draw
        falls = measured[:, 0, :, None] - own.measurements.double().view(-1, len(ids), sizes)
        random = (measured[:, :1] - measured[:, 1:]).unflatten(1, (-1, sizes)).mT
        # [S, B, len(k)]. Under one seed, the draws are what varies.
        random = random.mean(1) if len(random) > 1 else random[0]
        values = {self.name: falls.mean(2), "random_removal": random.mean(2)}
        if own.classes is not None and common.classes is not None:
            flips = own.classes.view(-1, len(ids), sizes) != common.classes[:, 0, :, None]
            values["flipped"] = flips.double().mean(2)
        for place, k in enumerate(self.k):
            values |= {f"score@{k}": falls[..., place], f"random_removal@{k}": random[..., place]}
        return values

    def _without(self, orders: list[Tensor]) -> Tensor:
        """Return masks ``[len(orders) × len(k), N]``, each without the first k of an order."""
        places = torch.stack(orders).argsort(1)
        return (places[:, None] >= torch.tensor(self.k)[:, None]).flatten(0, 1)
