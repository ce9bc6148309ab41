"""Which weights are explained, when a model comes with checkpoints."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.models.isolation import isolated
from tdahub.training.checkpoint_files import load_weights


def trained_model(
    model: nn.Module, checkpoints: list[Any], load: Callable[[nn.Module, Any], Any] | None
) -> nn.Module:
    """Return `model` or, if the last checkpoint has other weights, a copy that has those."""
    if not checkpoints:
        return model
    with torch.inference_mode(False):
        last = isolated(model)
        (load or load_weights)(last, checkpoints[-1])
    if all(map(torch.equal, _tensors(last), _tensors(model))):
        return model
    warnings.warn(
        f"The model's weights are not those of the last checkpoint, {checkpoints[-1]!s:.200}, so "
        "that checkpoint is explained. To explain the model as it is, leave out checkpoints.",
        stacklevel=2,
    )
    return last


def _tensors(model: nn.Module) -> list[Tensor]:
    return [x.to_dense() for x in model.state_dict().values() if isinstance(x, Tensor)]
