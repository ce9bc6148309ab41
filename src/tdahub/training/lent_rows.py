"""The data set that a user's training function gets, which notes what is read of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from tdahub.data.examples import Examples
from tdahub.data.text.padding import collate

_READS_ROWS = ("take", "subset", "texts")


class LentRows(Dataset[Any]):
    """``(input, label)`` pairs, with the other attributes of `rows`.

    `input_name` is what the model calls a tensor input. `on_first_read` runs before the first read
    that this process makes.

    Attributes
    ----------
    read, read_to_train : Tensor
        ``[N]``: which rows were read, by this process or by the workers of a `DataLoader`, and
        which of them while gradients were on.
    """

    def __init__(self, rows: Examples, input_name: str, on_first_read: Callable[[], Any]) -> None:
        self._rows, self._input_name, self._pending = rows, input_name, [on_first_read]
        self.read, self.read_to_train = torch.zeros(2, len(rows), dtype=torch.bool).share_memory_()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        item = self._rows[index]
        self._note(index)
        return item

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._rows, name)
        if name in _READS_ROWS:
            self._note(slice(None))
        return value

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pending": []}

    def as_dicts(self) -> Dataset[dict[str, Any]]:
        """Return these rows as a `transformers.Trainer` reads them: the inputs, and ``labels``."""
        return _Dicts(self, self._input_name)

    def collate(self, items: Sequence[Any]) -> Any:
        """Make a batch of pairs, or of `as_dicts` rows. Text is padded."""
        stack = getattr(self._rows, "collate", collate)
        if not isinstance(items[0], Mapping):
            return stack(items)
        pairs = [({k: x for k, x in row.items() if k != "labels"}, row["labels"]) for row in items]
        inputs, labels = stack(pairs)
        return {**inputs, "labels": labels}

    def _note(self, rows: int | slice | Tensor) -> None:
        while self._pending:
            self._pending.pop()()
        self.read[rows] = True
        if torch.is_grad_enabled():
            self.read_to_train[rows] = True


class _Dicts(Dataset[dict[str, Any]]):
    def __init__(self, rows: LentRows, input_name: str) -> None:
        self._rows, self._input_name = rows, input_name

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        inputs, label = self._rows[index]
        named = inputs if isinstance(inputs, Mapping) else {self._input_name: inputs}
        return {**named, "labels": label}
