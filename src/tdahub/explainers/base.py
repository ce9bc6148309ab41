"""The contract between a benchmark and an attribution method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches
from tdahub.metrics.blocks import as_float, check_shape

Checkpoints = Sequence[str | Path] | str | Path | None
LoadCheckpoint = Callable[[nn.Module, Any], float]


class Explainer(ABC):
    """An attribution method. Any class of this shape is one; subclassing is optional.

    A positive attribution means that training on the example raises the measurement.

    Parameters
    ----------
    model : nn.Module
        The trained model.
    train_dataset : Dataset
        Its ``N`` training examples, as ``(input, label)`` pairs.
    checkpoints : list of paths, optional
        Weights saved during training, oldest first.
    checkpoints_load_func : callable, optional
        ``f(model, path)`` loads a checkpoint in place and returns its learning rate.

    Attributes
    ----------
    query_block_size : int or None
        How many queries a benchmark should pass to each `explain` call, whatever its own batch
        size. Set it where every call passes over the training set.
    grid : dict of lists, or list of dicts
        A class attribute: the arguments that tuning tries, in at most 12 combinations.
    """

    query_block_size: int | None = None
    grid: ClassVar[Any] = None

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
    ) -> None:
        self.model = model
        self.train_dataset = train_dataset
        self.checkpoints = checkpoint_list(checkpoints)
        self.checkpoints_load_func = checkpoints_load_func

    @abstractmethod
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        """Return the attributions ``[B, N]`` of ``B`` queries with their targets."""

    def self_influence(self, batch_size: int = 32) -> Tensor:
        """Return ``[N]``: each training example's attribution to itself, under its own label."""
        return diagonal(self.explain, self.train_dataset, self.query_block_size or batch_size)


def diagonal(explain: Callable[[Inputs, Tensor], Tensor], dataset: Any, size: int) -> Tensor:
    """Return ``[N]``, by explaining all of `dataset`, `size` examples at a time."""
    parts, start = [], 0
    for inputs, labels in batches(dataset, size):
        block = explain(inputs, labels)
        block = block if isinstance(block, Tensor) else as_float(block)
        check_shape(block.shape, [len(labels), len(dataset)])
        # A view of the diagonal would keep every block, and so all of N×N, alive.
        parts.append(block.diagonal(start).clone())
        del block
        start += len(labels)
    return torch.cat(parts)


def checkpoint_list(checkpoints: Checkpoints) -> list[str | Path]:
    if isinstance(checkpoints, str | Path):
        return [checkpoints]
    return list(checkpoints or ())
