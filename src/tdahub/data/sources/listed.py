"""Rows whose cells are lists: conversations, choices, tagged words, and sets of classes."""

import json
import re
from ast import literal_eval
from contextlib import suppress
from itertools import chain
from string import ascii_lowercase
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data.rows import Rows, notice_once
from tdahub.data.table import IGNORE, MAX_TEXTS
from tdahub.data.tabular.coding import MAX_CLASSES, Coding
from tdahub.data.tabular.text_columns import (
    category,
    gaps,
    in_order,
    is_nested,
    read_categories,
    require_one_spelling,
    strings,
)
from tdahub.data.text.chat import MESSAGES, conversation
from tdahub.errors import DataError

_FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}
# The usual names of a kind's input columns, and of its label.
_USUAL: dict[str, tuple[list[str], str]] = {
    "choices": (["question", "choices"], "label answer"),
    "words": (["tokens"], "tags ner_tags labels label"),
}


class Listed(NamedTuple):
    """The columns of rows of `kind`."""

    kind: Kind
    inputs: list[str]
    label: str | None

    def texts(self, rows: Rows) -> np.ndarray:
        """Return ``[N, K]`` strings."""
        read = {"generation": _conversations, "choices": _choices, "words": _words}[self.kind]
        return np.array(read(rows, self.inputs), object)

    def labels(
        self, rows: Rows, texts: np.ndarray, trained: Coding | None, *, verbatim: bool
    ) -> tuple[Tensor, Any]:
        """Return the labels, and the names of their classes."""
        if self.label is None:
            return torch.zeros(len(rows), dtype=torch.int64), None
        if self.kind == "choices":
            return _right_choices(rows, self.label, texts.shape[1] - 1, trained)
        tags = _classes(rows, self.label, str.split, verbatim)
        for row, ((text,), cell) in enumerate(zip(texts, tags, strict=True)):
            if len(cell) != (words := text.count(" ") + 1):
                raise DataError(
                    f"{rows.origin} has {words} words and {len(cell)} tags in {rows.where(row)}. "
                    "Give one tag for each word."
                )
        numbers, classes = _numbered(rows, tags, trained, {str(IGNORE): IGNORE})
        return pad_sequence([torch.tensor(row) for row in numbers], True, IGNORE), classes


def listed(rows: Rows, spec: DatasetSpec, kind: Kind, trained: Coding | None) -> Listed | None:
    """Return the columns that `spec` means, if its rows are of one of these kinds."""
    known = trained or Coding()
    inputs = _as_list(spec.input) or [column.name for column in known.columns]
    if kind == "generation":
        usual = [MESSAGES] if rows.find(MESSAGES) else ["prompt", "completion"]
        names = inputs + [name for name in _as_list(spec.label) if name not in inputs] or usual
        found = [name for name in map(rows.find, names) if name and holds_messages(rows, name)]
        return Listed(kind, found, None) if len(found) == len(names) else None
    if kind not in _USUAL:
        return None
    usual, labels = _USUAL[kind]
    named = _as_list(spec.label or known.label) or [x for x in labels.split() if rows.find(x)]
    columns = [rows.column(name) for name in inputs or usual]
    return Listed(kind, columns, rows.column(next(iter(named), labels.split()[0])))


def holds_messages(rows: Rows, name: str) -> bool:
    """Say whether cells are lists of records or, under the usual name, such lists in JSON."""
    if is_nested(rows, name):
        return pa.types.is_struct(getattr(rows.table[name].type, "value_type", pa.null()))
    return name == rows.find(MESSAGES) and bool(
        any(re.match(r"\[\s*\{", cell) for cell in strings(rows, name).to_pylist())
    )


def class_sets(
    rows: Rows, name: str, trained: Coding | None, *, verbatim: bool
) -> tuple[Tensor, list[str] | None]:
    """Return float32 ``[N, C]`` from a column that lists each row's classes, and their names.

    Lists of one length that hold only 0 and 1 are those flags already.
    """
    cells = _classes(rows, name, re.compile(r"[^,;|]+").findall, verbatim)
    if (
        not verbatim
        and (gap := gaps(rows, name, verbatim=False) & np.array([*map(bool, cells)])).any()
    ):
        raise DataError(
            f"{rows.origin} has no value for {name!r} in {rows.where(gap)}. Leave the cell empty "
            "for no class or, if the word is a class, list the column under `categorical`."
        )
    if {*chain(*cells)} <= _FLAGS.keys() and not (trained and trained.classes):
        lengths = np.array([*map(len, cells)])
        if not (odd := lengths != np.bincount(lengths).argmax()).any():
            return torch.tensor([[_FLAGS[x] for x in cell] for cell in cells]), None
        if any(len({*cell}) < len(cell) for cell in cells):  # so they are not the classes 0 and 1
            raise DataError(
                f"{name!r} in {rows.origin} holds a 0 or 1 for each class, but has another number "
                f"of them in {rows.where(odd)}. Mend or remove those rows."
            )
    numbers, classes = _numbered(rows, cells, trained, {})
    labels = torch.zeros(len(rows), len(classes))
    for row, members in zip(labels, numbers, strict=True):
        row[members] = 1
    return labels, classes


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


def _lists(rows: Rows, name: str, split: Any) -> list[list[Any]]:
    """Return each cell as a list: its own, that in its JSON or Python spelling, or its `split`."""
    if is_nested(rows, name):
        return [[] if cell is None else cell for cell in rows.cells(name).to_pylist()]
    return [
        _spelt_list(text) or list(split(text.removeprefix("[]")))
        for text in strings(rows, name).to_pylist()
    ]


def _classes(rows: Rows, name: str, split: Any, verbatim: bool) -> list[list[str]]:
    """Return each cell's classes, spelt as those of a column of single classes are."""
    cells = [[str(x).strip() for x in cell if x is not None] for cell in _lists(rows, name, split)]
    spelt = {x: category(x, verbatim=verbatim) for x in dict.fromkeys(chain(*cells))}
    cells = [[spelt[x] for x in cell if x] for cell in cells]
    if not verbatim:
        require_one_spelling(
            rows, name, spelt.values(), lambda x: np.array([x in c for c in cells])
        )
    return cells


def _spelt_list(text: str) -> list[Any] | None:
    for parse in (json.loads, literal_eval) if text.startswith("[") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := parse(text), list) else None
    return None


def _conversations(rows: Rows, names: list[str]) -> list[list[str]]:
    if tools := rows.find("tools"):
        notice_once(f"The column {tools!r} of {rows.origin} is not given to the chat template.")
    columns = [_lists(rows, name, lambda text: [text]) for name in names]
    return [
        [conversation([*chain(*parts)], f"{rows.where(row)} of {rows.origin}")]
        for row, parts in enumerate(zip(*columns, strict=True))
    ]


def _choices(rows: Rows, names: list[str]) -> list[list[str]]:
    """The first column is the question. The others are a choice each, or one lists the choices."""
    columns = [[[text] for text in strings(rows, name).to_pylist()] for name in names[:1]]
    if len(names) == 2:
        columns.append(_lists(rows, names[1], lambda text: [text]))
    else:
        columns += [[[text] for text in strings(rows, name).to_pylist()] for name in names[1:]]
    found = [_cleaned(rows, k, chain(*parts)) for k, parts in enumerate(zip(*columns, strict=True))]
    for row, texts in enumerate(found):
        if len(texts) != len(found[0]) or not 3 <= len(texts) <= MAX_TEXTS:
            raise DataError(
                f"{rows.origin} has {len(texts) - 1} choices in {rows.where(row)}. Every row needs "
                f"the same number, from 2 to {MAX_TEXTS - 1}. Give `input` as the question's "
                "column, and then a column of lists or one for each choice."
            )
    return found


def _words(rows: Rows, names: list[str]) -> list[list[str]]:
    if len(names) != 1:
        raise DataError(f"A tagger reads one column of words, and `input` names {names}.")
    cells = (_cleaned(rows, k, cell) for k, cell in enumerate(_lists(rows, names[0], str.split)))
    return [[" ".join(word.replace(" ", "\u00a0") for word in words)] for words in cells]


def _cleaned(rows: Rows, row: int, cells: Any) -> list[str]:
    texts = ["" if cell is None else normalize("NFC", str(cell)).strip() for cell in cells]
    if not texts or not all(texts):
        raise DataError(f"{rows.origin} has an empty text in {rows.where(row)}. Mend the row.")
    return texts


def _right_choices(
    rows: Rows, name: str, count: int, trained: Coding | None
) -> tuple[Tensor, list[str]]:
    values = [value.lower() for value in read_categories(rows, name, verbatim=False)]
    numbers = [str(number) for number in range(count + 1)]
    counts = (
        [trained.classes] if trained else [numbers[:-1], numbers[1:], [*ascii_lowercase[:count]]]
    )
    fitting = [names for names in counts if names and {*values} <= {*names}]
    if len(fitting) != 1:
        found = in_order(np.array(values, object))[:10]
        raise DataError(
            f"The labels in {name!r} of {rows.origin} must count the {count} choices from 0, from "
            f"1 or from A, as the training rows show, but are {found}."
        )
    return torch.tensor([fitting[0].index(value) for value in values]), fitting[0]


def _numbered(
    rows: Rows, cells: list[list[str]], trained: Coding | None, fixed: dict[str, int]
) -> tuple[list[list[int]], list[str]]:
    """Number the classes in `cells` as the training rows do, apart from the `fixed` ones."""
    seen = np.array([*{name for cell in cells for name in cell} - fixed.keys()], object)
    classes = (trained.classes or []) if trained else in_order(seen)
    if not trained and not 2 <= len(classes) <= MAX_CLASSES:
        raise DataError(
            f"The labels of {rows.origin} name {len(classes):,} classes, and a model takes 2 to "
            f"{MAX_CLASSES:,}. Name another column as `label`."
        )
    places = {name: place for place, name in enumerate(classes)} | fixed
    for row, cell in enumerate(cells):
        if unseen := [name for name in cell if name not in places]:
            raise DataError(
                f"The label {unseen[0]!r:.60} in {rows.where(row)} of {rows.origin} is in no "
                "training row. Mend or remove the row, or train on that class."
            )
    return [[places[name] for name in cell] for cell in cells], classes
