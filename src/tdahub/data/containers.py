"""From whatever holds a user's rows to something with a length and numbered items."""

import sys
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    StackDataset,
    default_collate,
    default_convert,
)

from tdahub.errors import DataError

Collate = Callable[[list[Any]], Any]

# A stream may have no end, so only this much of it is read.
MAX_STREAM_ROWS, MAX_STREAM_BYTES = 200_000, 2 * 1024**3


class Columns(dict[Any, Any]):
    """A row, or several, of a table whose columns may be more than the model's inputs."""


class Frame:
    """Columns of one length. A row is a `Columns`."""

    def __init__(self, columns: Any, name: str) -> None:
        names = list(columns.columns if is_frame(columns) else columns)
        if len(set(names)) < len(names):
            raise DataError(f"Two columns of {name} have the same name. Rename one.")
        self.columns = {key: _by_position(columns[key]) for key in names}
        if not all(map(_is_indexed, self.columns.values())):
            raise DataError(f"{name} is a dict, so each of its values must be a column of rows.")
        if len(lengths := {len(column) for column in self.columns.values()}) != 1:
            raise DataError(f"The columns of {name} must have one length, not {sorted(lengths)}.")
        self._length = lengths.pop()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Columns:
        return Columns({key: column[index] for key, column in self.columns.items()})


class Zipped(StackDataset[Any]):
    """``(X, y)``, as its `datasets`."""

    datasets: Any


@dataclass(frozen=True, eq=False)
class Collated:
    """Rows that only their `collate_fn` makes into what the model reads."""

    rows: Any
    collate_fn: Collate

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


def indexed(data: Any, name: str) -> Any:
    """Return the rows of `data`, which errors call `name`. What is indexed already is kept."""
    if isinstance(data, DataLoader):
        return _of_loader(data, name)
    if _is_inputs_and_labels(data):
        return zipped(data[0], data[1], name)
    if isinstance(data, Mapping) and any(hasattr(part, "features") for part in data.values()):
        raise DataError(f"{name} has the splits {list(data)}. Pass one, as data[{min(data)!r}].")
    if is_frame(data) or (isinstance(data, Mapping) and 0 not in data):
        return Frame(data, name)
    if isinstance(data, str):
        return data
    if isinstance(data, Iterable) and (isinstance(data, IterableDataset) or not _is_indexed(data)):
        return _read_once(data, name)
    return data


def data_set(data: Any, name: str) -> Any:
    """Return `data` `indexed`, or refuse what has no rows."""
    if isinstance(data := indexed(data, name), str | PathLike):
        raise DataError(f"{name} is a path. Load its rows, or name the file in a card.")
    if not _is_indexed(data):
        raise DataError(
            f"{name} must be a data set, a DataLoader, a data frame or (inputs, labels), not a "
            f"{type(data).__name__}."
        )
    return data


def zipped(inputs: Any, labels: Any, name: str) -> Zipped:
    if is_frame(inputs) or isinstance(inputs, Mapping):
        inputs = Frame(inputs, name)
    elif isinstance(inputs, tuple) and all(map(_is_array, inputs)):
        inputs = list(zip(*inputs, strict=False))
    elif hasattr(inputs, "toarray"):
        raise DataError(f"The inputs of {name} are a sparse matrix. Pass its .toarray().")
    inputs, labels = _by_position(inputs), _by_position(labels)
    counts = [len(part) if _is_indexed(part) else "no list of" for part in (inputs, labels)]
    if counts[0] != counts[1] or not _is_indexed(labels):
        raise DataError(
            f"{name} has {counts[0]} inputs and {counts[1]} labels. Give as many of each, with "
            "the rows along the first axis."
        )
    return Zipped(inputs, labels)


def is_frame(value: Any) -> bool:
    """Whether `value` is a data frame, of pandas or of a library like it."""
    return hasattr(type(value), "columns") and hasattr(value, "to_numpy")


def _is_indexed(value: Any) -> bool:
    has_items = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return has_items and not isinstance(value, str) and getattr(value, "ndim", 1) != 0


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _is_inputs_and_labels(data: Any) -> bool:
    """Tell ``(X, y)`` from two examples, each of which is a tuple or a dict."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    last = data[1]
    is_example = isinstance(last, Mapping) or (isinstance(last, tuple) and len(last) == 2)
    return _is_array(last) or (isinstance(data, tuple) and not is_example)


def _by_position(values: Any) -> Any:
    """A pandas column would look its rows up by their index, which a split has shuffled."""
    return values.to_numpy() if hasattr(values, "to_numpy") else values


def _of_loader(loader: DataLoader[Any], name: str) -> Any:
    """Return a loader's rows in the order of its data set, whether or not it shuffles them."""
    rows, sampler = indexed(loader.dataset, name), loader.sampler
    reads_all = type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == len(rows)  # type: ignore[arg-type]
    if not loader.batch_size or not (reads_all or isinstance(loader.dataset, IterableDataset)):
        raise DataError(
            f"{name} is a DataLoader with a sampler or batches of its own, so it may not read each "
            "row once. Pass its .dataset, or a torch.utils.data.Subset of the rows that it reads."
        )
    own = loader.collate_fn not in (default_collate, default_convert)
    return Collated(rows, loader.collate_fn) if own else rows


def _read_once(stream: Iterable[Any], name: str) -> list[Any]:
    items = (tree_map(_copied, row) for row in stream)  # a stream may refill one buffer
    rows = list(islice(items, 1))
    size = sum(getattr(x, "nbytes", 0) or sys.getsizeof(x) for x in tree_leaves(rows))
    most = min(MAX_STREAM_ROWS, MAX_STREAM_BYTES // max(size, 1))
    rows += islice(items, most)
    if len(rows) > most:
        raise DataError(
            f"{name} is a stream of over {most:,} rows, and may have no end. Pass a list of the "
            "rows that were trained on, or a data set with a length and numbered items."
        )
    return rows


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy(value)
