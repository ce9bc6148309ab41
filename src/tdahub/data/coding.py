"""How cells become numbers: learnt from the training rows, and applied to all."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from tdahub._progress import notice
from tdahub.config.strict import Strict
from tdahub.data.memory import allocate
from tdahub.data.numbers import is_mostly_distinct
from tdahub.data.rows import MAX_WIDTH, Rows, check_width
from tdahub.errors import DataError

MAX_CATEGORIES = 1_000
MAX_CLASSES = 25_000
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")
_MOSTLY = 0.9


class ColumnCoding(Strict):
    """A column. It is one-hot coded if it has `categories`; `fill` stands for a missing number."""

    name: str
    categories: list[str] | None = Field(default=None, max_length=MAX_CATEGORIES)
    fill: float | None = None
    mean: float | None = None
    std: PositiveFloat | None = None

    @property
    def changes_values(self) -> bool:
        return (self.categories, self.fill, self.mean) != (None, None, None)

    def scaled(self, values: np.ndarray) -> np.ndarray:
        filled = values if self.fill is None else np.where(np.isnan(values), self.fill, values)
        return (filled - (self.mean or 0.0)) / (self.std or 1.0)


class Coding(Strict):
    """What the training data decides for all the data of a card.

    Labels are named `classes`, or the numbers in `targets` (int64 if `whole`), or else class
    numbers already. `verbatim` is the card's ``categorical``, and `missing` its policy. If `chat`,
    rows are conversations. For text, `unread` are the training data's other columns.
    """

    format_version: int = 2
    label: str | None = None
    classes: list[str] | None = Field(default=None, max_length=MAX_CLASSES)
    targets: list[ColumnCoding] = Field(default=[], max_length=MAX_WIDTH)
    whole: bool = False
    columns: list[ColumnCoding] = Field(default=[], max_length=MAX_WIDTH)
    verbatim: list[str] = Field(default=[], max_length=MAX_WIDTH)
    missing: Literal["fill", "drop"] | None = None
    channels: int | None = Field(default=None, ge=1, le=3)
    chat: bool = False
    unread: list[str] = Field(default=[], max_length=MAX_WIDTH)

    @property
    def names(self) -> list[str]:
        """The columns that the training data read."""
        return [x.name for x in self.columns + self.targets] + ([self.label] if self.label else [])

    @property
    def changes_values(self) -> bool:
        renumbers = any(name != str(number) for number, name in enumerate(self.classes or ()))
        return renumbers or any(x.changes_values for x in self.columns + self.targets)


def read_categories(rows: Rows, name: str, *, fill: bool = False) -> np.ndarray:
    """Return ``[N]`` strings, which are empty where a value is missing."""
    missing = rows.gaps(name)
    if not fill:
        advice = "If a word such as NA is a value there, list the column under `categorical`."
        rows.refuse_missing(name, missing, "" if name in rows.categorical else advice)
    return categories_of(rows, name, pc.if_else(missing, "", rows.strings(name)))


def categories_of(rows: Rows, name: str, cells: pa.ChunkedArray) -> np.ndarray:
    """Return what `cells` mean. Two that differ only in case or a full stop are refused."""
    distinct, verbatim = cells.unique(), name in rows.categorical
    values = [_category(value, verbatim) for value in distinct.to_pylist()]
    column = np.array(values, dtype=object)[pc.index_in(cells, distinct).to_numpy()]
    spellings: dict[str, str] = {}
    for value in () if verbatim else filter(None, values):
        letters = "".join(filter(str.isprintable, value.casefold())).rstrip(".")
        if (first := spellings.setdefault(letters, value)) != value:
            raise DataError(
                f"{name!r} in {rows.origin} has both {first!r}, in "
                f"{rows.where(int((column == first).argmax()))}, and {value!r}, in "
                f"{rows.where(column == value)}. Spell them alike or, if they do differ, list the "
                "column under `categorical`."
            )
    return column


def _category(value: str, verbatim: bool) -> str:
    """Return the category that a cell means. Unless `verbatim`, 1.0 is 1 and TRUE is true."""
    value = normalize("NFC" if verbatim else "NFKC", value)
    if verbatim:
        return value
    if whole := re.fullmatch(r"([-+]?[0-9]{1,18})([.,]0*)?", value):
        return str(int(whole[1]))
    if re.fullmatch(r"-?\d\.\d{18}e\+0\d", value) and float(value).is_integer():  # NumPy's savetxt
        return str(int(float(value)))
    return value.lower() if value.lower() in ("true", "false") else " ".join(value.split())


def in_order(values: Iterable[str]) -> list[str]:
    """Return the distinct values: whole numbers by size, then the others by code point."""

    def rank(value: str) -> tuple[bool, int, str]:
        number = _whole_number(value)
        return number is None, number or 0, value

    return sorted(set(values), key=rank)


def _whole_number(value: str) -> int | None:
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else None


def fit_classes(rows: Rows, name: str, labels: np.ndarray) -> list[str]:
    classes, verbatim = in_order(labels), name in rows.categorical
    if not verbatim:
        _refuse_odd_numbers(rows, name, labels)
    if len(classes) > MAX_CLASSES or (not verbatim and is_mostly_distinct(len(classes), len(rows))):
        raise DataError(
            f"{name!r} has {len(classes):,} values in {len(rows):,} training rows of "
            f"{rows.origin}, too many for classes. Name another column as the label or, for "
            "measurements, use `objective: regression`."
        )
    if len(classes) < 2:
        raise DataError(
            f"Every training row of {rows.origin} has the label {classes[0]!r:.60}. A benchmark "
            "needs two classes; if the rows are sorted by class, take `part` and not `limit`."
        )
    if None not in (given := [*map(_whole_number, classes)]) and given != [*range(len(given))]:
        notice(
            f"The labels {', '.join(classes[:10])}{', …' * (len(classes) > 10)} of {name!r} become "
            f"the classes 0 to {len(classes) - 1}. task_args and results use those numbers."
        )
    alone = [value for value, count in Counter(labels).items() if count == 1]
    if len(alone) == 1 and len(rows) > 10 * len(classes) and not verbatim:
        raise DataError(
            f"Only {rows.where(labels == alone[0])} of {rows.origin} has the label "
            f"{alone[0]!r:.60}. If it is a slip or a total, remove the row. If it is a class, list "
            f"{name!r} under `categorical`."
        )
    return classes


def _refuse_odd_numbers(rows: Rows, name: str, labels: np.ndarray) -> None:
    """Refuse measurements, and a slip among class numbers, which would become a class."""
    counts = Counter(labels)
    numbers = sum(n for value, n in counts.items() if _NUMBER.fullmatch(value))
    odd = next((value for value in counts if _whole_number(value) is None), None)
    if odd is not None and numbers >= _MOSTLY * len(labels):
        raise DataError(
            f"Some labels in {name!r} of {rows.origin} are not class numbers: {odd!r:.60} in "
            f"{rows.where(labels == odd)}. If they are classes, list the column under "
            "`categorical`; if they are measurements, use `objective: regression`."
        )


def code_labels(rows: Rows, name: str, labels: np.ndarray, classes: list[str] | None) -> Tensor:
    if classes is None:
        return _class_numbers(rows, name, labels)
    numbers = _numbered(labels, classes)
    if (numbers < 0).any():
        unseen = labels[numbers.argmin()]
        raise DataError(
            f"The label {unseen!r:.60} in {rows.where(labels == unseen)} of {rows.origin} is in no "
            f"training row. Those have {classes[:10]}{' and more' * (len(classes) > 10)}. Mend or "
            "remove the row, or train on that class."
        )
    return torch.from_numpy(numbers)


def _class_numbers(rows: Rows, name: str, labels: np.ndarray) -> Tensor:
    truths = {"false": 0, "true": 1}
    numbers = {value: truths.get(value, _whole_number(value)) for value in dict.fromkeys(labels)}
    for value, number in numbers.items():
        if number is None:
            raise DataError(
                f"The labels in {name!r} of {rows.origin} are not class numbers, as those of the "
                f"training data are: {value!r:.60} in {rows.where(labels == value)}."
            )
        if number < 0:
            raise DataError(
                f"{rows.origin} is unlabelled in {rows.where(labels == value)}. Use a split that "
                f"has labels or, if {value} is a class, list {name!r} under `categorical`."
            )
    return torch.tensor([numbers[value] for value in labels])


def fit_column(
    rows: Rows, name: str, values: np.ndarray, standardize: bool, fill: bool = False
) -> ColumnCoding:
    if values.dtype == object:
        categories = in_order(values)
        counted = f"{name!r} has {len(categories):,} values in {len(rows):,} rows of {rows.origin}"
        if len(categories) > MAX_CATEGORIES:
            raise DataError(
                f"{counted}, over the limit of {MAX_CATEGORIES:,} categories. List the column "
                "under `ignore`; text needs `model: {name: transformers}`."
            )
        if name not in rows.categorical and is_mostly_distinct(len(categories), len(rows), _MOSTLY):
            raise DataError(
                f"{counted}, so it is an id or text. Leave it out, use `model: {{name: "
                "transformers}`, or list it under `categorical` to have it one-hot coded."
            )
        return ColumnCoding(name=name, categories=categories)
    median = mean = std = None
    if values.ndim == 1 and fill:
        missing = np.isnan(values)
        median = 0.0 if missing.all() else float(np.median(values[~missing]))
        values = np.where(missing, median, values)
    if values.ndim == 1 and standardize:
        mean, std = moments(values)
    return ColumnCoding(name=name, fill=median, mean=mean, std=std)


def moments(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and deviation by exact sums, so that every processor finds the same hash."""
    if values.min() == values.max():
        return float(values[0]), 1.0
    mean = math.fsum(values.tolist()) / len(values)
    return mean, math.sqrt(math.fsum(np.square(values - mean).tolist()) / len(values)) or 1.0


def code_targets(rows: Rows, values: Mapping[str, np.ndarray], coding: Coding) -> Tensor:
    """Return ``[N]`` for one column of numbers, and ``[N, D]`` for several."""
    codings = codings_for(coding.targets, list(values))
    parts = [target.scaled(column) for column, target in zip(values.values(), codings, strict=True)]
    targets = parts[0] if len(parts) == 1 else np.hstack([p.reshape(len(p), -1) for p in parts])
    if coding.whole and (broken := (targets % 1).reshape(len(rows), -1).any(1)).any():
        raise DataError(
            f"The labels of the training data are whole numbers, and those in {rows.where(broken)} "
            f"of {rows.origin} are not. Mend them, or give both data sets from Python."
        )
    return torch.tensor(targets, dtype=torch.int64 if coding.whole else torch.float32)


def codings_for(trained: list[ColumnCoding], names: list[str]) -> list[ColumnCoding]:
    """Return the training data's codings, to be applied to the columns `names` in order."""
    if not any(column.changes_values for column in trained):
        return [ColumnCoding(name=name) for name in names]
    if len(names) != len(trained):
        raise DataError(
            f"The columns {names!r:.200} cannot be coded as the {len(trained):,} of the "
            "training data are. Give every data set the same `input` and `label`."
        )
    return trained


def code_columns(rows: Rows, values: Mapping[str, np.ndarray], trained: Coding) -> Tensor:
    """Return float32 ``[N, width]``. A lone column of arrays keeps their shape."""
    codings = codings_for(trained.columns, list(values))
    widths = [
        column[0].size if coding.categories is None else len(coding.categories)
        for column, coding in zip(values.values(), codings, strict=True)
    ]
    check_width(max(sum(len(c.categories or ()) for c in codings), len(codings)), rows.origin)
    inputs = allocate([len(rows), sum(widths)], torch.float32, rows.origin)
    blocks = np.split(inputs.numpy(), np.cumsum(widths)[:-1], axis=1)
    for (name, column), coding, block in zip(values.items(), codings, blocks, strict=True):
        if coding.categories is None:
            block[:] = coding.scaled(column).reshape(block.shape)
            continue
        numbers = _numbered(column, coding.categories)
        block[:] = numbers[:, None] == np.arange(len(coding.categories))
        if (unseen := numbers < 0).any():
            notice(
                f"Values of {name!r} that no training row has, such as {column[unseen][0]!r:.60}, "
                f"are coded as all zeros: {rows.where(unseen)} of {rows.origin}."
            )
    first = next(iter(values.values()))
    return inputs.reshape(first.shape) if len(values) == 1 and first.ndim > 1 else inputs


def _numbered(values: np.ndarray, known: list[str]) -> np.ndarray:
    """Return each value's place in `known`, or −1."""
    places = {value: place for place, value in enumerate(known)}
    return np.array([places.get(value, -1) for value in values], dtype=np.int64)
