"""The options that `Gradients` and every gradient method share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tdahub.data.containers import Collate
from tdahub.gradients.twin import Layers
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike

_Init = TypeVar("_Init", bound=Callable[..., None])


@dataclass(frozen=True, kw_only=True)
class GradientOptions:
    """The keywords that `Gradients` and every gradient method take.

    Parameters
    ----------
    temperature : float
        Divides the logits in every probability. Above 1, well-fitted rows count for more.
    objective : str or Objective, optional
        What the model was trained on, and what is measured. By default classification, binary for
        one logit, or generation.
    loss_fn : callable, optional
        ``f(outputs, targets) -> [B]``, or one of torch's loss modules, in place of its loss.
    measurement : str
        One of the objective's. ``"margin"`` means its default, if it has no margin.
    draws : int, optional
        For diffusion, how many draws a gradient is the mean of. By default, the objective's.
    layers : str or list of str, optional
        The modules whose parameters count. By default, every trainable parameter does.
    precision : {"float32", "bfloat16"}, optional
        What the model runs in, by default its own. Sums and curvature are in float32 at least.
    batch_size : int, optional
        The most rows in one pass through the model. By default it suits the model's size.
    memory_gb : float, optional
        The most memory to use, beside the model, the data and the scores. By default it is three
        quarters of what is free on the model's device.
    collate_fn : callable, optional
        Makes ``(inputs, targets)``, or a dict with ``labels``, of a list of training rows.
    """

    temperature: float = 1.0
    objective: ObjectiveLike | None = None
    loss_fn: PerExample | None = None
    measurement: str = "margin"
    draws: int | None = None
    layers: Layers = None
    precision: str | None = None
    batch_size: int | None = None
    memory_gb: float | None = None
    collate_fn: Collate | None = None


def takes_options(init: _Init) -> _Init:
    """Spell out a constructor's ``**options``, as a benchmark passes only what is named."""
    signature = inspect.signature(init)
    *own, _ = signature.parameters.values()
    shared = inspect.signature(GradientOptions).parameters.values()
    function: Any = init
    function.__signature__ = signature.replace(parameters=[*own, *shared])
    return init
