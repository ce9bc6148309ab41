"""A data set held as tensors."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from tdahub.data.table import are_classes
from tdahub.store.tensors import hash_tensors


class Examples(Dataset[tuple[Any, Any]]):
    """Labelled examples. Every read is a copy, so no reader can change what the next one sees.

    Parameters
    ----------
    inputs : Tensor
        ``[N, ...]``, ready for the model.
    labels : Tensor
        ``[N]`` class indices, or ``[N, ...]`` other targets.
    """

    # Whether a target is an answer's tokens, and not a class.
    generates = False
    # Whether `take` gives a target for each token, which `labels` do not hold.
    per_token = False

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self._inputs = inputs
        self._labels = labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._inputs[index].clone(), self._label(index)

    def _label(self, index: int) -> int | Tensor:
        return (
            int(self._labels[index]) if are_classes(self._labels) else self._labels[index].clone()
        )

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return (self[index] for index in range(len(self)))

    @property
    def labels(self) -> Tensor:
        """``[N]`` class indices, or ``[N, ...]`` other targets."""
        return self._labels.clone()

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        """Return the inputs and labels of `rows`, a ``[B]`` tensor of indices."""
        return self._inputs.index_select(0, rows), self._labels.index_select(0, rows)

    def subset(self, rows: Tensor) -> "Examples":
        return Examples(*self.take(rows))

    def content_hash(self) -> str:
        return hash_tensors({"inputs": self._inputs, "labels": self._labels})

    def planted(self, transform_indices: list[int]) -> "PlantedExamples":
        return PlantedExamples(self, transform_indices)


class PlantedExamples(Examples):
    """Examples that know which of their rows were changed: `transform_indices`, in order."""

    def __init__(self, plain: Examples, transform_indices: list[int]) -> None:
        vars(self).update(vars(plain))
        self._plain = plain
        self.transform_indices = transform_indices

    def plain(self) -> Examples:
        """Return the same examples without the answer, for an explainer."""
        return copy.copy(self._plain)
