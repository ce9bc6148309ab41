"""The rows of a user's torch data set, read once and for all."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub._progress import progress
from tdahub._randomness import seeded
from tdahub.data.table import DTYPES, Labels, Table, allocate
from tdahub.errors import DataError

_PROBES = 16
_MOST = np.finfo(np.float32).max


def table_of(dataset: Any, name: str, kind: str, *, labels: Labels = "classes") -> Table:
    """Return the ``(input, label)`` pairs of `dataset`, which errors call `name`."""
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, str | Mapping):
        raise DataError(
            f"{name} must be a data set with a length and (input, label) items, not a "
            f"{type(dataset).__name__}. Of a DataLoader, pass its .dataset."
        )
    if not len(dataset):
        raise DataError(f"{name} is empty.")
    with seeded(0):
        if kind != "tensors":
            return _texts(dataset, name, labels, generation=kind == "generation")
        table = _tensors(dataset, name, labels)
        for row in range(min(_PROBES, len(table))):
            if not torch.equal(_input(dataset[row][0], f"{name}[{row}]"), table.inputs[row]):
                raise DataError(
                    f"{name}[{row}] differs from one read to the next, and a benchmark needs fixed "
                    "rows. Leave out the random transforms, and apply them in train_fn."
                )
    return table


def _tensors(dataset: Any, name: str, form: Labels) -> Table:
    first = _input(_pair(dataset, 0, name)[0], f"{name}[0]")
    inputs, labels = allocate([len(dataset), *first.shape], first.dtype), []
    with progress(f"Reading {name}", len(dataset)) as advance:
        for row in range(len(dataset)):
            where = f"{name}[{row}]"
            given, label = _pair(dataset, row, name)
            tensor = _input(given, where)
            if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
                raise DataError(
                    f"The input of {where} is {list(tensor.shape)} of {tensor.dtype}, and the "
                    f"first is {list(first.shape)} of {first.dtype}. Resize or pad them alike."
                )
            inputs[row] = tensor
            labels.append(_label(label, where, form))
            advance(1)
    return Table(inputs, _stacked(labels, name))


def _texts(dataset: Any, name: str, form: Labels, generation: bool) -> Table:
    rows: list[list[Any]] = []
    labels = []
    for row in range(len(dataset)):
        given, label = _pair(dataset, row, name)
        texts = [given, label] if generation else [given]
        if not generation and isinstance(given, list | tuple):
            texts = list(given)
        width = len(rows[0]) if rows else min(max(len(texts), 1), 2)
        if len(texts) != width or not all(isinstance(text, str) for text in texts):
            shape = (
                "(prompt, completion)" if generation else "(text, label) or ((text, text), label)"
            )
            raise DataError(f"{name}[{row}] must be {shape}, in strings and like every other row.")
        rows.append(texts)
        labels.append(np.array(0) if generation else _label(label, f"{name}[{row}]", form))
    return Table.of_texts(rows, _stacked(labels, name))


def _pair(dataset: Any, row: int, name: str) -> Any:
    item = dataset[row]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise DataError(f"{name}[{row}] must be a pair (input, label), not {item!r:.60}.")
    return item


def _input(given: Any, where: str) -> Tensor:
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        given = torch.tensor(given.copy())
    if not isinstance(given, Tensor) or not given.ndim or not given.numel():
        raise DataError(
            f"The input of {where} must be one tensor or array, not {given!r:.60}. "
            "Text needs `model: {name: transformers}` in the card."
        )
    if given.dtype == torch.uint8 or given.dtype not in DTYPES.values():
        raise DataError(
            f"The input of {where} is {given.dtype}. Give it as the model reads it: as float32, "
            "float64, int32 or int64."
        )
    if not given.isfinite().all():
        raise DataError(f"The input of {where} has NaN or infinity.")
    return given.detach().cpu()


def _label(given: Any, where: str, form: Labels) -> np.ndarray:
    label = np.array(None)
    with suppress(ValueError, TypeError):
        label = np.array(given.detach().cpu().numpy() if isinstance(given, Tensor) else given)
    fits = label.dtype.kind in "biuf" and label.size and (abs(label) <= _MOST).all()
    if form == "classes":
        if fits and label.size == 1 and 0 <= (number := label.item()) < 2**31 and not number % 1:
            return np.array(number, np.int64)
        raise DataError(
            f"The label of {where} must be a class number from 0, not {given!r:.60}. Other "
            "labels need an `objective`, such as regression."
        )
    if not fits:
        raise DataError(f"The label of {where} must be finite numbers, not {given!r:.60}.")
    return label.astype(np.float32 if form == "numbers" or label.dtype.kind == "f" else np.int64)


def _stacked(labels: list[np.ndarray], name: str) -> Tensor:
    if other := next((k for k, label in enumerate(labels) if label.shape != labels[0].shape), 0):
        raise DataError(
            f"The label of {name}[{other}] is {list(labels[other].shape)}, and the first is "
            f"{list(labels[0].shape)}. Give all labels one shape."
        )
    stacked = torch.from_numpy(np.stack(labels))
    return stacked.float() if stacked.is_floating_point() else stacked
