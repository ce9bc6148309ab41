"""Reading a user's examples, through their own collate function."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdahub.data.examples import Examples
from tdahub.data.text.padding import collate
from tdahub.errors import ExplainerError

Collate = Callable[[list[Any]], Any]


def readable(dataset: Any, collate_fn: Collate | None) -> Any:
    """Return `dataset` in a form that `take` reads as `collate_fn` would."""
    if isinstance(dataset, Examples) or not len(dataset):
        return dataset
    if collate_fn is not None:
        return _Collated(dataset, collate_fn)
    if isinstance(dataset[0], Mapping):
        return _Collated(dataset, lambda items: collate([_pair(item) for item in items]))
    return dataset


class _Collated(Examples):
    def __init__(self, dataset: Any, collate_fn: Collate) -> None:
        self._dataset, self._collate = dataset, collate_fn

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        inputs, targets = _pair(self._collate([self._dataset[row] for row in rows.tolist()]))
        return inputs, torch.as_tensor(targets)


def _pair(value: Any) -> tuple[Any, Any]:
    """Return the inputs and targets of a pair, or of a dict in transformers' style."""
    if isinstance(value, Mapping):
        for key in ("labels", "label"):
            if key in value:
                # A tokenised table often still has its column of text.
                inputs = {k: x for k, x in value.items() if k != key and not isinstance(x, str)}
                return inputs, value[key]
    elif isinstance(value, tuple | list) and len(value) == 2:
        return value[0], value[1]
    raise ExplainerError(
        "An example, or a batch from collate_fn, must be a pair (inputs, targets) or a dict with "
        f"'labels', not {value!r:.80}."
    )
