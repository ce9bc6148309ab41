"""From one of a user's examples, in whichever form, to the model's inputs and a label."""

from collections.abc import Mapping
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from tdahub.config.card import Kind
from tdahub.data.given.columns import LABELS, Choice, choose, label_column
from tdahub.data.given.containers import Columns
from tdahub.data.given.signature import Signature
from tdahub.data.rows import notice_once
from tdahub.errors import DataError


class Reader:
    """Reads examples for `model`, and later tables by the columns that it chose of the first.

    Strings and PIL images are left as they are, for the caller to code or to refuse.
    """

    def __init__(self, model: Any, kind: Kind = "tensors") -> None:
        self._module, self.kind = model, kind
        self._choices: dict[tuple[Any, ...], Choice] = {}
        self._labels: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def model(self) -> Signature:
        return Signature(self._module)

    def pair(self, item: Any, name: str) -> tuple[Any, Any]:
        """Return the inputs and the label of an example, or of a batch from a collate function."""
        if self.kind == "generation" and isinstance(item, Mapping) and "messages" in item:
            return item["messages"], None
        if isinstance(item, Mapping):
            if (keys := tuple(item)) not in self._labels:
                self._labels[keys] = label_column(item, self.kind, name)
            label = self._labels[keys]
            columns = {key: value for key, value in item.items() if key != label}
            return self._of_columns(columns, name, whole=False), item[label]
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
        if isinstance(given, Mapping):
            if isinstance(given, Columns) or self._choices:
                spare = set() if isinstance(given, Columns) and not self._labels else {*LABELS}
                spare.difference_update(*(choice.names for choice in self._choices.values()))
                columns = {key: value for key, value in given.items() if key not in spare}
                return self._of_columns(columns, name, whole=not self._labels)
            return {key: self._numbers(value, name) for key, value in given.items()}
        if self.kind != "tensors" or not _is_several(given):
            return self._numbers(given, name, alone=True)
        if not (names := self._arguments(given)) and len(self.model.positional) != 1:
            raise DataError(
                f"An input of {name} is {len(given)} tensors, and it is unclear which arguments of "
                "the model they are. Give them as a dict, by those arguments' names."
            )
        # Under numbers for names, they reach the model as one tuple.
        keys = names or map(str, range(len(given)))
        return {key: self._numbers(part, name) for key, part in zip(keys, given, strict=True)}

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

    def _of_columns(self, columns: dict[Any, Any], name: str, whole: bool) -> Any:
        choice = self._choice(columns, name, whole)
        values = [columns[key] for key in choice.names]
        if self.kind == "choices" and isinstance(values[-1], list | tuple | np.ndarray):
            return *values[:-1], *values[-1]
        if choice.form == "texts":
            return values[0] if len(values) == 1 else tuple(values)
        if choice.form == "named":
            return {key: self._numbers(columns[key], name) for key in choice.names}
        if choice.form == "single":
            return self._numbers(values[0], name, alone=True, cast=True)
        return self._numbers(np.stack(values, -1), name, alone=True, cast=True)

    def _choice(self, columns: dict[Any, Any], name: str, whole: bool) -> Choice:
        if (keys := tuple(columns)) not in self._choices:
            first = next(iter(self._choices.values()), None)
            if first and first.form != "named":
                if missing := [key for key in first.names if key not in columns]:
                    raise DataError(f"{name} lacks the training data's column {missing[0]!r}.")
                self._choices[keys] = first
            else:
                choice = self._choices[keys] = choose(columns, self.model, self.kind, name, whole)
                if not first and (spare := [str(k) for k in keys if k not in choice.names]):
                    notice_once(f"These columns of {name} are not read: {', '.join(spare):.200}.")
        return self._choices[keys]

    def _numbers(self, value: Any, name: str, alone: bool = False, cast: bool = False) -> Any:
        """Return a tensor. Lists, and arrays that are `cast`, get the type that the model reads."""
        if isinstance(value, Tensor | str | Image) or self.kind != "tensors":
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

    def array(self, values: Any, name: str) -> Any:
        """Return the inputs of many rows, which are one array or the columns of a frame."""
        if isinstance(values, Mapping):
            return self.inputs(values, name)
        return self._numbers(values, name, alone=True, cast=True)


def _is_several(given: Any) -> bool:
    """Tell a tuple of inputs from one input that is written as a list of numbers."""
    if not isinstance(given, tuple | list) or not given or isinstance(given[0], Number | str):
        return False
    return isinstance(given, tuple) or hasattr(given[0], "shape")
