"""Cells that are lists: choices, tagged words, and sets of classes.

Each reader of labels returns them with the names of their classes.
"""

import re
from collections.abc import Callable, Iterable
from itertools import chain
from string import ascii_lowercase
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tdahub.data import coding as code
from tdahub.data.coding import MAX_CLASSES, Coding
from tdahub.data.rows import Rows
from tdahub.data.table import MAX_TEXTS
from tdahub.data.text.padding import IGNORE
from tdahub.errors import DataError

_FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}
_Split = Callable[[str], list[str]]
_Labels = tuple[Tensor, list[str] | None]


def choices(rows: Rows, names: list[str]) -> list[list[str]]:
    """The first column is the question. The others are a choice each, or one lists the choices."""
    is_list = len(names) == 2
    columns = [rows.strings(name).to_pylist() for name in (names[:1] if is_list else names)]
    listed = _lists(rows, names[1], lambda text: [text]) if is_list else [[]] * len(rows)
    found = []
    for row, (cell, question, *others) in enumerate(zip(listed, *columns, strict=True)):
        cell = cell or others
        found.append(_cleaned(rows, row, [question, *cell]))
        if len(found[-1]) != len(found[0]) or not 2 <= len(cell) < MAX_TEXTS:
            raise DataError(
                f"{rows.origin} has {len(cell)} choices in {rows.where(row)}. Every row needs "
                f"the same number, from 2 to {MAX_TEXTS - 1}. Give `input` as the question's "
                "column, and then a column of lists or one for each choice."
            )
    return found


def right_choices(rows: Rows, name: str, texts: np.ndarray, trained: Coding | None) -> _Labels:
    values = [value.lower() for value in code.read_categories(rows, name)]
    count = texts.shape[1] - 1
    numbers = [str(number) for number in range(count + 1)]
    ways = [trained.classes] if trained else [numbers[:-1], numbers[1:], [*ascii_lowercase[:count]]]
    fitting = [names for names in ways if names and {*values} <= {*names}]
    if len(fitting) != 1:
        raise DataError(
            f"The labels in {name!r} of {rows.origin} must count the {count} choices from 0, from "
            f"1 or from A, as the training rows show, but are {code.in_order(values)[:10]}."
        )
    return torch.tensor([fitting[0].index(value) for value in values]), fitting[0]


def words(rows: Rows, names: list[str]) -> list[list[str]]:
    """Spaces part the words, so one inside a word becomes a no-break space."""
    cells = (_cleaned(rows, k, cell) for k, cell in enumerate(_lists(rows, names[0], str.split)))
    return [[" ".join(word.replace(" ", "\u00a0") for word in cell)] for cell in cells]


def tags(rows: Rows, name: str, texts: np.ndarray, trained: Coding | None) -> _Labels:
    owners, tags = _classes(rows, name, str.split)
    lengths = np.bincount(owners, minlength=len(rows)).tolist()
    for row, ((text,), length) in enumerate(zip(texts, lengths, strict=True)):
        if length != (count := text.count(" ") + 1):
            raise DataError(
                f"{rows.origin} has {count} words and {length} tags in {rows.where(row)}. "
                "Give one tag for each word."
            )
    numbers, kept = torch.full([len(tags)], IGNORE), tags != str(IGNORE)
    numbers[kept], classes = _numbered(rows.take(owners[kept]), name, tags[kept], trained)
    return pad_sequence(list(numbers.split(lengths)), True, IGNORE), classes


def class_sets(rows: Rows, name: str, texts: Any, trained: Coding | None) -> _Labels:
    """Return float32 ``[N, C]``. Lists of one length that hold only 0 and 1 are that already."""
    owners, members = _classes(rows, name, re.compile(r"[^,;|]+").findall)
    lengths = np.bincount(owners, minlength=len(rows))
    if (gap := rows.gaps(name) & (lengths > 0)).any():
        raise DataError(
            f"{rows.origin} has no value for {name!r} in {rows.where(gap)}. Leave the cell empty "
            "for no class or, if the word is a class, list the column under `categorical`."
        )
    if {*members} <= _FLAGS.keys() and not (trained and trained.classes):
        if not (odd := lengths != np.bincount(lengths).argmax()).any():
            return torch.tensor([_FLAGS[x] for x in members]).view(len(rows), lengths[0]), None
        if len({*zip(owners, members, strict=True)}) < len(members):  # so 0 and 1 are no classes
            raise DataError(
                f"{name!r} in {rows.origin} holds a 0 or 1 for each class, but has another number "
                f"of them in {rows.where(odd)}. Mend or remove those rows."
            )
    numbers, classes = _numbered(rows.take(owners), name, members, trained)
    labels = torch.zeros(len(rows), len(classes))
    labels[owners, numbers] = 1
    return labels, classes


def _lists(rows: Rows, name: str, split: _Split) -> list[list[Any]]:
    """Return each cell as the list that it is or spells, or else as its `split`."""
    cells = rows.values(name)
    return [x if isinstance(x, list) else [] if x is None else split(str(x)) for x in cells]


def _classes(rows: Rows, name: str, split: _Split) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes of all cells end to end, after the row that each is in."""
    cells = ([str(x).strip() for x in cell if x is not None] for cell in _lists(rows, name, split))
    filled = [list(filter(None, cell)) for cell in cells]
    owners = np.repeat(np.arange(len(rows)), [len(cell) for cell in filled])
    strings = pa.chunked_array([list(chain(*filled))], pa.large_string())
    return owners, code.categories_of(rows.take(owners), name, strings)


def _cleaned(rows: Rows, row: int, cells: Iterable[Any]) -> list[str]:
    texts = ["" if cell is None else normalize("NFC", str(cell)).strip() for cell in cells]
    if not texts or not all(texts):
        raise DataError(f"{rows.origin} has an empty text in {rows.where(row)}. Mend the row.")
    return texts


def _numbered(
    rows: Rows, name: str, labels: np.ndarray, trained: Coding | None
) -> tuple[Tensor, list[str]]:
    classes = (trained.classes or []) if trained else code.in_order(labels)
    if not trained and not 2 <= len(classes) <= MAX_CLASSES:
        raise DataError(
            f"The labels of {rows.origin} name {len(classes):,} classes, and a model takes 2 to "
            f"{MAX_CLASSES:,}. Name another column as `label`."
        )
    return code.code_labels(rows, name, labels, classes), classes
