"""Feeds give blocks to one metric, and hold it to its contract."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tdahub.errors import MetricError
from tdahub.metrics.base import QueryMetric, StatefulMetric, UndefinedScore, is_pairwise
from tdahub.metrics.builtin.correlations import LDS
from tdahub.metrics.builtin.retraining import SelectionQuality
from tdahub.metrics.noise import ResampledMetric
from tdahub.metrics.outputs import CEILING, Output, keyed, numbers, whole_run
from tdahub.metrics.registry import name_of
from tdahub.metrics.truth import RelevanceTruth, SubsetTruth

_RESAMPLED = ResampledMetric.compute


@dataclass(frozen=True)
class Block:
    """Some queries, with all that a metric may be given about them."""

    ids: Sequence[int]
    prediction: Tensor
    truth: Any
    inputs: Any
    reference: Tensor | None

    def scored(self) -> "Block":
        """Return the block without the training rows that belong to another split."""
        if not isinstance(self.truth, RelevanceTruth) or self.truth.scored is None:
            return self
        rows = self.truth.scored
        return replace(
            self,
            prediction=self.prediction[..., rows],
            truth=RelevanceTruth(self.truth.relevant[:, rows]),
            reference=None if self.reference is None else self.reference[..., rows],
        )

    def copy(self) -> "Block":
        """Return a block that a metric can write to without changing what the next one sees."""
        return Block(**{name: _copy(value) for name, value in vars(self).items()})


def _copy(value: Any) -> Any:
    if isinstance(value, RelevanceTruth | SubsetTruth):
        return replace(value, **_copy(vars(value)))
    return tree_map_only(Tensor, Tensor.clone, value)


class QueryFeed:
    def __init__(self, metric: QueryMetric, official: bool) -> None:
        self.metric, self.name, self.official = metric, name_of(metric), official
        self._values: dict[str, list[np.ndarray]] = {}
        self._kept: list[Any] = []

    def update(self, block: Block) -> None:
        returned = self._compute(block)
        if self._values and set(returned) != set(self._values):
            raise MetricError(
                f"The metric {self.name!r} returned the keys {sorted(self._values)} for some "
                f"queries and {sorted(returned)} for others. It must always return the same keys."
            )
        for key, value in returned.items():
            what = f"The output {key!r} of the metric {self.name!r}"
            self._values.setdefault(key, []).append(numbers(value, what, block.ids))

    def _compute(self, block: Block) -> dict[str, Any]:
        metric = self.metric
        try:
            # A subclass of a built-in metric that has its own `compute` is an ordinary metric.
            if isinstance(metric, ResampledMetric) and type(metric).compute is _RESAMPLED:
                returned, kept = metric.measure(block.prediction, block.truth)
                self._kept += kept
            else:
                returned = dict(keyed(metric.compute(block.prediction, block.truth), self.name))
        except UndefinedScore as error:
            raise UndefinedScore(
                f"{self.name} is not defined for query {block.ids[error.row]}: {error}."
            ) from None
        ceiling = metric.ceiling(block.truth) if self.official and isinstance(metric, LDS) else None
        return returned if ceiling is None else {**returned, CEILING: ceiling}

    def outputs(self, ids: Sequence[int], intervals: bool) -> dict[str, Output]:
        metric = self.metric
        params = {
            name: value
            for name, value in vars(metric).items()
            if isinstance(value, str | int | float) and not name.startswith("_")
        }
        outputs = {
            key: Output(self.name, metric.higher_is_better, np.concatenate(parts), True, params)
            for key, parts in self._values.items()
        }
        if self._kept and isinstance(metric, ResampledMetric):
            for key, noise in metric.noise([self._kept[row] for row in np.argsort(ids)]).items():
                outputs[key].noise = noise
        return outputs


class StatefulFeed:
    def __init__(self, metric: StatefulMetric, official: bool) -> None:
        self.metric, self.name, self.official = metric, name_of(metric), official
        metric.reset()

    def update(self, block: Block) -> None:
        if is_pairwise(self.metric) and block.reference is None:
            raise MetricError(
                f"The metric {self.name!r} is pairwise: it compares one explainer with another. "
                'Use it in compare, or make it with call_type="single".'
            )
        truth = block.reference if is_pairwise(self.metric) else block.truth
        self.metric.update(block.inputs, truth, block.prediction)

    def outputs(self, ids: Sequence[int], intervals: bool) -> dict[str, Output]:
        metric = self.metric
        if isinstance(metric, SelectionQuality):
            return metric.outputs(intervals)
        return whole_run(metric.compute(), self.name, metric.higher_is_better)
