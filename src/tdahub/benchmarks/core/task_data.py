"""A benchmark's rows, with its task's changes in place."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from tdahub.data.examples import Examples

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class TaskData:
    """The data sets of a benchmark.

    `pool` holds every possible query: `eval`, then the card's ``tune_dataset`` if it has one.
    `held_out` is the evaluation data as the model's quality is measured on it, with nothing
    planted. `classes` are the labels as read, for ``"train"`` and ``"pool"``.
    """

    train: Examples
    eval: Examples
    pool: Examples
    held_out: Examples
    val: Examples | None
    classes: Tensors


def share(flags: Tensor) -> float:
    """Return the share of `flags` that are true."""
    return int(flags.sum()) / max(len(flags), 1)
