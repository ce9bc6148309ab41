"""From the rows of a source to a `Table`."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np
import torch

from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data.images.decoding import decode_images, image_keys
from tdahub.data.rows import Rows, notice_once
from tdahub.data.sources.parts import held_apart, run_of, shuffled_part
from tdahub.data.table import Labels, Table
from tdahub.data.tabular.coding import (
    Coding,
    ColumnCoding,
    code_columns,
    code_labels,
    code_targets,
    codings_for,
    fit_classes,
    fit_column,
)
from tdahub.data.tabular.number_columns import is_numeric, is_typed, read_numbers
from tdahub.data.tabular.selection import Selection, select
from tdahub.data.tabular.text_columns import gaps, read_categories, refuse_missing, strings
from tdahub.errors import DataError

_Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Decoded(Table):
    """A table with the `coding` that made it, and the `places` of its rows in their source."""

    coding: Coding = field(default_factory=Coding)
    places: np.ndarray = field(default_factory=lambda: np.arange(0))


def decode(
    rows: Rows,
    spec: DatasetSpec,
    kind: Kind,
    form: Labels,
    trained: Coding | None,
    *,
    labelled: bool = True,
) -> Decoded:
    """Decode rows as the training data was `trained`; if that is None, they are that data.

    The labels of rows that are not `labelled` are of no use, and need not be the model's classes.
    """
    known = trained or Coding()
    chosen = select(rows, spec, kind, known, labelled=labelled)
    verbatim = {rows.column(name) for name in spec.categorical or ()}
    verbatim |= {found for name in known.verbatim if (found := rows.find(name))}
    policy, texts = spec.missing or known.missing, _text_columns(kind, chosen)
    if trained and policy == "fill" != known.missing:
        raise DataError(f"To fill in {spec}, give the training data `missing: fill`.")
    image = chosen.inputs[0] if rows.is_image(chosen.inputs[0]) else None
    features = [] if image or texts else chosen.inputs
    named = chosen.labels if kind != "generation" else []
    if named and not labelled and (spec.is_local or not is_typed(rows, named[0])):
        named = []
    targets = named if labelled and _are_numbers(rows, named, form, trained, verbatim) else []
    label = named[0] if named and not targets else None
    if labelled and len(chosen.labels) > max(len(targets), 1):
        raise DataError(f"Several labels, {chosen.labels}, need `objective: regression`.")

    rows = _long_enough(rows, spec, kind, texts)
    rows = rows.take(run_of(spec, len(rows)))
    if not spec.is_local:
        rows = rows.take(shuffled_part(spec, len(rows)))
    if policy:  # Neither a label nor a text can be filled in; a prompt may be empty.
        needed = named + (texts if kind == "text" else texts[-1:]) + features * (policy == "drop")
        rows = _complete(rows, needed, verbatim | set(texts))
    values = _values(rows, spec, features, targets, trained, verbatim)
    values |= _texts(rows, kind, texts)
    whole = form == "any" and bool(targets) and not any((values[k] % 1).any() for k in targets)
    labels = np.full(len(rows), "0", dtype=object)
    if label:
        labels = read_categories(rows, label, verbatim=label in verbatim)
    if spec.is_local and spec.part:
        keys = image_keys(rows, image) if image else _keys([values[k] for k in features + texts])
        kept = held_apart(spec, keys, labels)
        rows, labels = rows.take(kept), labels[kept]
        values = {name: column[kept] for name, column in values.items()}

    def fit(name: str, *, scaled: bool = True, fill: bool = False) -> ColumnCoding:
        scaled &= spec.is_local if spec.standardize is None else spec.standardize
        return fit_column(
            rows, name, values[name], standardize=scaled, verbatim=name in verbatim, fill=fill
        )

    classes = known.classes
    # The Hub's whole numbers are class numbers, whether or not the training rows have them all.
    if label and not trained and (spec.is_local or label in verbatim or not is_typed(rows, label)):
        classes = fit_classes(rows, label, labels, verbatim=label in verbatim)
    coding = trained or Coding.model_construct(
        label=next(iter(chosen.labels), None),
        classes=classes,
        targets=[fit(name, scaled=form == "numbers") for name in targets],
        whole=whole,
        columns=[fit(name, fill=policy == "fill") for name in features]
        or [ColumnCoding(name=name) for name in chosen.inputs],
        verbatim=sorted(verbatim),
        missing=policy,
    )
    if targets:
        numbers = code_targets(rows, {name: values.pop(name) for name in targets}, coding)
    else:
        numbers = code_labels(rows, str(label), labels, classes if labelled else None)
    inputs, words = torch.empty(len(rows), 0), None
    if image:
        inputs = decode_images(rows, image, spec, known.channels if labelled else None)
        coding = trained or coding.model_copy(update={"channels": inputs.shape[1]})
    elif features:
        inputs = code_columns(rows, values, coding)
    else:
        prompts = [np.full(len(rows), "", dtype=object)] * (kind == "generation")
        words = np.stack([*prompts, *values.values()][-2:], axis=1)
    return Decoded(inputs, numbers, words, coding, rows.places)


def _are_numbers(
    rows: Rows, names: list[str], form: Labels, trained: Coding | None, verbatim: set[str]
) -> bool:
    if form != "any":
        return form == "numbers"
    if trained:
        return bool(trained.targets)
    return all(name not in verbatim and is_numeric(rows, name) for name in names)


def _text_columns(kind: Kind, chosen: Selection) -> list[str]:
    return chosen.inputs * (kind != "tensors") + chosen.labels * (kind == "generation")


def _complete(rows: Rows, names: list[str], verbatim: set[str]) -> Rows:
    """Leave out the rows that lack a value in one of `names`."""
    masks = {name: gaps(rows, name, verbatim=name in verbatim) for name in names}
    if not (lacking := [name for name, mask in masks.items() if mask.any()]):
        return rows
    dropped = np.any([masks[name] for name in lacking], axis=0)
    without = f"of {rows.origin} with no value in {lacking!r:.200}"
    if dropped.all():
        raise DataError(f"There are only rows {without}. Leave out a column, or mend the rows.")
    notice_once(f"Rows {without} are left out: {dropped.sum():,}, in {rows.where(dropped)}.")
    return rows.take(~dropped)


def _long_enough(rows: Rows, spec: DatasetSpec, kind: Kind, names: list[str]) -> Rows:
    least = spec.min_words or int(kind == "generation" and len(names) == 1)
    if not least:
        return rows
    if kind == "tensors":
        raise DataError(f"min_words is for text, and {spec} is not read as text. Remove it.")
    words = sum(
        np.array([len(text.split()) for text in strings(rows, name).to_pylist()]) for name in names
    )
    if not (kept := np.flatnonzero(words >= least)).size:
        raise DataError(f"No row of {spec} has {least:,} or more words in {names}.")
    return rows.take(kept)


def _texts(rows: Rows, kind: Kind, names: list[str]) -> _Values:
    values = {}
    for name in names:
        cells = strings(rows, name)
        if kind == "text" or name == names[-1]:  # a prompt may be empty
            refuse_missing(rows, name, gaps(rows, name, verbatim=True))
        values[name] = np.array([normalize("NFC", text) for text in cells.to_pylist()], object)
    if kind == "generation" and len(names) == 2:
        _keep_line_breaks(rows, values)
    return values


def _keep_line_breaks(rows: Rows, values: _Values) -> None:
    """Put back the white space between a prompt and its completion, where it is a line break."""
    prompts, answers = values.values()
    whole = (strings(rows, name, trimmed=False).to_pylist() for name in values)
    for row, (prompt, answer) in enumerate(zip(*whole, strict=True)):
        end, start = prompt[len(prompt.rstrip()) :], answer[: -len(answer.lstrip())]
        if "\n" in end + start:
            prompts[row] += end.replace("\r\n", "\n")
            answers[row] = start.replace("\r\n", "\n") + answers[row]


def _values(
    rows: Rows,
    spec: DatasetSpec,
    names: list[str],
    targets: list[str],
    trained: Coding | None,
    verbatim: set[str],
) -> _Values:
    """Return numbers as float64 and categories as strings."""
    if trained and names:
        coded = zip(names, codings_for(trained.columns, names), strict=True)
        numeric = [name for name, coding in coded if coding.categories is None]
    else:
        numeric = [name for name in names if name not in verbatim and is_numeric(rows, name)]
    fill = (trained.missing if trained else spec.missing) == "fill"
    numbers = read_numbers(rows, numeric + targets, spec.decimal, fill=fill)
    return {
        name: numbers[name]
        if name in numbers
        else read_categories(rows, name, verbatim=name in verbatim, fill=fill)
        for name in names + targets
    }


def _keys(columns: list[np.ndarray]) -> Iterable[Hashable]:
    """Return what rows with the same inputs have in common."""
    parts: list[Iterable[Hashable]] = [c for c in columns if c.dtype == object]
    if numbers := [c.reshape(len(c), -1) for c in columns if c.dtype != object]:
        parts.append(row.tobytes() for row in np.concatenate(numbers, axis=1) + 0.0)  # −0 is 0
    return zip(*parts, strict=True)
