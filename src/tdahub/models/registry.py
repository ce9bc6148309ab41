"""Architectures by name."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tdahub._randomness import seeded
from tdahub.config.card import TRANSFORMERS
from tdahub.config.registry import Factory, Registry
from tdahub.config.strict import typed
from tdahub.errors import ConfigError, IntegrityError
from tdahub.store.tensors import checkpoint_bytes

MAX_PARAMETERS = 2**30
# Tables that a model computes and no checkpoint holds, such as positions and masks.
MAX_BUFFER_VALUES = 2**28

_MODELS = Registry[Callable[..., nn.Module]]("model")


def register_model(name: str) -> Callable[[Factory], Factory]:
    """Register a module class, or a function that makes a module, for cards to name.

    It is called with the card's ``model.args`` and must give a freshly initialised model.
    """
    return _MODELS.decorator(name)


def model_factory(name: str) -> Callable[..., nn.Module]:
    return _MODELS[name]


def is_registered(name: str) -> bool:
    return name in _MODELS


def build_model(name: str, args: Mapping[str, Any], seed: int) -> nn.Module:
    """Return a fresh model on the CPU, whose weights depend on `seed` alone."""
    return make_model(name, model_factory(name), args, seed)


def make_model(
    name: str, factory: Callable[..., nn.Module], args: Mapping[str, Any], seed: int
) -> nn.Module:
    """Call `factory`, which errors call `name`, under `seed`."""
    try:
        if _is_built_in(factory):
            args = typed(factory.__init__, args)
            if (size := _size(factory, args)[0]) > MAX_PARAMETERS:
                raise ValueError(f"{size:,} parameters are over the limit of {MAX_PARAMETERS:,}")
        with seeded(seed):
            model = factory(**args)
    except (TypeError, ValueError, RuntimeError) as error:
        if not args:
            raise ConfigError(
                f"Cannot make the model {name!r} without arguments: {error}"
            ) from error
        raise ConfigError(f"model.args {dict(args)} do not fit {name!r}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model {name!r} must be a torch module, not {type(model).__name__}.")
    return model


def require_size(
    name: str, factory: Callable[..., nn.Module], args: Mapping[str, Any], checkpoint: Path
) -> None:
    """Refuse arguments that make a model larger than `checkpoint`, before it takes any memory."""
    try:
        weights, buffers = _size(factory, args)
    except Exception:
        # A user's code may need real tensors. What else is wrong shows when the model is made.
        if name != TRANSFORMERS:
            return
        raise
    stored = checkpoint_bytes(checkpoint)
    if weights > stored or buffers > stored + MAX_BUFFER_VALUES:
        raise IntegrityError(
            f"The card makes a model {name!r} of {weights + buffers:,} values, which its "
            f"checkpoint of {stored:,} bytes cannot fill."
        )


def _size(factory: Callable[..., nn.Module], args: Mapping[str, Any]) -> tuple[int, int]:
    with seeded(0), torch.device("meta"):
        model = factory(**args)
    return sum(p.numel() for p in model.parameters()), sum(b.numel() for b in model.buffers())


def _is_built_in(factory: Callable[..., nn.Module]) -> bool:
    return isinstance(factory, type) and factory.__module__.startswith("tdahub.models.")
