"""A user's objective or ``loss_fn``, held to its contract."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective, Objective
from tdahub.objectives.drawing import Drawing
from tdahub.store.code_hash import hash_code

PerExample = Callable[[Tensor, Tensor], Tensor]


class Own(FullObjective):
    measurements = ("measure",)

    def __init__(self, given: Objective, name: str, args: Mapping[str, Any]) -> None:
        self._given, self.name, self.args, self.labels = given, name, args, given.labels
        if self.labels not in ("any", "classes", "numbers"):
            raise ConfigError(
                f"{name}.labels must be 'any', 'classes' or 'numbers', not {self.labels!r:.60}."
            )

    @property
    def given(self) -> Objective:
        return self._given

    @cached_property
    def _code(self) -> str:
        return hash_code(self._given)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"code": self._code}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return per_example(self._given.loss, f"{self.name}.loss", outputs, targets)

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        return per_example(self._given.measure, f"{self.name}.measure", outputs, targets)

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        for method in ("loss", "measure"):
            require_rows_apart(
                getattr(self._given, method), f"{self.name}.{method}", outputs, targets
            )

    def classes(self, outputs: Tensor) -> Tensor:
        if self.labels != "classes":
            raise ConfigError(
                f"This needs predicted classes. If the outputs of {self.name} are logits, give it "
                'the attribute labels = "classes".'
            )
        return outputs.argmax(1) if outputs[0].numel() > 1 else (outputs.flatten() > 0).long()


class OwnDrawing(Drawing, Own):
    """A user's objective that defines `run`."""

    def __init__(self, given: Objective, name: str, args: Mapping[str, Any]) -> None:
        super().__init__(given, name, args)
        self.draws = given.draws
        if not isinstance(self.draws, int) or self.draws < 1 or self.labels == "classes":
            raise ConfigError(
                f"{name} defines run, so its draws must be a whole number from 1, and its labels "
                "'any' or 'numbers': a mean over draws predicts no class."
            )

    def run(
        self, model: nn.Module, inputs: Inputs, targets: Tensor, seeds: Tensor, draws: int
    ) -> tuple[Tensor, Tensor]:
        found = self._given.run(model, inputs, targets, seeds, draws)
        is_pair = isinstance(found, tuple) and len(found) == 2
        if not (is_pair and all(torch.is_tensor(x) and x.shape[:1] == seeds.shape for x in found)):
            raise ConfigError(
                f"{self.name}.run must return outputs and targets, both [{len(seeds)}, ...]. Give "
                "the draws an axis of their own, after that of the rows."
            )
        return found

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        """Only `run` knows what the data's targets must be."""


def own_objective(given: Objective, name: str, args: Mapping[str, Any]) -> Own:
    if type(given).run is Objective.run:
        return Own(given, name, args)
    try:
        inspect.signature(given.run).bind(*range(5))
    except TypeError:  # Something else of the user's has this name.
        return Own(given, name, args)
    return OwnDrawing(given, name, args)


class ReplacedLoss(FullObjective):
    """It measures what `original` does or, without one, minus the loss."""

    name = "loss_fn"

    def __init__(self, loss_fn: PerExample, original: FullObjective | None) -> None:
        if isinstance(loss_fn, type) or not callable(loss_fn):
            raise ConfigError(
                f"loss_fn must be a function or an instance of a torch loss, not {loss_fn!r:.60}."
            )
        self._loss, self._original = _unreduced(loss_fn), original
        self.labels = original.labels if original else "any"
        self.measurements = original.measurements if original else ("neg_loss",)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return per_example(self._loss, "loss_fn", outputs, targets)

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        if self._original is None:
            return -self.loss(outputs, targets)
        return self._original.measured(outputs, targets, measurement)

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        if self._original:
            self._original.check(outputs, targets, what)
        require_rows_apart(self._loss, "loss_fn", outputs, targets)

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        if self._original:
            self._original.check_model(model, inputs)


def _unreduced(function: PerExample) -> PerExample:
    """Make one of torch's loss modules, of any reduction, sum over each example alone."""
    if not (isinstance(function, nn.Module) and hasattr(function, "reduction")):
        return function
    module = copy.deepcopy(function)
    module.reduction = "none"  # type: ignore[assignment]

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.numel() == outputs.numel():  # as [B] is to [B, 1]
            targets = targets.reshape(outputs.shape).to(outputs.dtype)
        return module(outputs, targets)[..., None].flatten(1).sum(1)

    return loss


def per_example(function: PerExample, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return ``function(outputs, targets)`` as ``[B]``, or refuse what it gives."""
    values, size = function(outputs, targets), len(outputs)
    if not isinstance(values, Tensor) or values.shape not in ((size,), (size, 1)):
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ConfigError(
            f"{name} must return one number for each example, [{size}], but gave {found} for "
            f"outputs {list(outputs.shape)} and targets {list(targets.shape)}. Give torch's losses "
            "reduction='none', and outputs and targets one shape before you subtract them."
        )
    if outputs.requires_grad and torch.is_grad_enabled() and not values.requires_grad:
        raise ConfigError(
            f"{name} has no gradient in the model's outputs. Compute it with torch, without "
            "detach, argmax or comparisons."
        )
    return values.flatten()


@torch.no_grad()
def require_rows_apart(function: PerExample, name: str, outputs: Tensor, targets: Tensor) -> None:
    """Refuse a function whose value for a row depends on the rest of its batch."""
    targets = targets[: len(outputs)].to(outputs.device)
    together = per_example(function, name, outputs, targets)
    # A batch of copies of one row has the same shapes, and no other row to mix in.
    copies = torch.arange(len(outputs))[:, None].expand(-1, len(outputs))
    alone = torch.stack([per_example(function, name, outputs[i], targets[i])[0] for i in copies])
    if not torch.allclose(together, alone, rtol=1e-3, atol=1e-6, equal_nan=True):
        raise ConfigError(
            f"What {name} gives for one example depends on the rest of its batch, or is random. "
            f"It gets outputs {list(outputs.shape)} and targets {list(targets.shape)}: check that "
            "they do not broadcast against each other, and that no mean runs over the batch."
        )
