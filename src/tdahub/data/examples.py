"""The data set that training and explainers read."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Tensor
from torch.utils.data import Dataset

from tdahub.data.transforms import Transformed, transformed
from tdahub.store.tensors import hash_tensors


class Examples(Dataset[tuple[Any, Any]]):
    """Labelled examples. Every read is a copy, so no reader can change what the next one sees.

    Parameters
    ----------
    inputs : Tensor, or a dict of them
        ``[N, ...]``, as the model reads them.
    labels : Tensor
        ``[N]`` class indices, or ``[N, ...]`` other targets.

    Attributes
    ----------
    transform_indices : list of int
        The rows that a task changed, in order. Only `planted` examples have it.
    """

    # Whether a target is an answer's tokens, and not a class.
    generates = False
    # Whether `take` gives a target for each token, which `labels` do not hold.
    per_token = False
    transform_indices: list[int]
    known_hash: str | None = None

    def __init__(self, inputs: Tensor | Transformed | Mapping[str, Tensor], labels: Tensor) -> None:
        self._inputs = inputs
        self._labels = labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        inputs, label = self._inputs, self._label(index)
        if isinstance(inputs, Mapping):
            return {name: field[index].clone() for name, field in inputs.items()}, label
        if isinstance(inputs, Tensor):
            return inputs[index].clone(), label
        return inputs.applied(inputs.decoded[index][None])[0], label

    def _label(self, index: int) -> int | Tensor:
        label = self._labels[index]
        return int(label) if are_classes(self._labels) else label.clone()

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return (self[index] for index in range(len(self)))

    @property
    def labels(self) -> Tensor:
        """``[N]`` class indices, or ``[N, ...]`` other targets."""
        return self._labels.clone()

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        """Return the inputs and labels of `rows`, a ``[B]`` tensor of indices."""
        inputs, labels = self._inputs, self._labels.index_select(0, rows)
        if isinstance(inputs, Tensor):
            return inputs.index_select(0, rows), labels
        if isinstance(inputs, Transformed):
            return inputs.applied(inputs.decoded.index_select(0, rows)), labels
        return {name: field.index_select(0, rows) for name, field in inputs.items()}, labels

    def subset(self, rows: Tensor) -> "Examples":
        if isinstance(inputs := self._inputs, Transformed):
            return Examples(transformed(inputs.decoded[rows], inputs.spec), self._labels[rows])
        return Examples(*self.take(rows))

    def with_labels(self, labels: Tensor) -> Self:
        """Return the same inputs under other `labels`."""
        other = copy.copy(self)
        other._labels, other.known_hash = labels, None
        return other

    def content_hash(self) -> str:
        if self.known_hash is None:
            inputs = self._inputs if isinstance(self._inputs, Mapping) else {"inputs": self._inputs}
            self.known_hash = hash_tensors({**inputs, "labels": self._labels})
        return self.known_hash

    def planted(self, transform_indices: list[int]) -> Self:
        """Return the same examples, which know the rows that were changed."""
        marked = copy.copy(self)
        marked.transform_indices = transform_indices
        return marked

    def plain(self) -> Self:
        """Return the same examples without that answer, for an explainer."""
        unmarked = copy.copy(self)
        vars(unmarked).pop("transform_indices", None)
        return unmarked


def are_classes(labels: Tensor) -> bool:
    return labels.ndim == 1 and not labels.is_floating_point()
