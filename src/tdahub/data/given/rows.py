"""A user's data set as `Examples`, for explainers and for builds alike."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import TensorDataset

from tdahub.data.batches import Inputs, take
from tdahub.data.examples import Examples
from tdahub.data.given.containers import Collate, Collated, Frame, Zipped, indexed, zipped
from tdahub.data.given.reader import Reader
from tdahub.data.text.padding import collate
from tdahub.errors import DataError

NO_PIL = (
    "holds PIL images, and only you know how the model wants them scaled. Give it the transform "
    "that the model was trained with, such as transform=ToTensor() or dataset.with_transform(...)."
)


class GivenRows(Examples):
    """``(inputs, label)`` pairs, read from `data` when they are asked for."""

    def __init__(self, data: Any, reader: Reader, name: str) -> None:
        self._data, self._reader, self._name = data, reader, name

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not isinstance(self._data, Collated):
            return self._reader.pair(self._data[index], self._name)
        inputs, labels = self.take(torch.tensor([index]))
        row = inputs[0] if isinstance(inputs, Tensor) else {k: x[0] for k, x in inputs.items()}
        return row, labels[0]

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        if isinstance(self._data, Collated):
            batch = self._data.collate_fn([self._data[row] for row in rows.tolist()])
            inputs, labels = self._reader.pair(batch, self._name)
            return self._coded(inputs), label_tensor(labels, self._name)
        pairs = [self[row] for row in rows.tolist()]
        pairs = [(self._coded(inputs), label_tensor(label, self._name)) for inputs, label in pairs]
        try:
            return collate(pairs)
        except RuntimeError as error:
            raise DataError(
                f"The rows of {self._name} do not stack into a batch ({error}). Resize or pad them "
                "alike, or pass a DataLoader with your collate_fn."
            ) from error

    def _coded(self, inputs: Any) -> Any:
        for value in inputs.values() if isinstance(inputs, Mapping) else [inputs]:
            if isinstance(value, Image):
                raise DataError(f"{self._name} {NO_PIL}")
            if isinstance(value, str):
                raise DataError(
                    f"{self._name} holds text, and the model reads tokens. Tokenise it first, or "
                    "pass a collate_fn that does."
                )
        return inputs


def given_rows(data: Any, reader: Reader, name: str, collate_fn: Collate | None = None) -> Any:
    """Return `data` as pairs, which `take` reads in batches."""
    data = indexed(data, name)
    if isinstance(data, str | PathLike):
        raise DataError(f"{name} is a path. Load its rows, or name the file in a card.")
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise DataError(
            f"{name} must be a data set, a DataLoader, a data frame or (inputs, labels), not a "
            f"{type(data).__name__}."
        )
    if isinstance(data, Examples) or not len(data):
        return data
    if collate_fn is not None:
        return GivenRows(Collated(data, collate_fn), reader, name)
    if type(data) is TensorDataset and len(data.tensors) == 2:
        return data
    rows = GivenRows(data, reader, name)
    first, _ = rows[0]  # which also chooses the columns
    return _at_once(data, reader, name) or rows if isinstance(first, Tensor) else rows


def _at_once(data: Any, reader: Reader, name: str) -> TensorDataset | None:
    """Convert arrays whole, which is far quicker than row by row."""
    parts = [data.inputs, data.labels] if isinstance(data, Zipped) else [data]
    columns = [x for p in parts for x in (p.columns.values() if isinstance(p, Frame) else [p])]
    if isinstance(data, Zipped) and not isinstance(data.inputs, Frame):
        if not isinstance(data.inputs, Tensor | np.ndarray) or isinstance(data.inputs, np.memmap):
            return None
        return TensorDataset(reader.array(data.inputs, name), label_tensor(data.labels, name))
    if not all(
        isinstance(x, np.ndarray) and not isinstance(x[0], list | np.ndarray) for x in columns
    ):
        return None
    inputs, labels = reader.pair(data[:], name)
    return TensorDataset(inputs, label_tensor(labels, name))


def given_batch(inputs: Any, targets: Any, reader: Reader) -> tuple[Inputs, Any]:
    """Return queries as tensors, from any form that the training data may have."""
    name = "test_data"
    parts = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    if all(isinstance(part, Tensor) for part in parts):
        return reader.inputs(inputs, name), None if targets is None else label_tensor(targets, name)
    if targets is None:
        some = inputs[0] if isinstance(inputs, tuple) else next(iter(parts))
        return given_batch(inputs, torch.zeros(len(some)).long(), reader)[0], None
    if not len(rows := given_rows(zipped(inputs, targets, name), reader, name)):
        raise DataError(f"{name} is empty.")
    return take(rows, torch.arange(len(rows)))


def label_tensor(labels: Any, name: str) -> Tensor:
    if isinstance(labels, Tensor):
        return labels
    try:
        return torch.from_numpy(np.array(labels))
    except (TypeError, ValueError):
        raise DataError(
            f"The labels of {name} must be numbers, not {labels!r:.60}. Replace each class name "
            "by its place among the model's outputs, from 0."
        ) from None
