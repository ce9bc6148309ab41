"""Which columns are the label and the inputs, when a card does not say."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdahub.data.rows import Rows, check_width, plain_name
from tdahub.data.tabular.number_columns import is_numeric
from tdahub.data.tabular.text_columns import FEW_ROWS, is_mostly_distinct, is_nested, strings

ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid)|id .*|idx|index( level \d+)?|unnamed: \d+|row( ?(names?|num(ber)?))?"
    r"|#|no\.?"
)
TEXT_NAME = re.compile(
    r"(text|sentence|review|tweet|comment|message|content|question|premise|hypothesis) ?\d?"
)
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)([ T]\d.*)?|", re.ASCII
)
_WHOLE = re.compile(r"-?[0-9]{1,15}(\.0*)?")
_SAMPLE = 20_000
_AGREEMENT = 0.98


class Survey(NamedTuple):
    """Columns by what they can be. `left_out` gives the reason for each of the others."""

    images: list[str]
    features: list[str]
    categories: list[str]  # among the features
    texts: list[str]
    distinct: list[str]  # among those left out: short strings that seldom repeat
    left_out: dict[str, str]


def survey(rows: Rows, label: str | None, names: Sequence[str]) -> Survey:
    check_width(len(names), rows.origin)
    found = Survey([], [], [], [], [], {})
    rows = rows.take(slice(None, None, -(-len(rows) // _SAMPLE)))
    classes = _codes(strings(rows, label)) if label and not is_nested(rows, label) else None
    for name in names:
        if rows.is_image(name):
            found.images.append(name)
        elif reason := _unfit(rows, name, classes):
            found.left_out[name] = reason
        elif is_numeric(rows, name):
            found.features.append(name)
        elif TEXT_NAME.fullmatch(plain_name(name)) or _is_prose(rows, name):
            found.texts.append(name)
        elif is_mostly_distinct(len(strings(rows, name).unique()), len(rows)):
            found.distinct.append(name)
            found.left_out[name] = "differs in most rows, as an id or a name does"
        else:
            found.features.append(name)
            found.categories.append(name)
    return found


def is_mainly_text(rows: Rows, name: str) -> bool:
    """Tell a sentence to classify from a person's name or an address beside the features."""
    return bool(TEXT_NAME.fullmatch(plain_name(name))) or _mean_words(rows, name) >= 8


def doubts_about(rows: Rows, names: Sequence[str], label: str) -> dict[str, str]:
    """Say why inputs may be ids or give the label away, where that is not certain."""
    doubts: dict[str, str] = {}
    if len(rows) < FEW_ROWS or is_nested(rows, label):
        return doubts
    classes = _codes(strings(rows, label))
    for name in (name for name in names if not is_nested(rows, name)):
        codes = _codes(cells := strings(rows, name))
        if codes.max() + 1 == len(rows) and _all_match(cells, _WHOLE):
            doubts[name] = "is another whole number in every row: remove it if it is an id"
        elif 4 * codes.max() < len(rows) and _determines(codes, classes):
            doubts[name] = "alone gives the label: remove it if it was made from the label"
    return doubts


def _unfit(rows: Rows, name: str, classes: np.ndarray | None) -> str | None:
    if is_nested(rows, name):
        return None if is_numeric(rows, name) else "is neither numbers, text nor images"
    # Words in camel case count too: PassengerId, but not humid.
    if ID_NAME.fullmatch(plain_name(re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", name))):
        return "is named like an id"
    if _all_match(cells := strings(rows, name), _DATE):
        return "holds dates" if pc.max(pc.utf8_length(cells)).as_py() else "is empty"
    codes = _codes(cells)
    if classes is not None and 0 < classes.max() < len(rows) // 2 and _is_copy(codes, classes):
        return "is a copy of the label"
    if len(rows) >= FEW_ROWS and codes.max() + 1 == len(rows) and _all_match(cells, _WHOLE):
        numbers = cells.cast("float64").to_numpy()
        if np.ptp(numbers) < 2 * len(rows) or all(np.diff(numbers) > 0):
            return "numbers the rows"
    return None


def _codes(cells: pa.ChunkedArray) -> np.ndarray:
    return cells.combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)


def _all_match(cells: pa.ChunkedArray, pattern: re.Pattern[str]) -> bool:
    return all(pattern.fullmatch(cell.as_py()) for cell in cells)


def _is_copy(codes: np.ndarray, classes: np.ndarray) -> bool:
    if codes.max() - classes.max() > len(codes) / 10:  # which spares most columns the sorting
        return False
    # Where one class is nearly all rows, a constant agrees with the label nearly everywhere.
    varied = np.bincount(classes).max() < _AGREEMENT * len(classes)
    share = _AGREEMENT if varied else 1.0
    return _determines(classes, codes, share) and _determines(codes, classes, share)


def _determines(first: np.ndarray, second: np.ndarray, share: float = 1.0) -> bool:
    """Say whether `first` predicts `second` in that share of the rows."""
    size = second.max() + 1
    pairs, counts = np.unique(first * size + second, return_counts=True)
    best = np.zeros(first.max() + 1, dtype=np.int64)
    np.maximum.at(best, pairs // size, counts)
    return bool(best.sum() >= share * len(first))


def _is_prose(rows: Rows, name: str) -> bool:
    distinct = len(strings(rows, name).unique())
    words = _mean_words(rows, name)
    return words >= 8 or (words >= 2.5 and 2 * distinct > len(rows))


def _mean_words(rows: Rows, name: str) -> float:
    return pc.mean(pc.list_value_length(pc.utf8_split_whitespace(strings(rows, name)))).as_py()
