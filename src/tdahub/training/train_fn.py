"""Training by a function of the user's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tdahub._randomness import seeded
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective
from tdahub.store.tensors import hash_tensors
from tdahub.training.predict import check_fit
from tdahub.training.repeatable import repeatable
from tdahub.training.single import DivergenceError, converged

TrainFn = Callable[[nn.Module, Any, int], object]


def train_by(
    train_fn: TrainFn,
    model: nn.Module,
    data: Examples,
    seed: int,
    device: torch.device,
    objective: FullObjective | None = None,
) -> None:
    """Have `train_fn` train `model`, in place or by returning one like it, under `seed`."""
    check_fit(model.to(device), data, objective=objective)
    before = hash_tensors(dict(model.named_parameters()))
    seed %= 2**32  # NumPy takes no more
    with seeded(seed, device), repeatable(device), torch.enable_grad():
        returned = train_fn(model.train(), data, seed)
    if isinstance(returned, nn.Module) and returned is not model:
        try:
            model.load_state_dict(getattr(returned, "_orig_mod", returned).state_dict())
        except RuntimeError as error:
            raise ConfigError(
                f"train_fn returned another kind of model than it was given: {error}"
            ) from error
    model.to(device).eval().zero_grad()
    if hash_tensors(dict(model.named_parameters())) == before:
        raise ConfigError(
            "train_fn left the model's weights as they were. It must train the model that it is "
            "given, or return the trained one."
        )
    if not converged(model, 0):
        raise DivergenceError("train_fn left weights that are NaN or infinite. Lower its rate.")
