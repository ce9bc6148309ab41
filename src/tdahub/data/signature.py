"""What a model takes, as far as that shows without running it on data."""

import inspect
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn


class _Read(Exception):
    pass


class _Probe(dict[str, Any]):
    """A dict that ends the call which reads it."""

    was_read = False

    def _read(self, *_: Any, **__: Any) -> Any:
        self.was_read = True
        raise _Read

    __getitem__ = __iter__ = __contains__ = get = keys = values = items = pop = _read


class Signature:
    """The arguments of a model's `forward`, inside any wrapper that only passes them on.

    Attributes
    ----------
    positional, required : list of str
        The names of the arguments in order, and those among them that have no default.
    names : set of str, or None
        Every keyword that the model reads; None if it may read any.
    dtype : torch.dtype
        What its real-valued inputs are, float32 at least.
    takes_ids : bool
        Whether it may look whole numbers up, so that they must stay whole.
    transformer : PreTrainedModel or None
        The outermost `transformers` model in it, whose rows may have any length.
    """

    def __init__(self, model: Any) -> None:
        model = model if isinstance(model, nn.Module) else nn.Module()
        while not (named := _named(model)) and len(inner := list(model.children())) == 1:
            model = inner[0]
        self._model = model
        self.positional = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
        self.required = [p.name for p in named if p.default is p.empty]
        self.names: set[str] | None = {p.name for p in named}
        bodies: list[Any] = [m for m in model.modules() if hasattr(m, "main_input_name")]
        self.transformer: Any = bodies[0] if bodies else None
        if any(p.kind is p.VAR_KEYWORD for p in _parameters(model)):
            # Wrappers such as peft's hand their other keywords to a transformers model.
            passed = {p.name for module in bodies for p in _named(module)}
            self.names = self.names | passed if bodies else None
        floats = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
        self.dtype = torch.float64 if torch.float64 in floats else torch.float32
        lookups = (isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
        self.takes_ids = any(lookups)

    @cached_property
    def takes_dict(self) -> bool:
        """Whether its one argument is a dict, as in ``forward(self, batch)``."""
        probe = _Probe()
        if len(self.required) == 1:
            with suppress(Exception), torch.no_grad():  # One that wants a tensor fails in any way.
                self._model.forward(probe)
        return probe.was_read


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    with suppress(ValueError):  # A scripted model has none to show.
        return list(inspect.signature(model.forward).parameters.values())
    return []


def _named(model: nn.Module) -> list[inspect.Parameter]:
    return [p for p in _parameters(model) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
