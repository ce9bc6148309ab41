"""A recipe's optimizer and learning rate schedule, stepped as one."""

import math
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import lr_scheduler

from tdahub.config.training import Training
from tdahub.errors import ConfigError
from tdahub.training.updates import InPlace, Settings

_OPTIMIZERS: dict[str, Any] = {
    "sgd": optim.SGD,
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "rmsprop": optim.RMSprop,
}
# Each scheduler, with its argument that spans the whole training unless the card sets it.
_SCHEDULERS: dict[str, tuple[Any, str | None]] = {
    "constant": (lr_scheduler.ConstantLR, "total_iters"),
    "step": (lr_scheduler.StepLR, None),
    "cosine": (lr_scheduler.CosineAnnealingLR, "T_max"),
    "linear": (lr_scheduler.LinearLR, "total_iters"),
    "one_cycle": (lr_scheduler.OneCycleLR, "total_steps"),
    "reduce_on_plateau": (lr_scheduler.ReduceLROnPlateau, None),
}


class Optimization:
    """Minimises losses over `parameters`, for a training set of `rows` examples."""

    def __init__(self, parameters: Iterable[Tensor], recipe: Training, rows: int) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if not self._parameters:
            raise ConfigError("The model has no trainable parameters.")
        self._max_grad_norm = recipe.max_grad_norm
        options = recipe.options("optimizer")
        make = _OPTIMIZERS[recipe.optimizer]
        if eps_root := options.pop("eps_root", 0):
            make = partial(InPlace, name=recipe.optimizer, eps_root=eps_root)
        elif recipe.optimizer != "rmsprop" and self._parameters[0].device.type in ("cpu", "cuda"):
            options["fused"] = True
        self._optimizer = make(self._parameters, lr=recipe.lr, **options)

        options = recipe.options("scheduler")
        self._each_step = options.pop("interval", "epoch") == "step"
        each_epoch = math.ceil(rows / recipe.batch_size)
        self._taken, self._steps = 0, recipe.epochs * each_epoch
        self._warmup = min(math.ceil(recipe.warmup * self._steps), self._steps - 1)
        # The schedule starts once the warm-up is over.
        length = math.ceil((self._steps - self._warmup) / (1 if self._each_step else each_epoch))
        scheduler, span = _SCHEDULERS[recipe.scheduler]
        if span:
            options[span] = options.get(span) or length
        if "max_lr" in options:
            options["max_lr"] = options["max_lr"] or recipe.lr
        try:
            self._scheduler = scheduler(self._optimizer, **options)
        except ZeroDivisionError:
            raise ConfigError(
                f"{length} steps are too few for the phases of {recipe.scheduler}. "
                "Raise training.epochs or scheduler_kwargs.pct_start."
            ) from None
        self._first_lr = self.settings["lr"]
        self._warm_up()

    @property
    def settings(self) -> Settings:
        """The rate, the momentum and the other settings of the next step."""
        return self._optimizer.param_groups[0]

    def step(self, losses: Tensor | Iterable[Tensor]) -> Tensor:
        """Step on a loss, or on the sum of parts that are computed one by one, and return it."""
        for parameter in self._parameters:
            parameter.grad = None
        parts = []
        for loss in [losses] if isinstance(losses, Tensor) else losses:
            loss.backward()
            parts.append(loss.detach())
        if self._max_grad_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        self._optimizer.step()
        self._taken += 1
        self._warm_up()
        if self._each_step and self._is_scheduled:
            self._scheduler.step()
        return sum(parts[1:], parts[0])

    def state(self) -> list[Any]:
        return [self._optimizer.state_dict(), self._scheduler.state_dict(), self._taken]

    def restore(self, state: list[Any]) -> None:
        optimizer, scheduler, self._taken = state
        self._optimizer.load_state_dict(optimizer)
        self._scheduler.load_state_dict(scheduler)

    def end_epoch(self, loss: float = math.nan) -> None:
        """Move the schedule on. Only reduce_on_plateau reads `loss`, the epoch's mean."""
        if self._each_step or not self._is_scheduled:
            return
        if isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau):
            self._scheduler.step(loss)
        else:
            self._scheduler.step()

    @property
    def _is_scheduled(self) -> bool:
        """No step follows the last, and one_cycle can divide by zero beyond its end."""
        return self._warmup < self._taken < self._steps

    def _warm_up(self) -> None:
        if self._warmup and self._taken <= self._warmup:
            self._optimizer.param_groups[0]["lr"] = self._first_lr * self._taken / self._warmup


def schedule(recipe: Training, rows: int) -> list[Settings]:
    """Return the optimizer's settings at each step of a training on `rows` examples."""
    return _schedule(recipe.model_dump_json(), rows)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
@torch.enable_grad()
def _schedule(recipe_json: str, rows: int) -> list[Settings]:
    recipe, weight = Training.model_validate_json(recipe_json), torch.zeros(1, requires_grad=True)
    optimization, steps = Optimization([weight], recipe, rows), []
    for _ in range(recipe.epochs):
        for _ in range(0, rows, recipe.batch_size):
            steps.append({**optimization.settings, "params": []})
            optimization.step(0 * weight.sum())
        optimization.end_epoch()
    return list(steps)
