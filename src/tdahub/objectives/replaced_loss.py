"""An objective whose loss is an explainer's ``loss_fn``."""

import copy

from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective
from tdahub.objectives.own import PerExample, per_example, require_rows_apart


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
