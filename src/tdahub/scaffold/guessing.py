"""What a user's file most likely holds: its label, its inputs, and what is neither."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tdahub.data.rows import Rows
from tdahub.data.tabular.column_roles import doubt_about, is_mainly_text, is_mostly_distinct, survey
from tdahub.data.tabular.number_columns import is_numeric
from tdahub.data.tabular.selection import class_column
from tdahub.data.tabular.text_columns import is_nested, strings
from tdahub.errors import DataError

_LABEL_NAMES = ("labels", "target", "y", "outcome", "class", "species", "sentiment", "diagnosis")
_FEW_CLASSES = 30


@dataclass(frozen=True)
class Guess:
    """`left_out` and `doubts` say of a column why it is no input, or perhaps should be none."""

    form: Literal["table", "text", "images"]
    label: str
    inputs: list[str]
    left_out: dict[str, str]
    doubts: dict[str, str]


def guess(
    rows: Rows,
    label: str | None,
    inputs: Sequence[str],
    ignore: Sequence[str],
    categorical: Sequence[str],
) -> Guess:
    """Fill in what the user has not said."""
    given, ignored, asked = ([*map(rows.column, names)] for names in (inputs, ignore, categorical))
    label = rows.column(label) if label else _label(rows, {*given, *ignored})
    names = [name for name in given or rows.names if name != label and name not in ignored]
    found = survey(rows, label, names)
    usable = {*found.features, *asked}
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
    doubts = {name: found.left_out.get(name) or doubt_about(rows, name, label) for name in features}
    return Guess(form, label, features, left_out, {k: v for k, v in doubts.items() if v})


def _other_kind(form: str) -> str:
    return "is text, which needs a text model" if form == "table" else f"is beside the {form}"


def _label(rows: Rows, taken: set[str]) -> str:
    for name in (class_column(rows), *map(rows.find, _LABEL_NAMES)):
        if name and name not in taken:
            return name
    if rows.folder:
        raise DataError(f"{rows.origin} has no classes. Put each one's images in its own folder.")
    able = [name for name in rows.names if name not in taken and _has_classes(rows, name)]
    if len(able) == 1 or rows.names[-1] in able:
        return able[-1]
    raise DataError(
        f"Which column of {rows.origin} is the label? Name it with --label. "
        + (f"These have few values: {able[:20]}." if able else f"There are {rows.names[:20]}.")
    )


def _has_classes(rows: Rows, name: str) -> bool:
    if is_nested(rows, name):
        return False
    distinct = len(strings(rows, name).unique())
    few = 1 < distinct <= _FEW_CLASSES and distinct < len(rows)
    return few and not is_mostly_distinct(distinct, len(rows))
