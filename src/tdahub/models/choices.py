"""Layers that a card's ``model.args`` choose by name."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import nn

_Layer = Callable[[], nn.Module]
_CHOICES: Mapping[str, Mapping[str, _Layer]] = {
    "activation": {"relu": nn.ReLU, "gelu": nn.GELU},
    "pooling": {"max": partial(nn.MaxPool2d, 2), "average": partial(nn.AvgPool2d, 2)},
}


def chosen(argument: str, name: str) -> _Layer:
    """Return what makes the layer that `argument` calls `name`."""
    layers = _CHOICES[argument]
    if not isinstance(name, str) or name not in layers:
        raise ValueError(f"{argument} must be {' or '.join(map(repr, layers))}, not {name!r}.")
    return layers[name]
