"""The two methods that a user writes, and all that the rest of tdahub asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tdahub.config.registry import Factory, Registry
from tdahub.data.batches import Inputs
from tdahub.data.examples import are_classes
from tdahub.data.table import Labels
from tdahub.errors import ConfigError, suggest
from tdahub.models.calling import logits_of

OBJECTIVES = Registry[Callable[..., Any]]("objective")


class Objective(ABC):
    """What a model is trained on, and what is attributed.

    Both methods get a batch's outputs, as the model returns them, and its targets. They must treat
    each example on its own, and be differentiable in the outputs.

    Attributes
    ----------
    labels : {"any", "classes", "numbers"}
        How a file's label column is read. With ``"any"``, text becomes class numbers, whole numbers
        stay int64 and other numbers become float32.
    draws : int
        How many fixed draws of a row are measured, if `run` is defined.
    """

    labels: Literal["any", "classes", "numbers"] = "any"
    draws: int = 100

    def run(
        self, model: nn.Module, inputs: Inputs, targets: Tensor, seeds: Tensor, draws: int
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs and the targets, both ``[B, ...]``, that `loss` and `measure` get.

        Define it to run the model on `draws` random changes of each row, which must follow from
        that row's one of `seeds` ``[B]`` alone. Training asks for one draw, under new seeds.
        """
        return logits_of(model, inputs), targets

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return ``[B]``. Training minimises its mean."""

    @abstractmethod
    def measure(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return ``[B]``. A positive attribution means that training on an example raises it."""


class FullObjective(Objective):
    """A built-in objective, or a user's after `resolve_objective`. It is no part of the public API.

    Its targets are classes if `labels` is ``"classes"``.

    Attributes
    ----------
    name : str
    args : dict
        Those of the card's ``objective.args`` that differ from their defaults.
    measurements : tuple of str
        The default comes first, and is what `measure` gives.
    summarises : bool
        Whether `forward` gives a few numbers in place of a row's logits, too many to store.
        They start with the `measurements`. `loss`, `measured` and `check` still take the logits.
    """

    name: str
    labels: Labels  # type: ignore[assignment]
    summarises = False
    args: Mapping[str, Any] = {}
    measurements: tuple[str, ...]

    @property
    def given(self) -> Objective:
        """The object to hand to a user's explainer: their own, if they wrote it."""
        return self

    def identity(self) -> dict[str, Any]:
        """Return plain data for cache keys. For a user's own it holds a hash of the code."""
        return {"name": self.name, "args": dict(self.args)}

    def measurement(self, name: str = "margin") -> str:
        """Return the measurement that `name` means: ``"margin"`` is the default, if it has none."""
        if name in self.measurements:
            return name
        if name == "margin":
            return self.measurements[0]
        raise ConfigError(
            f"Unknown measurement {name!r} for the objective {self.name}. "
            f"{suggest(name, self.measurements)}"
        )

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -self.measured(outputs, targets, "log_prob")

    def measure(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.measured(outputs, targets, self.measurements[0])

    @abstractmethod
    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        """Return ``[B]``: one of `measurements`."""

    def forward(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
        """Return the outputs ``[B, ...]`` that are stored. The methods below take these."""
        outputs = logits_of(model, inputs)
        if isinstance(outputs, Tensor) and len(targets) == 1 and outputs.shape[:1] != (1,):
            return outputs[None]  # the model ends in squeeze()
        return outputs

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        """Refuse a model and data that do not fit, from a few `outputs` and all `targets`.

        The outputs are those of the first targets. `what` names the rows in the error.
        """

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        """Refuse a model for what its outputs alone do not show."""

    def row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return ``[B]``, from what `forward` gives."""
        return -outputs[:, 0] if self.summarises else self.loss(outputs, targets)

    def mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return what one step of training minimises."""
        return self.row_losses(outputs, targets).mean()

    def stacked_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean losses ``[K]`` of outputs ``[K, B, C]`` and targets ``[K, B, ...]``."""
        return (
            self.loss(outputs.flatten(0, 1), targets.flatten(0, 1)).view(len(outputs), -1).mean(1)
        )

    def outcomes(self, outputs: Tensor, targets: Tensor, measurement: str = "margin") -> Tensor:
        """Return ``[S, M, Q]``, from the outputs ``[S, M, Q, ...]`` and targets ``[Q, ...]``."""
        measurement = self.measurement(measurement)
        if self.summarises:
            return outputs[..., self.measurements.index(measurement)]
        repeated = targets.expand(*outputs.shape[:2], *targets.shape).flatten(0, 2)
        values = self.measured(outputs.flatten(0, 2), repeated, measurement)
        return values.detach().view(outputs.shape[:3])

    def classes(self, outputs: Tensor) -> Tensor:
        """Return the predicted classes ``[B]``."""
        raise ConfigError(
            f"This needs predicted classes, and the objective {self.name} has none. "
            "Use the objective classification or binary."
        )

    def correct(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
        """Return ``[B]``: whether the model predicts each target."""
        return self.classes(self.forward(model, inputs, targets)) == targets.flatten()

    def quality(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Return figures of how good one model is, by name, such as ``{"accuracy": 0.9}``."""
        if self.labels == "classes":
            right = self.classes(outputs) == targets.flatten()
            return {"accuracy": right.double().mean().item()}
        return {"loss": self.loss(outputs, targets).double().mean().item()}

    def num_outputs(self, targets: Tensor) -> int:
        """Return the width of a head for these targets ``[N, ...]``."""
        if are_classes(targets) and self.labels in ("classes", "any"):
            return max(2, int(targets.max()) + 1)
        return targets[0].numel()


def widened(outputs: Tensor) -> Tensor:
    """Return `outputs` in float32 at least."""
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def register_objective(name: str) -> Callable[[Factory], Factory]:
    """Register an `Objective` class for cards to name. It is called with ``objective.args``."""
    return OBJECTIVES.decorator(name)
