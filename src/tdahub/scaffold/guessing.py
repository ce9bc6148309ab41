"""What a user's file most likely holds: its label, its inputs, and what is neither."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tdahub._progress import notice
from tdahub.data.rows import Rows
from tdahub.data.sources.listed import holds_messages
from tdahub.data.tabular.coding import MAX_CATEGORIES
from tdahub.data.tabular.column_roles import doubts_about, is_mainly_text, survey
from tdahub.data.tabular.number_columns import is_numeric, read_numbers
from tdahub.data.tabular.selection import class_column
from tdahub.data.tabular.text_columns import (
    gaps,
    is_missing,
    is_mostly_distinct,
    is_nested,
    strings,
)
from tdahub.data.text.chat import MESSAGES
from tdahub.errors import DataError

_LABEL_NAMES = "labels target y outcome class species sentiment diagnosis survived"
_FEW_CLASSES = 30


@dataclass(frozen=True)
class Columns:
    """What the user has said of the columns."""

    label: str | None
    inputs: list[str]
    ignore: list[str]
    categorical: list[str]
    decimal: str | None


@dataclass(frozen=True)
class Guess:
    """`left_out` and `doubts` say of a column why it is no input, or perhaps should be none.

    The label is `measured` if it holds measurements and no classes. A chat has none.
    """

    form: Literal["table", "text", "images", "chat"]
    label: str
    measured: bool
    inputs: list[str]
    left_out: dict[str, str]
    doubts: dict[str, str]


def guess(rows: Rows, said: Columns, *, regression: bool) -> Guess:
    """Fill in what the user has not said."""
    lists = (said.inputs, said.ignore, said.categorical)
    given, ignored, asked = ([*map(rows.column, names)] for names in lists)
    chats = [name for name in given or rows.names if holds_messages(rows, name)]
    if chats and not said.label:
        if len(chats) > 1 and not given and rows.find(MESSAGES):
            chats = [rows.column(MESSAGES)]
        others = {name: _other_kind("conversation") for name in rows.names if name not in chats}
        return Guess("chat", "", False, chats, others, {})
    label = rows.column(said.label or _label(rows, {*given, *ignored}, said, regression))
    names = [name for name in given or rows.names if name != label and name not in ignored]
    found = survey(rows, label, names)
    rare = [name for name in found.categories if _has_rare_values(rows, name)]
    found.left_out.update(dict.fromkeys(rare, "has too many different values for categories"))
    usable = {*found.features} - {*rare} | {*asked}
    features = [name for name in names if name in usable]
    texts = [name for name in found.texts if name not in asked]
    if not (texts or features):  # Short texts, such as names to classify, look like ids.
        texts = [name for name in found.distinct if name not in asked]
    elif features:
        texts = [name for name in texts if is_mainly_text(rows, name)]
    form: Literal["table", "text", "images"] = "table"
    if found.images:
        form, features = "images", found.images
    elif texts:
        form, features = "text", texts
    if given:
        features = names
        if form == "text" and any(is_numeric(rows, name) for name in names):
            raise DataError(f"--input mixes text and numbers, {names}. A model reads one kind.")
    taken = set(features)
    left_out = {
        name: found.left_out.get(name) or _other_kind(form) for name in names if name not in taken
    }
    if not features:
        reasons = "".join(f" {name!r} {reason}." for name, reason in list(left_out.items())[:10])
        raise DataError(
            f"{rows.origin} has no column to learn from.{reasons} Name one with --input."
        )
    doubts = doubts_about(rows, features, label)
    doubts |= {name: found.left_out[name] for name in features if name in found.left_out}
    measured = label not in asked and _is_measured(rows, label, said)
    return Guess(form, label, measured, features, left_out, doubts)


def _has_rare_values(rows: Rows, name: str) -> bool:
    cells = strings(rows, name)
    present = cells.filter(~is_missing(cells))
    distinct = len(present.unique())
    return distinct >= MAX_CATEGORIES or is_mostly_distinct(distinct, len(present))


def _other_kind(form: str) -> str:
    return "is text, which needs a text model" if form == "table" else f"is beside the {form}"


def _label(rows: Rows, taken: set[str], said: Columns, regression: bool) -> str:
    for name in (class_column(rows), *map(rows.find, _LABEL_NAMES.split())):
        if name and name not in taken:
            return name
    if rows.folder:
        raise DataError(f"{rows.origin} has no classes. Put each one's images in its own folder.")
    able = [name for name in rows.names if name not in taken and _has_classes(rows, name)]
    last = next((name for name in reversed(rows.names) if name not in taken), None)
    # Beside measurements, a few ages or doses are no classes.
    is_feature = last and survey(rows, None, [last]).features
    if last and is_feature and (regression or _is_measured(rows, last, said)):
        able = [name for name in able if not regression and _counts(rows, name, said)] or [last]
    if len(able) == 1 or (last in able and not gaps(rows, str(last), verbatim=False).any()):
        notice(f"The label is taken to be {able[-1]!r:.200}. If it is another, give --label.")
        return able[-1]
    raise DataError(
        f"Which column of {rows.origin} is the label? Name it with --label. "
        + (f"These have few values: {able[:20]}." if able else f"There are {rows.names[:20]}.")
    )


def _numbers(rows: Rows, name: str, said: Columns) -> np.ndarray:
    """Return the numbers of a column, of which one that holds anything else has none."""
    with suppress(DataError):
        if not rows.folder and is_numeric(rows, name):
            values = read_numbers(rows, [name], said.decimal, fill=True)[name]
            return values[~np.isnan(values)]
    return np.empty(0)


def _is_measured(rows: Rows, name: str, said: Columns) -> bool:
    """Tell measurements from class numbers, which are whole, and few or without rare ones."""
    values, counts = np.unique(_numbers(rows, name, said), return_counts=True)
    if (values % 1).any() or is_mostly_distinct(len(values), counts.sum()):
        return True
    many = len(values) > _FEW_CLASSES and np.ptp(values) >= len(values)
    return bool(many and np.mean(counts == 1) > 0.25)


def _counts(rows: Rows, name: str, said: Columns) -> bool:
    """Say whether a column's few values are words, two numbers, or numbers that count."""
    values = np.unique(_numbers(rows, name, said))
    return len(values) <= 2 or np.ptp(values) <= 2 * len(values)


def _has_classes(rows: Rows, name: str) -> bool:
    if is_nested(rows, name):
        return False
    distinct = len(strings(rows, name).unique())
    few = 1 < distinct <= _FEW_CLASSES and distinct < len(rows)
    return few and not is_mostly_distinct(distinct, len(rows))
