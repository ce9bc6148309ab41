"""The rows of a user's data set, read once and for all."""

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
from tdahub.data.given.fields import DECODED, packed, packed_tokens, token_targets
from tdahub.data.given.reader import Reader
from tdahub.data.given.rows import given_rows
from tdahub.data.given.signature import Signature
from tdahub.data.images.decoding import image_bytes
from tdahub.data.table import DTYPES, MAX_TEXTS, Labels, Table, allocate
from tdahub.data.text.chat import conversation
from tdahub.data.text.examples import ANSWER
from tdahub.data.text.padding import IGNORE
from tdahub.errors import DataError

_PROBES = 16
_PLAIN = [dtype for dtype in DTYPES.values() if dtype != torch.uint8]
_SHAPES = {
    "text": "(text, label) or ((text, text), label), in strings",
    "generation": "(prompt, completion) in strings, or a dict with 'messages'",
    "choices": "((question, choice, choice, ...), label), in strings",
    "words": "in a file that the card names",
}
_MOST = np.finfo(np.float32).max


def table_of(data: Any, name: str, reader: Reader, *, labels: Labels = "classes") -> Table:
    """Return the examples in `data`, which errors call `name`."""
    with seeded(0):
        if not len(dataset := given_rows(data, reader, name)):
            raise DataError(f"{name} is empty.")
        if reader.kind != "tensors":
            return _texts(dataset, name, labels, reader.kind)
        for row in range(min(_PROBES, len(dataset))):
            try:
                reads = [_input(dataset[row][0], f"{name}[{row}]") for _ in range(2)]
                torch.testing.assert_close(*reads, rtol=0, atol=0)
            except AssertionError:
                raise DataError(
                    f"{name}[{row}] differs from one read to the next, and a benchmark needs fixed "
                    "rows. Leave out the random transforms, and apply them in train_fn."
                ) from None
        first = _input(dataset[0][0], f"{name}[0]")
        if isinstance(first, Tensor):
            return _tensors(dataset, name, labels, first)
        if _are_tokens(first, reader.model):
            return _tokens(dataset, name, labels, reader.model.transformer)
        rows = [(x, _label(label, where, labels)) for where, x, label in _read(dataset, name)]
        return packed([x for x, _ in rows], _stacked([label for _, label in rows], name), name)


def _are_tokens(row: Mapping[str, Tensor], model: Signature) -> bool:
    """Whether a row is one run of tokens, for a model that can leave padding out."""
    masks = model.transformer is not None or "attention_mask" in (model.names or ())
    ids = row.get("input_ids", torch.tensor(0))
    return masks and ids.ndim == 1 and all(x.shape == ids.shape for x in row.values())


def _read(dataset: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield each row's name, its checked input and its label as it is."""
    with progress(f"Reading {name}", len(dataset)) as advance:
        for row in range(len(dataset)):
            (given, label), where = dataset[row], f"{name}[{row}]"
            yield where, _input(given, where), label
            advance(1)


def _tensors(dataset: Any, name: str, form: Labels, first: Tensor) -> Table:
    inputs, labels = allocate([len(dataset), *first.shape], first.dtype), []
    for row, (where, tensor, label) in enumerate(_read(dataset, name)):
        if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
            raise DataError(
                f"The input of {where} is {list(tensor.shape)} of {tensor.dtype}, and the "
                f"first is {list(first.shape)} of {first.dtype}. Resize or pad them alike."
                + " For an image, use .convert('RGB').resize(size)."
                * (first.dtype == torch.uint8)
            )
        inputs[row] = tensor
        labels.append(_label(label, where, form))
    return Table(inputs, _stacked(labels, name))


def _tokens(dataset: Any, name: str, form: Labels, transformer: Any) -> Table:
    rows: list[dict[str, Tensor]] = []
    labels = []
    for where, row, label in _read(dataset, name):
        if key := token_targets(row, label, transformer):
            row[key] = torch.as_tensor(label)
        real = row.get("attention_mask", torch.ones_like(row["input_ids"])).bool()
        odd = [k for k, x in row.items() if x.shape != real.shape or x.is_floating_point()]
        if (odd := [k for k in odd if k != DECODED]) or row.keys() != (rows or [row])[0].keys():
            named = ", ".join("labels" if k == key else k for k in odd or row)
            raise DataError(f"{where} must hold one whole number for each token in {named}.")
        counted = row[key] != IGNORE if key == DECODED else real & (row.get(key or "", 0) != IGNORE)
        if not counted[int(key == ANSWER) :].any():
            raise DataError(f"{where} has no token to {'predict' if key else 'read'}. Remove it.")
        rows.append(row)
        labels.append(np.array(0) if key else _label(label, where, form))
    pad_id = getattr(getattr(transformer, "config", None), "pad_token_id", None) or 0
    return packed_tokens(rows, _stacked(labels, name), pad_id)


def _texts(dataset: Any, name: str, form: Labels, kind: Kind) -> Table:
    rows: list[list[Any]] = []
    labels, generation = [], kind == "generation"
    for row in range(len(dataset)):
        (given, label), where = dataset[row], f"{name}[{row}]"
        texts = list(given) if isinstance(given, list | tuple) else [given]
        if generation:
            texts = [conversation(list(given), where)] if label is None else [given, label]
        width = (
            len(rows[0]) if rows else min(max(len(texts), 1), MAX_TEXTS if kind == "choices" else 2)
        )
        if kind == "words" or len(texts) != width or not all(isinstance(x, str) for x in texts):
            raise DataError(
                f"{where} must be {_SHAPES[kind]}, like every other row. For rows that are "
                "tokenised already, pass model= and leave out the card's model."
            )
        rows.append([str(text) for text in texts])
        labels.append(np.array(0) if generation else _label(label, where, form))
    return Table.of_texts(rows, _stacked(labels, name))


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
    if given.dtype not in ([*DTYPES.values(), torch.bool] if field else _PLAIN):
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
