"""The three kinds of metric, and the names of the built-in tasks that they are registered for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from enum import StrEnum, auto
from typing import Any, NamedTuple

from torch import Tensor

from tdahub.errors import MetricError, suggest
from tdahub.metrics.intervals import UNLIMITED, Interval


class TaskType(StrEnum):
    """A built-in task. Each member equals its name in lower case, as a card spells it."""

    CLASS_DETECTION = auto()
    SUBCLASS_DETECTION = auto()
    MISLABELING_DETECTION = auto()
    SHORTCUT_DETECTION = auto()
    MIXED_DATASETS = auto()
    LINEAR_DATAMODELING = auto()
    TOP_K_CARDINALITY = auto()
    MODEL_RANDOMIZATION = auto()
    IN_CONTEXT_DATAMODELING = auto()
    MRR = auto()
    RECALL_AT_K = auto()
    TAIL_PATCH = auto()
    LEAVE_ONE_OUT = auto()
    COUNTERFACTUAL_REMOVAL = auto()
    DATA_SELECTION = auto()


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
        """Score the `prediction` ``[B, N]`` against its rows' `ground_truth`: key -> ``[B]``."""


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


_PAIRWISE = "pairwise_"
_CALL_TYPES = ("y_gt", "gt_y", "x_gt", "gt_x", "pairwise_y_gt", "pairwise_gt_y")


class StatefulMetric(Metric, ABC):
    """A metric that is updated block by block, and reset before each run.

    `default_call_type` names the two things that `select` returns, in order: ``x`` is the
    queries' inputs, ``y`` their attributions and ``gt`` the truth. Under ``pairwise_y_gt`` and
    ``pairwise_gt_y``, ``gt`` is the attributions of the first explainer in a comparison.

    Parameters
    ----------
    call_type
        ``"single"`` or ``"pairwise"`` to switch mode, or a call type in full.
    name
        Replaces the class's name, so that two instances can report side by side.
    """

    default_call_type = "y_gt"
    _asked: str | None = None

    def __init__(self, call_type: str | None = None, *, name: str | None = None) -> None:
        self._asked = call_type
        _ = self.call_type  # an impossible one is refused at once
        if name is not None:
            self.name = name

    @property
    def call_type(self) -> str:
        """The call type in force."""
        asked, single = self._asked, self.default_call_type.removeprefix(_PAIRWISE)
        modes = {None: self.default_call_type, "single": single, "pairwise": _PAIRWISE + single}
        found = modes.get(asked, str(asked))
        if found in _CALL_TYPES:
            return found
        hint = suggest(found, [*_CALL_TYPES, "single", "pairwise"])
        if asked == "pairwise" and single in _CALL_TYPES:
            hint = "A pairwise metric compares attributions, so its call type must name y."
        raise MetricError(f"{type(self).__name__} cannot have the call type {found!r}. {hint}")

    def add_state(self, name: str, default: Any) -> None:
        """Make the attribute `name`, which starts every run as a copy of `default`."""
        vars(self).setdefault("_defaults", {})[name] = deepcopy(default)
        setattr(self, name, deepcopy(default))

    def reset(self) -> None:
        """Return every state to its default."""
        for name, default in vars(self).get("_defaults", {}).items():
            setattr(self, name, deepcopy(default))

    def select(self, inputs: Any, ground_truths: Any, predictions: Any) -> tuple[Any, Any]:
        """Return the two arguments that the call type names, in its order."""
        given = {"x": inputs, "gt": ground_truths, "y": predictions}
        first, second = self.call_type.removeprefix(_PAIRWISE).split("_")
        return given[first], given[second]

    @abstractmethod
    def update(self, inputs: Any, ground_truths: Any, predictions: Any) -> None:
        """Take in one block of queries."""

    @abstractmethod
    def compute(self) -> MetricResult:
        """Return the value for all blocks since the last reset."""


def is_pairwise(metric: Metric) -> bool:
    return isinstance(metric, StatefulMetric) and metric.call_type.startswith(_PAIRWISE)
