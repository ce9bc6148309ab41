"""Inputs of several named tensors, kept side by side in the one tensor that a `Table` holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub.data.examples import Examples, PlantedExamples
from tdahub.data.table import DTYPES, Table
from tdahub.data.text.examples import ANSWER, TAGS, TextExamples
from tdahub.data.text.padding import IGNORE
from tdahub.errors import DataError, IntegrityError

_KINDS = {**DTYPES, "bool": torch.bool}
_MASK = "attention_mask"
DECODED = "decoded"  # an encoder-decoder's answer, which has a length of its own


def packed(rows: Sequence[Mapping[str, Tensor]], labels: Tensor, name: str) -> Table:
    """Return rows that all have the fields of the first, in the same shapes."""
    layouts = [{key: [str(x.dtype)[6:], *x.shape] for key, x in row.items()} for row in rows]
    if other := next((k for k, layout in enumerate(layouts) if layout != layouts[0]), 0):
        raise DataError(
            f"The inputs of {name}[{other}] are {layouts[other]}, and the first are {layouts[0]}. "
            "Resize or pad them alike."
        )
    keys = sorted(rows[0])
    flat = torch.stack([torch.cat([row[key].flatten().double() for key in keys]) for row in rows])
    return Table(flat, labels, fields={"shapes": layouts[0]})


def token_targets(inputs: Any, label: Any, transformer: Any) -> str | None:
    """Return the field that an example's `label` is, if it holds tokens or a tag for each token."""
    if not (transformer is not None and isinstance(inputs, Mapping) and "input_ids" in inputs):
        return None
    labels = torch.as_tensor(label) if isinstance(label, Tensor | np.ndarray | list) else None
    if labels is None or labels.ndim != 1 or labels.is_floating_point():
        return None
    if transformer.can_generate():
        return DECODED if transformer.config.is_encoder_decoder else ANSWER
    return TAGS if type(transformer).__name__.endswith("TokenClassification") else None


def packed_tokens(rows: Sequence[Mapping[str, Tensor]], labels: Tensor, pad_id: int) -> Table:
    """Return rows of tokens as ``[N, F, T]``, with their `token_targets` as one of the fields."""
    rows = [{_MASK: torch.ones_like(row["input_ids"]), **row} for row in rows]
    keys, width = sorted(rows[0]), max(len(x) for row in rows for x in row.values())
    inputs = torch.zeros(len(rows), len(keys), width, dtype=torch.int32)
    inputs[:, [key == DECODED for key in keys]] = IGNORE
    for target, row in zip(inputs, rows, strict=True):
        for line, key in zip(target, keys, strict=True):
            line[: len(row[key])] = row[key]
    return Table(inputs, labels, fields={"tokens": keys, "pad_id": pad_id})


def examples_of(table: Table) -> Examples:
    """Return the examples of a table of numbers, with its fields apart again if it has any."""
    if table.fields is None:
        return Examples(table.inputs, table.labels)
    try:
        if "tokens" in table.fields:
            return _tokens(table, table.fields["tokens"], int(table.fields["pad_id"]))
        examples = FieldExamples(table.inputs, table.labels, table.fields["shapes"])
        examples.take(torch.tensor([0]))
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise IntegrityError(
            f"The stored rows do not have the fields that they name: {error}"
        ) from error
    return examples


def _tokens(table: Table, keys: list[str], pad_id: int) -> TextExamples:
    fields = dict(zip(keys, table.inputs.long().unbind(1), strict=True))
    real, answers = fields.pop(_MASK).bool(), fields.pop(DECODED, None)
    fields, lengths = {key: values[real] for key, values in fields.items()}, real.sum(1)
    if ANSWER in fields:  # Nothing comes before a row's first token to predict it.
        fields[ANSWER][lengths.cumsum(0) - lengths] = IGNORE
    # With no tokenizer, the ids stand for the text. Generation has an empty prompt before it.
    prompt = [""] * (ANSWER in fields or answers is not None)
    rows = fields["input_ids"].split(lengths.tolist())
    texts = np.array([[*prompt, " ".join(map(str, ids.tolist()))] for ids in rows], object)
    cut = torch.zeros(len(table), dtype=torch.bool)
    return TextExamples(fields, lengths, table.labels, cut, texts, pad_id, answers)


class FieldExamples(Examples):
    """Examples whose input is a dict. `shapes` give each field's type, and then its shape."""

    def __init__(self, inputs: Tensor, labels: Tensor, shapes: Mapping[str, Any]) -> None:
        super().__init__(inputs, labels)
        self._shapes = dict(sorted(shapes.items()))

    def __getitem__(self, index: int) -> tuple[dict[str, Tensor], Any]:
        return self._apart(self._inputs[index]), self._label(index)

    def take(self, rows: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        inputs, labels = super().take(rows)
        return self._apart(inputs), labels

    def subset(self, rows: Tensor) -> "FieldExamples":
        return FieldExamples(*super().take(rows), self._shapes)

    def planted(self, transform_indices: list[int]) -> PlantedExamples:
        return _PlantedFields(self, transform_indices)

    def _apart(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([math.prod(shape) for _, *shape in self._shapes.values()], -1)
        return {
            key: part.reshape((*flat.shape[:-1], *shape)).to(_KINDS[kind], copy=True)
            for (key, (kind, *shape)), part in zip(self._shapes.items(), parts, strict=True)
        }


class _PlantedFields(PlantedExamples, FieldExamples):
    pass
