"""Decoded rows: what a bundle stores, and what a task plants its changes in."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from tdahub.config.dataset import DatasetSpec
from tdahub.data.coding import Coding
from tdahub.data.examples import Examples
from tdahub.data.text.examples import ANSWER, TextExamples
from tdahub.data.text.padding import IGNORE
from tdahub.data.transforms import Transformed, transformed
from tdahub.errors import ConfigError
from tdahub.store.manifest import hash_json

DTYPES = {
    name: getattr(torch, name) for name in ("bool", "uint8", "float32", "float64", "int32", "int64")
}
MAX_TEXTS = 65  # a question and its choices
DECODED = "decoded"  # the field of an encoder-decoder's answer, which has a length of its own
# How labels are read: as int64 class numbers, as float32, or as whichever the data holds.
# Sets of classes are float32 zeros and ones. Unused labels are classes, and may be absent.
Labels = Literal["classes", "numbers", "any", "sets", "unused"]


class Fields(dict[str, Any]):
    """Inputs by name. A name gives a field, and any other index gives those rows of every field.

    A field is a tensor ``[N, ...]``. Tokens have a `pad_id`, and each of their fields is an object
    array that holds every row at its own length.
    """

    def __init__(self, fields: dict[str, Any], pad_id: int | None = None) -> None:
        super().__init__(sorted(fields.items()))
        self.pad_id = pad_id

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return super().__getitem__(key)
        return Fields({name: field[_index(key)] for name, field in self.items()}, self.pad_id)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            return super().__setitem__(key, value)
        for name, field in self.items():
            field[_index(key)] = value[name]

    @staticmethod
    def cat(parts: Sequence["Fields"]) -> "Fields":
        join: Any = torch.cat if parts[0].pad_id is None else np.concatenate
        return Fields({x: join([part[x] for part in parts]) for x in parts[0]}, parts[0].pad_id)

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields, those of tokens end to end."""
        if self.pad_id is None:
            return dict(self)
        return {name: torch.from_numpy(np.concatenate(rows)).long() for name, rows in self.items()}


@dataclass(eq=False)
class Table:
    """Rows of a data set: `inputs` ``[N, ...]`` and `labels` ``[N, ...]``, int64 or float32.

    As decoded, images are bytes ``[N, C, H, W]`` and numbers are float32. Text is in `texts`, an
    object array ``[N, K]`` of strings, and its `inputs` are ``[N, 0]``. Rows of a file or of the
    Hub have the `coding` that made them, and their `places` in that source.
    """

    held: Any
    labels: Tensor
    texts: np.ndarray | None = None
    _: KW_ONLY
    coding: Coding | None = None
    places: np.ndarray | None = None

    @staticmethod
    def of_texts(rows: Sequence[Sequence[str]] | np.ndarray, labels: Tensor) -> "Table":
        return Table(torch.empty(len(labels), 0), labels, np.array(rows, dtype=object))

    @staticmethod
    def cat(tables: Sequence["Table"]) -> "Table":
        texts = [table.texts for table in tables if table.texts is not None]
        inputs = [table.inputs for table in tables]
        return Table(
            Fields.cat(inputs) if isinstance(inputs[0], Fields) else torch.cat(inputs),
            joined_labels([table.labels for table in tables]),
            np.concatenate(texts) if texts else None,
        )

    @property
    def inputs(self) -> Any:
        """A tensor or `Fields`, to change in place. Asking for it applies any transforms now."""
        if isinstance(self.held, Transformed):
            self.held = self.held.whole()
        return self.held

    @property
    def row_shape(self) -> list[Any]:
        if isinstance(self.held, Fields):
            return [(name, *field.shape[1:]) for name, field in self.held.items()]
        return list((self.held if self.texts is None else self.texts).shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor | slice) -> Self:
        texts = None if self.texts is None else self.texts[_index(rows)]
        return replace(self, held=self.inputs[rows], labels=self.labels[rows], texts=texts)

    def prepared(self, spec: DatasetSpec) -> Self:
        """Return a copy to plant in, under the card's transforms."""
        is_tensor = self.texts is None and isinstance(self.held, Tensor)
        if is_tensor and self.held.dtype in (torch.uint8, torch.float32):
            return replace(self, held=transformed(self.held, spec), labels=self.labels.clone())
        if spec.transforms:
            raise ConfigError(
                f"transforms change numbers and images, and {spec} is text. Remove them."
            )
        return self.take(torch.arange(len(self)))

    def examples(self, decode: Callable[[list[int]], str] | None = None) -> Examples:
        """Return rows of numbers or of tokens as a model reads them. Text needs its tokenizer."""
        if not isinstance(self.held, Fields):
            return Examples(self.held, self.labels)
        tokens, fields = self.held, self.held.tensors()
        if tokens.pad_id is None:
            return Examples(fields, self.labels)
        lengths, answers = torch.tensor([len(ids) for ids in tokens["input_ids"]]), None
        if fields.pop(DECODED, None) is not None:
            answers = pad_sequence([torch.tensor(x).long() for x in tokens[DECODED]], True, IGNORE)
        if ANSWER in fields:  # Nothing comes before a row's first token to predict it.
            fields[ANSWER][lengths.cumsum(0) - lengths] = IGNORE
        # With no `decode`, the ids stand for the text. Generation has an empty prompt before it.
        prompt = [""] * (ANSWER in tokens or DECODED in tokens)
        decode = decode or (lambda ids: " ".join(map(str, ids)))
        texts = [[*prompt, decode(ids.tolist())] for ids in tokens["input_ids"]]
        cut = torch.zeros(len(self), dtype=torch.bool)
        return TextExamples(
            fields, lengths, self.labels, cut, np.array(texts, object), tokens.pad_id, answers
        )

    def content_hash(self) -> str:
        if self.texts is not None:
            return hash_json({"texts": self.texts.tolist(), "labels": self.labels.tolist()})
        return self.examples().content_hash()


def joined_labels(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate labels. Words' tags are as wide as the longest row, and padded with −100."""
    if all(part.ndim == 2 and not part.is_floating_point() for part in parts):
        width = max(part.shape[1] for part in parts)
        parts = [pad(part, (0, width - part.shape[1]), value=IGNORE) for part in parts]
    return torch.cat(list(parts))


def ragged(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Return a field of tokens, even if its rows happen to have one length."""
    return np.fromiter(rows, object, len(rows))


def _index(rows: Any) -> Any:
    """NumPy would take a tensor of one row for a single number."""
    return rows.numpy() if isinstance(rows, Tensor) else rows
