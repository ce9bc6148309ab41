"""A user's examples, in whichever form, as the tensors that their model takes."""

from collections.abc import Mapping
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import TensorDataset

from tdahub._randomness import seeded
from tdahub.data.batches import Inputs, take
from tdahub.data.containers import Collate, Collated, Columns, Frame, Zipped, data_set, zipped
from tdahub.data.examples import Examples
from tdahub.data.roles import LABELS, ModelArguments, arguments_for, label_among
from tdahub.data.rows import notice_once
from tdahub.data.signature import Signature
from tdahub.data.text.padding import collate
from tdahub.errors import DataError, ExplainerError

NO_PIL = (
    "holds PIL images, and only you know how the model wants them scaled. Give it the transform "
    "that the model was trained with, such as transform=ToTensor() or dataset.with_transform(...)."
)
_PROBES = 32  # enough to show a transform that changes one example in ten


class Reader:
    """Reads examples for `model`, and later tables by the columns that it chose of the first.

    Strings and PIL images are left as they are, for the caller to code or to refuse.
    """

    def __init__(self, model: Any) -> None:
        self._module = model
        self._chosen: dict[tuple[Any, ...], ModelArguments] = {}
        self._labels: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def model(self) -> Signature:
        return Signature(self._module)

    def pair(self, item: Any, name: str) -> tuple[Any, Any]:
        """Return the inputs and the label of an example, or of a batch from a collate function."""
        if isinstance(item, Mapping):
            if (keys := tuple(item)) not in self._labels:
                self._labels[keys] = label_among(keys, name)
            label = self._labels[keys]
            others = {key: cell for key, cell in item.items() if key != label}
            return self._of_columns(others, name), item[label]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise DataError(
                f"An example of {name} must be a pair (input, label) or a dict with 'labels', not "
                f"{item!r:.60}. Inputs and labels that are apart go in a tuple, (X, y)."
            )
        if len(item) == 2:
            return self.inputs(item[0], name), item[1]
        if names := self._arguments(item[:-1]):
            return self.inputs(dict(zip(names, item, strict=False)), name), item[-1]
        raise DataError(
            f"An example of {name} has {len(item)} fields, and the model does not take "
            f"{len(item) - 1} arguments. Make it a pair (input, label), with several inputs in a "
            "dict by their arguments' names, or pass a DataLoader whose collate_fn makes pairs."
        )

    def inputs(self, given: Any, name: str) -> Any:
        if isinstance(given, Mapping) and self._chosen:  # Queries may come with their labels.
            labels = {*LABELS} - {*next(iter(self._chosen.values())).names}
            return self._of_columns({k: x for k, x in given.items() if k not in labels}, name)
        if isinstance(given, Columns):
            return self._of_columns(given, name)
        if isinstance(given, Mapping):
            return {key: self.numbers(value, name) for key, value in given.items()}
        if not _is_several(given):
            return self.numbers(given, name, alone=True)
        if not (names := self._arguments(given)) and len(self.model.positional) != 1:
            raise DataError(
                f"An input of {name} is {len(given)} tensors, and it is unclear which arguments of "
                "the model they are. Give them as a dict, by those arguments' names."
            )
        # Under numbers for names, they reach the model as one tuple.
        keys = names or map(str, range(len(given)))
        return {key: self.numbers(part, name) for key, part in zip(keys, given, strict=True)}

    def numbers(self, value: Any, name: str, *, alone: bool = False, cast: bool = False) -> Any:
        """Return a tensor. Lists, and arrays that are `cast`, get the type that the model reads."""
        if isinstance(value, Tensor | str | Image):
            return value
        try:
            array = np.asarray(value)
            tensor = torch.from_numpy(array.copy())
        except (TypeError, ValueError):
            raise DataError(
                f"An input of {name} must be numbers of one shape, not {value!r:.60}. Fill in what "
                "is missing, and tokenise text or give a card with `model: {name: transformers}`."
            ) from None
        if (array is value and not cast) or tensor.dtype == torch.uint8:
            return tensor
        real = tensor.is_floating_point() or (alone and not self.model.takes_ids)
        return tensor.to(self.model.dtype) if real else tensor

    def _arguments(self, parts: Any) -> list[str] | None:
        """Return the names of the arguments that `parts` plainly are."""
        model, tokens = self.model, ["input_ids", "attention_mask"]
        if len(parts) == len(model.required) > 1:
            return model.required
        if len(parts) == 2 and set(tokens) <= (model.names or set()):
            ids, mask = map(torch.as_tensor, parts)
            if ids.shape == mask.shape and set(mask.unique().tolist()) in ({1}, {0, 1}):
                return tokens
        return None

    def _of_columns(self, columns: Mapping[Any, Any], name: str) -> Any:
        if (keys := tuple(columns)) not in self._chosen:
            self._chosen[keys] = self._choose(columns, name)
        names, form = self._chosen[keys]
        if form == "named":
            return {key: self.numbers(columns[key], name) for key in names}
        values = [columns[key] for key in names]
        joined = values[0] if form == "single" else np.stack(values, -1)
        return self.numbers(joined, name, alone=True, cast=True)

    def _choose(self, columns: Mapping[Any, Any], name: str) -> ModelArguments:
        first = next(iter(self._chosen.values()), None)
        if first and first.form != "named":
            if missing := [key for key in first.names if key not in columns]:
                raise DataError(f"{name} lacks the training data's column {missing[0]!r}.")
            return first
        ranks = {key: rank for key, cell in columns.items() if (rank := _rank(cell)) is not None}
        if not ranks:
            raise DataError(
                f"{name} has no column of numbers among {list(columns)!r:.200}. Tokenise text "
                "first, or give a card with `model: {name: transformers}`."
            )
        whole = not self._labels  # X, of (X, y), is all inputs.
        chosen = arguments_for(self.model, ranks, name, whole)
        spare = [str(key) for key in columns if key not in chosen.names]
        if spare and whole and chosen.form == "stacked":
            raise DataError(
                f"The column {spare[0]!r} of {name} is no number. Code it as the model reads it."
            )
        if spare and not first:
            notice_once(f"These columns of {name} are not read: {', '.join(spare):.200}.")
        return chosen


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
            return self._tensors(*self._reader.pair(batch, self._name))
        pairs = [self._tensors(*self[row]) for row in rows.tolist()]
        try:
            return collate(pairs)
        except RuntimeError as error:
            raise DataError(
                f"The rows of {self._name} do not stack into a batch ({error}). Resize or pad them "
                "alike, or pass a DataLoader with your collate_fn."
            ) from error

    def _tensors(self, inputs: Any, labels: Any) -> tuple[Any, Tensor]:
        for value in inputs.values() if isinstance(inputs, Mapping) else [inputs]:
            if isinstance(value, Image):
                raise DataError(f"{self._name} {NO_PIL}")
            if isinstance(value, str):
                raise DataError(
                    f"{self._name} holds text, and the model reads tokens. Tokenise it first, or "
                    "pass a collate_fn that does."
                )
        return inputs, _label_tensor(labels, self._name)


def given_rows(data: Any, reader: Reader, name: str, collate_fn: Collate | None = None) -> Any:
    """Return `data` as pairs, which `take` reads in batches."""
    data = data_set(data, name)
    if isinstance(data, Examples) or not len(data):
        return data
    if collate_fn is not None:
        return GivenRows(Collated(data, collate_fn), reader, name)
    if type(data) is TensorDataset and len(data.tensors) == 2:
        return data
    rows = GivenRows(data, reader, name)
    first, _ = rows[0]  # which also chooses the columns
    if not (isinstance(first, Tensor) and _is_in_arrays(data)):
        return rows
    # Whole arrays are converted far more quickly than their rows.
    if isinstance(data, Zipped) and not isinstance(data.datasets[0], Frame):
        inputs, labels = data.datasets
        inputs = reader.numbers(inputs, name, alone=True, cast=True)
    else:
        inputs, labels = reader.pair(data[:], name)
    return TensorDataset(inputs, _label_tensor(labels, name))


def readable(dataset: Any, reader: Reader, collate_fn: Collate | None = None) -> Any:
    """Return an explainer's training data as `given_rows`, once it is seen to be readable."""
    try:
        rows = given_rows(dataset, reader, "train_dataset", collate_fn)
        if isinstance(rows, GivenRows):
            rows.take(torch.tensor([0]))
        require_fixed(rows, "train_dataset")
    except DataError as error:
        raise ExplainerError(str(error)) from None
    return rows


def given_batch(inputs: Any, targets: Any, reader: Reader) -> tuple[Inputs, Any]:
    """Return queries as tensors, from any form that the training data may have."""
    name = "test_data"
    parts = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    if all(isinstance(part, Tensor) for part in parts):
        labels = None if targets is None else _label_tensor(targets, name)
        return reader.inputs(inputs, name), labels
    if targets is None:
        some = inputs[0] if isinstance(inputs, tuple) else next(iter(parts))
        return given_batch(inputs, torch.zeros(len(some)).long(), reader)[0], None
    if not len(rows := given_rows(zipped(inputs, targets, name), reader, name)):
        raise DataError(f"{name} is empty.")
    return take(rows, torch.arange(len(rows)))


def require_fixed(rows: Any, name: str) -> None:
    """Refuse `given_rows` that are drawn anew at each read, as no score of them would repeat."""
    probes = range(0, len(rows), len(rows) // _PROBES + 1) if isinstance(rows, GivenRows) else ()
    with seeded(0):
        reads = [[rows[row], rows[row]] for row in probes]
    for row, pair in zip(probes, reads, strict=True):
        numbers = tree_map_only(str, hash, tree_map_only(Image, np.array, pair))
        try:
            torch.testing.assert_close(*numbers, rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            raise DataError(
                f"{name}[{row}] differs from one read to the next, and attributions need fixed "
                "rows. Leave out the random augmentation or masking; a train_fn may apply it."
            ) from None


def _is_in_arrays(data: Any) -> bool:
    """Say whether `data` is arrays in memory, and not lists or a map of a file."""
    if isinstance(data, Zipped):
        data = data.datasets[0]
        if type(data) is np.ndarray or isinstance(data, Tensor):
            return True
    return isinstance(data, Frame) and all(
        isinstance(column, np.ndarray) and not isinstance(column[0], list | np.ndarray)
        for column in data.columns.values()
    )


def _is_several(given: Any) -> bool:
    """Tell a tuple of inputs from one input that is written as a list of numbers."""
    if not isinstance(given, tuple | list) or not given or isinstance(given[0], Number | str):
        return False
    return isinstance(given, tuple) or hasattr(given[0], "shape")


def _rank(value: Any) -> int | None:
    """Return a cell's number of axes, or None if it holds no numbers."""
    if isinstance(value, Tensor | Image):
        return getattr(value, "ndim", 3)
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return None
    return array.ndim if array.dtype.kind in "biuf" else None


def _label_tensor(labels: Any, name: str) -> Tensor:
    if isinstance(labels, Tensor):
        return labels
    try:
        return torch.from_numpy(np.array(labels))
    except (TypeError, ValueError):
        raise DataError(
            f"The labels of {name} must be numbers, not {labels!r:.60}. Replace each class name "
            "by its place among the model's outputs, from 0."
        ) from None
