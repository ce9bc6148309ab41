"""What every metric has, and the two kinds that keep no state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tdahub.errors import MetricError
from tdahub.metrics.intervals import UNLIMITED, Interval


class MetricResult(NamedTuple):
    """A metric's value for a whole run.

    `result` is one number, reported under `name`, or a mapping from keys to numbers. `params`
    are the settings that it was computed with, and are recorded beside it.
    """

    name: str
    params: Mapping[str, Any]
    result: Any


class UndefinedScore(MetricError):
    """The attributions in one row of a block are valid, but the metric has no value for them."""

    def __init__(self, reason: str, row: int = 0) -> None:
        super().__init__(reason)
        self.row = row


class Metric:
    """A name to register under and a direction, which is None where neither end is better."""

    name: str
    higher_is_better: bool | None = True
    _limits: Interval = UNLIMITED  # of its official score


class QueryMetric(Metric, ABC):
    """A metric with a value for each query, and so with an interval."""

    @abstractmethod
    def compute(self, prediction: Tensor, ground_truth: Any) -> Mapping[str, Tensor]:
        """Score attributions ``[B, N]`` against the truth for those rows: key -> ``[B]``."""


class IsolatedMetric(Metric, ABC):
    """A metric that runs the explainer itself, as measuring time or memory must."""

    @abstractmethod
    def compute(
        self, make_explainer: Callable[[], Any], dataloader: Iterable[tuple[Any, Tensor]]
    ) -> float | Mapping[str, float] | MetricResult:
        """Return a number, a mapping from keys to numbers, or a `MetricResult`.

        `make_explainer()` sets up a new explainer. `dataloader` yields the queries as
        ``(inputs, targets)``, and is empty for mislabeling detection, which has none.
        """
