"""Which objective a bundle has, and whether a user's own is still the one that built it."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tdahub.benchmarks.core.task_data import TaskData, Tensors
from tdahub.config.card import Card
from tdahub.errors import ConfigError, IntegrityError
from tdahub.objectives.base import FullObjective
from tdahub.objectives.registry import OBJECTIVES
from tdahub.objectives.resolving import card_objective, default_objective

_VALUES = "objective_values"


class _Absent(FullObjective):
    """A user's objective whose code is not here. Scoring a matrix, as a board does, needs none."""

    measurements = ("measure",)

    def __init__(self, card: Card) -> None:
        assert card.objective
        self.name, self._id = card.objective.name, card.id

    def loss(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            f"{self._id} was built with its author's own objective, {self.name!r}. Pass that as "
            f"objective=, or run @register_objective({self.name!r}) first."
        )

    measured = loss


def stored_objective(card: Card, given: Any, truth: Tensors) -> FullObjective:
    """Return the objective of a bundle. `given` can stand in only for a user's own."""
    named = card.objective
    if named and _VALUES in truth:
        known = given is not None or named.name in OBJECTIVES
        return card_objective(card, given) if known else _Absent(card)
    built = card_objective(card)
    if not named and built.labels == "classes":
        built = default_objective(truth["logits"])
    if given is not None and card_objective(card, given).identity() != built.identity():
        raise ConfigError(
            f"{card.id} was built with the objective {built.name}, and its truth holds for no "
            "other. Leave out objective=."
        )
    return built


def to_recognise(objective: FullObjective, outputs: Tensor, data: TaskData) -> Tensors:
    """Return what a bundle stores of a user's objective, since no fingerprint covers its code."""
    return {} if objective.given is objective else {_VALUES: _values(objective, outputs, data)}


def check_objective(objective: FullObjective, card: Card, data: TaskData, truth: Tensors) -> None:
    if (stored := truth.get(_VALUES)) is None:
        return
    values = _values(objective, truth["logits"], data)
    if not torch.allclose(values, stored, rtol=1e-4, atol=1e-6):
        raise IntegrityError(
            f"The objective {objective.name!r} does not give the losses and measurements that "
            f"{card.id} was built with. Pass the one that built it as objective=, or build the "
            "card again under another id."
        )


@torch.no_grad()
def _values(objective: FullObjective, outputs: Tensor, data: TaskData) -> Tensor:
    """Return ``[4, P]``. Other rows' targets add the large errors that a fitted model lacks."""
    labels = data.pool.labels
    functions = (objective.loss, objective.measure)
    values = [f(outputs.clone(), labels.roll(shift, 0)) for f in functions for shift in (0, 1)]
    return torch.stack(values).float().nan_to_num()
