"""The metrics of removal, selection and tail-patch: they choose rows, and the truth trains."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.errors import MetricError
from tdahub.metrics.base import MetricResult, QueryMetric, StatefulMetric, TaskType
from tdahub.metrics.noise import Noise, ResampledMetric
from tdahub.metrics.outputs import Output
from tdahub.metrics.registry import register_metric
from tdahub.metrics.ties import checked_k, ranking, rows_of, spearman, top_k
from tdahub.metrics.truth import RetrainingTruth, StepTruth, require

# Random removals of each size. All queries share them.
RANDOM_REMOVALS = 5
# Random selections of each size.
RANDOM_SELECTIONS = 4
# Ways to halve the queries. A split is a mask, and a query's half is the parity of those bits of
# its place. So each split parts neighbours, and any two agree on half of the queries.
SPLITS = range(1, 16, 2)
_EXACT_TIES = 10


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
        draws = [
            permutation(n, self.seed, "random removal", draw) for draw in range(RANDOM_REMOVALS)
        ]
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
        orders += [
            permutation(n, self.seed, "random selection", d) for d in range(RANDOM_SELECTIONS)
        ]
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
        # All queries together are steadier than a half, as far as the two halves agree.
        agreement = torch.from_numpy(spearman(halves[::2], halves[1::2])).clamp(min=0)
        return (quality[:, 0] - quality[:, 1]) / (1 + agreement[:, None, None]).sqrt()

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


def step_weights(row: np.ndarray, k: int, query: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the examples to step on, and their weights in the mean over the top `k` of `row`.

    Every step costs a pass of the model, so a large tie is stood in for by a sample. Each query has
    its own, which makes the mean unbiased and puts the sampling noise in the interval.
    """
    above, tied = top_k(row, k)
    if len(tied) > (most := max(k, _EXACT_TIES)):
        order = permutation(len(row), 0, "tail patch", query).numpy()
        tied = order[np.isin(order, tied)][:most]
    shares = np.repeat([1, (k - len(above)) / len(tied)], [len(above), len(tied)])
    return np.concatenate([above, tied]), shares / k


@register_metric(TaskType.TAIL_PATCH, official=True)
class TailPatchRise(QueryMetric):
    """The mean rise in the answer's probability after one step on each of the top `k` examples."""

    name = "tail_patch_rise"

    def __init__(self, k: int = 3) -> None:
        self.k = checked_k(k)

    def compute(self, prediction: Tensor, ground_truth: StepTruth) -> dict[str, Tensor]:
        truth = require(StepTruth, ground_truth, self.name)
        rows = zip(rows_of(prediction, self.name), truth.query_ids.tolist(), strict=True)
        examples, weights = zip(*(step_weights(row, self.k, id_) for row, id_ in rows), strict=True)
        counts = [len(chosen) for chosen in examples]
        queries = truth.query_ids.repeat_interleave(torch.tensor(counts))
        rises = truth.rises(queries, torch.from_numpy(np.concatenate(examples))).double()
        weighted = rises * torch.from_numpy(np.concatenate(weights))
        return {self.name: torch.stack([part.sum() for part in weighted.split(counts)])}
