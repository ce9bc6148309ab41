"""A user's data set as a `Table`: read once and for all, for a build."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from tdahub._progress import progress
from tdahub._randomness import seeded
from tdahub.config.card import Kind
from tdahub.config.dataset import LOCAL_PREFIX, DatasetSpec
from tdahub.data.containers import Collated, Columns, data_set
from tdahub.data.decoding import read_texts
from tdahub.data.given import Reader, given_rows, require_fixed
from tdahub.data.images import image_bytes
from tdahub.data.memory import allocate
from tdahub.data.roles import LABELS, label_among, propose
from tdahub.data.rows import Rows
from tdahub.data.table import DECODED, DTYPES, MAX_TEXTS, Fields, Labels, Table, ragged
from tdahub.data.text.examples import ANSWER, TAGS
from tdahub.data.text.padding import (
    IGNORE,
    decoder_targets,
    right_padded,
)
from tdahub.errors import DataError

_PLAIN = (torch.float32, torch.float64, torch.int32, torch.int64)
_SHAPES = {
    "text": "(text, label) or ((text, text), label), in strings",
    "generation": "(prompt, completion) in strings, or a dict with 'messages'",
    "choices": "((question, choice, choice, ...), label), in strings",
    "words": "in a file that the card names",
}
_TOKENISED = "For rows that are tokenised already, pass model= and leave out the card's model."
_MOST = np.finfo(np.float32).max


def table_of(data: Any, name: str, reader: Reader, *, labels: Labels = "classes") -> Table:
    """Return the examples in `data`, which are numbers, images or tokens. Errors call it `name`."""
    with seeded(0):
        if not len(rows := given_rows(data, reader, name)):
            raise DataError(f"{name} is empty.")
        require_fixed(rows, name)
        first, model = _input(rows[0][0], f"{name}[0]"), reader.model
        # Tokens are kept without their padding, if the model can be told where that is.
        masks = model.transformer is not None or "attention_mask" in (model.names or ())
        ids: Any = None if isinstance(first, Tensor) else first.get("input_ids")
        if (
            masks
            and getattr(ids, "ndim", 0) == 1
            and {x.shape for x in first.values()} == {ids.shape}
        ):
            return _tokens(rows, name, labels, model.transformer)
        return _tensors(rows, name, labels, first)


def text_table_of(data: Any, name: str, kind: Kind, labels: Labels, templated: bool) -> Table:
    """Return the examples in `data`, which are strings. Dicts are read as a file's rows are."""
    if isinstance(data := data_set(data, name), Collated):
        raise DataError(f"{name} has a collate_fn, and the card's model reads text. {_TOKENISED}")
    if not (items := [data[row] for row in range(len(data))]):
        raise DataError(f"{name} is empty.")
    if kind != "words" and all(isinstance(item, Mapping) for item in items):
        texts, given = _named_texts(items, data, name, kind, templated)
    else:
        texts, given = _paired_texts(items, name, kind)
    if kind == "generation":
        return Table.of_texts(texts, torch.zeros(len(texts), dtype=torch.int64))
    found = [_label(label, f"{name}[{row}]", labels) for row, label in enumerate(given)]
    return Table.of_texts(texts, _stacked(found, name))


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


def _named_texts(
    items: list[Any], data: Any, name: str, kind: Kind, templated: bool
) -> tuple[Any, list[Any]]:
    if "input_ids" in items[0] and not any(isinstance(x, str) for x in items[0].values()):
        raise DataError(f"{name} holds tokens, and the card's model reads text. {_TOKENISED}")
    if hasattr(data, "features") or isinstance(items[0], Columns):
        items = _without_nulls(items)
    if kind == "generation":
        label = next((key for key in LABELS if isinstance(items[0].get(key), str)), None)
    else:
        label = label_among(items[0], name)
    rows = Rows.of_records(items, name, describe=f"{name}[{{}}]".format)
    spec = DatasetSpec.parse({"source": f"{LOCAL_PREFIX}{name}", "label": label}, name)
    roles = propose(rows, spec, kind, templated=templated)
    return read_texts(rows, kind, roles, tidy=False), [item.get(label) for item in items]


def _without_nulls(value: Any) -> Any:
    """A table that came through Arrow gives every record each key that any has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)
    return [_without_nulls(item) for item in value] if is_list else value


def _paired_texts(items: list[Any], name: str, kind: Kind) -> tuple[list[list[str]], list[Any]]:
    rows: list[list[str]] = []
    for row, item in enumerate(items):
        given, label = item if isinstance(item, tuple | list) and len(item) == 2 else (None, None)
        given = list(given.values()) if isinstance(given, Mapping) else given
        texts = list(given) if isinstance(given, list | tuple) else [given]
        if kind == "choices" and isinstance(texts[-1], list | tuple | np.ndarray):
            texts = [*texts[:-1], *texts[-1]]
        texts += [label] if kind == "generation" else []
        most = {"text": 2, "generation": 2, "choices": MAX_TEXTS}.get(kind, 0)
        fits = 0 < len(texts) <= most and len(texts) == len(rows[0] if rows else texts)
        if not fits or not all(isinstance(text, str) for text in texts):
            raise DataError(
                f"{name}[{row}] must be {_SHAPES[kind]}, like every other row. {_TOKENISED}"
            )
        rows.append([str(text) for text in texts])
    return rows, [label for _, label in items]


def _read(rows: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield each row's name, its checked input and its label as it is."""
    with progress(f"Reading {name}", len(rows)) as advance:
        for row in range(len(rows)):
            (given, label), where = rows[row], f"{name}[{row}]"
            yield where, _input(given, where), label
            advance(1)


def _tensors(rows: Any, name: str, form: Labels, first: Any) -> Table:
    def named(inputs: Any) -> dict[str, Tensor]:
        return {"input": inputs} if isinstance(inputs, Tensor) else inputs

    def layout(inputs: Any) -> Any:
        if isinstance(inputs, Tensor):
            return list(inputs.shape), inputs.dtype
        return {key: layout(value) for key, value in inputs.items()}

    expected, labels = layout(first), []
    fields = {k: allocate([len(rows), *x.shape], x.dtype, name) for k, x in named(first).items()}
    for row, (where, inputs, label) in enumerate(_read(rows, name)):
        if layout(inputs) != expected:
            raise DataError(
                f"The input of {where} is {layout(inputs)}, and the first is {expected}. Resize or "
                "pad them alike. For an image, use .convert('RGB').resize(size)."
            )
        for key, value in named(inputs).items():
            fields[key][row] = value
        labels.append(_label(label, where, form))
    inputs = fields["input"] if isinstance(first, Tensor) else Fields(fields)
    return Table(inputs, _stacked(labels, name))


def _tokens(rows: Any, name: str, form: Labels, transformer: Any) -> Table:
    found: list[dict[str, np.ndarray]] = []
    labels = []
    for where, inputs, label in _read(rows, name):
        key = token_targets(inputs, label, transformer)
        try:
            found.append(_unpadded(inputs, key, label))
        except DataError as error:
            raise DataError(f"Cannot read {where}. {error}") from None
        if found[-1].keys() != found[0].keys():
            raise DataError(f"{where} has {list(found[-1])}, and the first row {list(found[0])}.")
        labels.append(np.array(0) if key else _label(label, where, form))
    pad_id = getattr(getattr(transformer, "config", None), "pad_token_id", None) or 0
    fields = {key: ragged([row[key] for row in found]) for key in found[0]}
    return Table(Fields(fields, pad_id), _stacked(labels, name))


def _unpadded(inputs: dict[str, Tensor], key: str | None, label: Any) -> dict[str, np.ndarray]:
    """Return the fields of a row of tokens, with its `label` as the field `key`, if it is one."""
    targets = torch.as_tensor(label)[None] if key in (ANSWER, TAGS) else None
    row = {name: values[None] for name, values in inputs.items()}
    for name, values in (row if targets is None else row | {"labels": targets}).items():
        if values.shape != row["input_ids"].shape or values.is_floating_point():
            raise DataError(f"It must hold one whole number for each token in {name}.")
    row, targets = right_padded(row, targets, causal=key == ANSWER)
    counted = row.pop("attention_mask", torch.tensor(True))
    if key:
        row[key] = decoder_targets(torch.as_tensor(label)[None]) if targets is None else targets
        counted = row[key][:, int(key == ANSWER) :] != IGNORE
    if not counted.any():
        raise DataError(f"It has no token to {'predict' if key else 'read'}. Remove it.")
    return {name: values[0].int().numpy() for name, values in row.items()}


def _input(given: Any, where: str, *, field: bool = False) -> Any:
    """Return a tensor, or a dict of them. Images are bytes, as those of a file are."""
    if isinstance(given, Mapping) and given and not field:
        return {str(key): _input(value, where, field=True) for key, value in given.items()}
    if isinstance(given, Image) and not field:
        try:
            return image_bytes(given)
        except ValueError as error:
            raise DataError(f"Cannot read {where}: {error}. Give it as a tensor.") from error
    if not isinstance(given, Tensor) or not (given.ndim or field) or not given.numel():
        raise DataError(
            f"The input of {where} must be a tensor, an array or a dict of them, not "
            f"{given!r:.60}. Text needs `model: {{name: transformers}}` in the card."
        )
    if given.dtype not in (DTYPES.values() if field else _PLAIN):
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
            f"The label of {where} must be a class number from 0, not {given!r:.60}. Number the "
            "classes or, for other labels, name an `objective`, such as regression."
        )
    if not fits:
        raise DataError(f"The label of {where} must be finite numbers, not {given!r:.60}.")
    return label.astype(
        np.float32 if form in ("numbers", "sets") or label.dtype.kind == "f" else np.int64
    )


def _stacked(labels: list[np.ndarray], name: str) -> Tensor:
    if other := next((k for k, label in enumerate(labels) if label.shape != labels[0].shape), 0):
        raise DataError(
            f"The label of {name}[{other}] is {list(labels[other].shape)}, and the first is "
            f"{list(labels[0].shape)}. Give all labels one shape."
        )
    stacked = torch.from_numpy(np.stack(labels))
    return stacked.float() if stacked.is_floating_point() else stacked
