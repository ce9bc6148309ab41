"""Numbers: outputs ``[B]`` or ``[B, D]``, and as many targets."""

from torch import Tensor

from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective, register_objective, widened


@register_objective("regression")
class Regression(FullObjective):
    """The squared error. It is summed over a row's outputs, and so is each measurement."""

    name = "regression"
    labels = "numbers"
    measurements = ("neg_abs_error", "neg_squared_error", "output")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (_rows(outputs) - _rows(targets)).square().sum(1)

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        if measurement == "output":
            return _rows(outputs).sum(1)
        if measurement == "neg_abs_error":
            return -(_rows(outputs) - _rows(targets)).abs().sum(1)
        return -self.loss(outputs, targets)

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        if (given := outputs[0].numel()) != (wanted := targets[0].numel()):
            raise ConfigError(
                f"The objective regression needs one output for each target, but a row has {given} "
                f"outputs and {wanted} {what} targets. Set num_outputs in model.args to {wanted}."
            )
        if not targets.isfinite().all():
            raise ConfigError(f"A {what} target is missing or infinite. Remove such rows.")

    def quality(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        targets = _rows(targets).double()
        error = (_rows(outputs) - targets).square().mean().item()
        variance = targets.var(0, correction=0).mean().item()
        return ({"r2": 1 - error / variance} if variance else {}) | {"rmse": error**0.5}


def _rows(values: Tensor) -> Tensor:
    """Return ``[B, D]``, so that ``[B]`` and ``[B, 1]`` never broadcast against each other."""
    return widened(values)[..., None].flatten(1)
