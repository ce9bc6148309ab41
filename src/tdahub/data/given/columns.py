"""Which columns of a user's table are the label and the model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL.Image import Image
from torch import Tensor

from tdahub.config.card import Kind
from tdahub.data.given.signature import Signature
from tdahub.data.rows import plain_name
from tdahub.data.tabular.column_roles import ID_NAME, TEXT_NAME
from tdahub.errors import DataError

LABELS = ("labels", "label", "target", "y")
_ANSWERS = ("completion", "response", "answer", "output", *LABELS)
_PROMPTS = ("prompt", "instruction", "question", "input")
_CHOOSE = "Choose them, as in (table[columns], table[label])."


@dataclass(frozen=True)
class Choice:
    """The input columns, and how they reach the model: by name, alone, as a vector or as texts."""

    names: list[Any]
    form: Literal["named", "single", "stacked", "texts"]


def label_column(row: Mapping[Any, Any], kind: Kind, name: str) -> Any:
    known = {plain_name(str(key)): key for key in row}
    for label in _ANSWERS if kind == "generation" else LABELS:
        if label in known:
            return known[label]
    remedy = "Rename it to 'label', or pass (inputs, labels)."
    if "input_ids" in row:
        remedy = "A row is a dict with 'labels': to generate, its ids with −100 before the answer."
    raise DataError(f"{name} has no column of labels among {list(row)!r:.200}. {remedy}")


def choose(row: Mapping[Any, Any], model: Signature, kind: Kind, name: str, whole: bool) -> Choice:
    """Choose among the columns of a `row` that has no label. A `whole` table is all inputs."""
    if kind != "tensors":
        return Choice(_texts(row, kind, name, whole), "texts")
    ranks = {key: rank for key, value in row.items() if (rank := _rank(value)) is not None}
    named = [key for key in ranks if model.names is None or key in model.names]
    if not ranks:
        raise DataError(
            f"{name} has no column of numbers among {list(row)!r:.200}. Tokenise text first, or "
            "give a card with `model: {name: transformers}`."
        )
    alone = named == model.positional[:1] != ["input_ids"]
    # Among the columns x, y and z, the first is not what forward(self, x) means.
    by_chance = alone and len(ranks) > 1 and not any(ranks.values()) and not model.takes_ids
    if named and set(model.required) <= set(named) and not by_chance:
        return Choice(named, "single" if alone else "named")
    # A baseline's model may be an empty module, which names nothing.
    if model.takes_dict or ("input_ids" in ranks and not model.positional):
        return Choice(list(ranks), "named")
    if len(model.required) > 1:
        raise DataError(
            f"The model takes {', '.join(model.required)}, and {name} has {list(ranks)!r:.200}. "
            "Name the columns as the model names its arguments."
        )
    if len(arrays := [key for key in ranks if ranks[key]]) == 1:
        return Choice(arrays, "single")
    if arrays:
        raise DataError(f"Which of {arrays!r:.200} in {name} is the model's input? {_CHOOSE}")
    if whole and (other := next((key for key in row if key not in ranks), None)) is not None:
        raise DataError(
            f"The column {other!r} of {name} is no number. Code it as the model reads it."
        )
    kept = [key for key in ranks if whole or not ID_NAME.fullmatch(plain_name(str(key)))]
    return Choice(kept, "stacked")


def _rank(value: Any) -> int | None:
    """Return a cell's number of axes, or None if it holds no numbers."""
    if isinstance(value, Tensor | Image):
        return getattr(value, "ndim", 3)
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return None
    return array.ndim if array.dtype.kind in "biuf" else None


def _texts(row: Mapping[Any, Any], kind: Kind, name: str, whole: bool) -> list[Any]:
    if kind == "choices" and {"question", "choices"} <= row.keys():
        return ["question", "choices"]
    texts = [key for key, value in row.items() if isinstance(value, str)]
    if len(texts) > 1 and not whole:
        plain = {key: plain_name(str(key)) for key in texts}
        texts = [key for key in texts if TEXT_NAME.fullmatch(plain[key]) or plain[key] in _PROMPTS]
    most = {"text": 2, "generation": 1}.get(kind, len(texts) * whole)
    if not 1 <= len(texts) <= most:
        tokenised = " To use the tokens, pass model= and leave out the card's model."
        raise DataError(
            f"Which of {list(row)!r:.200} in {name} are the model's text? {_CHOOSE}"
            + tokenised * ("input_ids" in row)
        )
    return texts
