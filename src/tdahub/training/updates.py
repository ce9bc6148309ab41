"""The optimizers as pure functions, which unlike PyTorch's can be differentiated."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, optim

Moments = dict[str, Tensor]
# One group of a PyTorch optimizer, such as ``{"lr": 0.1, "momentum": 0.9, ...}``.
Settings = Mapping[str, Any]
Update = Callable[[Tensor, Tensor, Moments, int, Settings], tuple[Tensor, Moments]]


def _sgd(weight: Tensor, grad: Tensor, old: Moments, _: int, s: Settings) -> tuple[Tensor, Moments]:
    grad, new = _decayed(grad, weight, s), {}
    if momentum := s["momentum"]:
        new["momentum"] = grad
        if old:
            new["momentum"] = (old["momentum"] * momentum).add_(grad, alpha=1 - s["dampening"])
        grad = grad.add(new["momentum"], alpha=momentum) if s["nesterov"] else new["momentum"]
    return weight.add(grad, alpha=-s["lr"]), new


def _adam(
    weight: Tensor, grad: Tensor, old: Moments, steps: int, s: Settings
) -> tuple[Tensor, Moments]:
    (first, second), grad = s["betas"], _decayed(grad, weight, s)
    new = {
        "mean": _averaged(old.get("mean"), grad, first),
        "square": _averaged(old.get("square"), grad * grad, second),
    }
    square = new["square"]
    if s["amsgrad"]:
        square = new["largest"] = old.get("largest", square).maximum(square)
    scale = _root(square / (1 - second**steps) + s.get("eps_root", 0)) + s["eps"]
    return weight.addcdiv(new["mean"], scale, value=-s["lr"] / (1 - first**steps)), new


def _adamw(
    weight: Tensor, grad: Tensor, old: Moments, steps: int, s: Settings
) -> tuple[Tensor, Moments]:
    shrunk = weight * (1 - s["lr"] * s["weight_decay"])
    return _adam(shrunk, grad, old, steps, {**s, "weight_decay": 0})


def _rmsprop(
    weight: Tensor, grad: Tensor, old: Moments, _: int, s: Settings
) -> tuple[Tensor, Moments]:
    grad = _decayed(grad, weight, s)
    new = {"square": _averaged(old.get("square"), grad * grad, s["alpha"])}
    variance = new["square"]
    if s["centered"]:
        new["mean"] = _averaged(old.get("mean"), grad, s["alpha"])
        variance = variance - new["mean"] ** 2
    step = grad / (_root(variance) + s["eps"])
    if s["momentum"]:
        step = new["momentum"] = old.get("momentum", 0) * s["momentum"] + step
    return weight.add(step, alpha=-s["lr"]), new


def divisor(moments: Moments, steps: int, s: Settings) -> Tensor | float:
    """Return the rate over how far a step would go, along a gradient that has long been 1."""
    inertia = (1 - s.get("momentum", 0)) / (1 - s.get("dampening", 0))
    if "square" not in moments:
        return inertia
    square = moments.get("largest", moments["square"])
    if "betas" in s:
        square = square / (1 - s["betas"][1] ** steps) + s.get("eps_root", 0)
    elif s["centered"]:
        square = square - moments["mean"] ** 2
    return (_root(square) + s["eps"]) * inertia


def _decayed(grad: Tensor, weight: Tensor, s: Settings) -> Tensor:
    return grad.add(weight, alpha=s["weight_decay"]) if s["weight_decay"] else grad


def _root(square: Tensor) -> Tensor:
    """A weight that has had no gradient has 0 here, where the root's derivative is infinite."""
    return square.clamp_min(torch.finfo(square.dtype).tiny).sqrt()


def _averaged(old: Tensor | None, value: Tensor, decay: float) -> Tensor:
    return value * (1 - decay) if old is None else old.lerp(value, 1 - decay)


# Each takes a weight, its gradient, its moments, the number of its update from 1, and the settings.
UPDATES: dict[str, Update] = {"sgd": _sgd, "adam": _adam, "adamw": _adamw, "rmsprop": _rmsprop}


class InPlace(optim.Optimizer):
    """One of `UPDATES` as a PyTorch optimizer, for settings that PyTorch's own do not have."""

    def __init__(self, parameters: Iterable[Tensor], name: str, **settings: Any) -> None:
        super().__init__(parameters, settings)
        self._update = UPDATES[name]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            old = self.state[weight]
            steps = old.pop("step", 0) + 1
            new, moments = self._update(weight, weight.grad, old, steps, group)
            self.state[weight] = {**moments, "step": steps}
            weight.copy_(new)
