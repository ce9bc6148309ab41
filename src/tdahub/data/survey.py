"""What each column of a table holds, judged by its name and its cells."""

import re
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array

from tdahub.config.dataset import DatasetSpec
from tdahub.data.coding import MAX_CATEGORIES
from tdahub.data.numbers import FEW_ROWS, is_mostly_distinct, is_numeric, read_numbers
from tdahub.data.rows import Rows, check_width, is_missing, plain_name
from tdahub.errors import DataError

TEXT_NAME = re.compile(
    r"(text|sentence|review|tweet|comment|message|content|question|premise|hypothesis) ?\d?"
)
CHAT_NAMES = ("messages", "conversations", "conversation")
_ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid)|id .*|idx|index( level \d+)?|unnamed: \d+|row( ?(names?|num(ber)?))?"
    r"|#|no\.?"
)
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)([ T]\d.*)?|", re.ASCII
)
_WHOLE = re.compile(r"-?[0-9]{1,15}(\.0*)?")
_SAMPLE = 20_000
_AGREEMENT = 0.98
_SENTENCE_WORDS = 8
_FEW_CLASSES = 30


class Holds(StrEnum):
    """What a column holds. The value says so to a user, after the column's name."""

    IMAGES = "holds images"
    NUMBERS = "holds numbers"
    CATEGORIES = "holds categories"
    RARE_VALUES = "has too many different values for categories"
    TEXT = "is text, which needs a text model"
    NAMES = "differs in most rows, as an id or a name does"
    LISTS = "is neither numbers, text nor images"
    IDS = "is named like an id"
    ROW_NUMBERS = "numbers the rows"
    DATES = "holds dates"
    NOTHING = "is empty"
    LABEL = "is a copy of the label"


def survey(rows: Rows, names: Sequence[str], label: str | None = None) -> dict[str, Holds]:
    check_width(len(names), rows.origin)
    rows = rows.take(slice(None, None, -(-len(rows) // _SAMPLE)))
    classes = _codes(rows.strings(label)) if label and not rows.is_nested(label) else None
    return {name: _holds(rows, name, classes) for name in names}


def _holds(rows: Rows, name: str, classes: np.ndarray | None) -> Holds:
    if rows.is_image(name):
        return Holds.IMAGES
    if rows.is_nested(name):
        return Holds.NUMBERS if rows.is_typed(name) else Holds.LISTS
    if is_id(name):
        return Holds.IDS
    if _all_match(cells := rows.strings(name), _DATE):
        return Holds.DATES if pc.max(pc.utf8_length(cells)).as_py() else Holds.NOTHING
    codes = _codes(cells)
    distinct = codes.max() + 1
    if classes is not None and 0 < classes.max() < len(rows) // 2 and _is_copy(codes, classes):
        return Holds.LABEL
    if FEW_ROWS <= distinct == len(rows) and _all_match(cells, _WHOLE):
        numbers = cells.cast("float64").to_numpy()
        if np.ptp(numbers) < 2 * len(rows) or all(np.diff(numbers) > 0):
            return Holds.ROW_NUMBERS
    if is_numeric(rows, name):
        return Holds.NUMBERS
    if is_sentences(rows, name) or (_mean_words(cells) >= 2.5 and 2 * distinct > len(rows)):
        return Holds.TEXT
    if is_mostly_distinct(distinct, len(rows)):
        return Holds.NAMES
    present = cells.filter(~is_missing(cells))
    if distinct > MAX_CATEGORIES or is_mostly_distinct(len(present.unique()), len(present)):
        return Holds.RARE_VALUES
    return Holds.CATEGORIES


def is_id(name: str) -> bool:
    # Words in camel case count too: PassengerId, but not humid.
    return bool(_ID_NAME.fullmatch(plain_name(re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", name))))


def is_sentences(rows: Rows, name: str) -> bool:
    """Tell a text to read from a person's name or an address."""
    if TEXT_NAME.fullmatch(plain_name(name)):
        return True
    cells = rows.strings(name)
    return _mean_words(cells.filter(pc.not_equal(cells, ""))) >= _SENTENCE_WORDS


def holds_messages(rows: Rows, name: str) -> bool:
    if rows.is_typed(name) or rows.is_image(name):
        return False
    for cell in sample(rows, name).values(name):
        if isinstance(cell, list) and cell and isinstance(cell[0], dict):
            return plain_name(name) in CHAT_NAMES or bool({"role", "from"} & cell[0].keys())
    return False


def sample(rows: Rows, name: str) -> Rows:
    """Return the first few rows that have a value in a column."""
    return rows.take(np.flatnonzero(~rows.gaps(name, text=True))[:100])


def has_classes(rows: Rows, name: str) -> bool:
    distinct = 0 if rows.is_nested(name) else len(rows.strings(name).unique())
    are_few = 1 < distinct <= min(_FEW_CLASSES, len(rows) - 1)
    return are_few and not is_mostly_distinct(distinct, len(rows))


def is_measured(rows: Rows, name: str, spec: DatasetSpec) -> bool:
    """Tell measurements from class numbers, which are whole, and few or without rare ones."""
    values, sizes = np.unique(_numbers(rows, name, spec), return_counts=True)
    if (values % 1).any() or is_mostly_distinct(len(values), sizes.sum()):
        return True
    many = len(values) > _FEW_CLASSES and np.ptp(values) >= len(values)
    return bool(many and np.mean(sizes == 1) > 0.25)


def counts(rows: Rows, name: str, spec: DatasetSpec) -> bool:
    """Say whether a column's few values are words, two numbers, or numbers that count."""
    values = np.unique(_numbers(rows, name, spec))
    return len(values) <= 2 or np.ptp(values) <= 2 * len(values)


def _numbers(rows: Rows, name: str, spec: DatasetSpec) -> np.ndarray:
    """Return the numbers of a column, of which one that holds anything else has none."""
    with suppress(DataError):
        if not rows.files and name not in rows.columns(spec.categorical) and is_numeric(rows, name):
            values = read_numbers(rows, [name], spec.decimal, fill=True)[name]
            return values[~np.isnan(values)]
    return np.empty(0)


def _codes(cells: pa.ChunkedArray) -> np.ndarray:
    return cells.combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)


def _all_match(cells: pa.ChunkedArray, pattern: re.Pattern[str]) -> bool:
    return all(pattern.fullmatch(cell.as_py()) for cell in cells)


def _is_copy(codes: np.ndarray, classes: np.ndarray) -> bool:
    """Say whether each of the two gives the other, but for a few slips."""
    if codes.max() - classes.max() > len(codes) / 10:  # which spares most columns the sorting
        return False
    # Where one class is nearly all rows, a constant agrees with the label nearly everywhere.
    share = _AGREEMENT if np.bincount(classes).max() < _AGREEMENT * len(classes) else 1.0
    together = coo_array((np.ones(len(codes)), (codes, classes))).tocsr()
    return all(together.max(axis).sum() >= share * len(codes) for axis in (0, 1))


def _mean_words(cells: pa.ChunkedArray) -> float:
    return pc.mean(pc.list_value_length(pc.utf8_split_whitespace(cells))).as_py() or 0.0
