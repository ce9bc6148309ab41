"""From the rows of a source to a `Table`."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np
import torch

from tdahub.config.card import Kind
from tdahub.config.dataset import ROLES, DatasetSpec
from tdahub.data.images.decoding import decode_images, image_keys
from tdahub.data.rows import Rows, notice_once
from tdahub.data.sources.listed import Listed, class_sets, listed
from tdahub.data.sources.parts import held_apart, run_of, shuffled_part
from tdahub.data.table import Labels, Table
from tdahub.data.tabular import coding as code
from tdahub.data.tabular.coding import Coding, ColumnCoding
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
    rows: Rows, spec: DatasetSpec, kind: Kind, form: Labels, trained: Coding | None, role: str
) -> Decoded:
    """Decode rows as the training data was `trained`; if that is None, they are that data.

    The labels of a task's further data sets are of no use, and need not be the model's classes.
    """
    if columns := listed(rows, spec, kind, trained):
        return _decode_listed(rows, spec, columns, trained)
    known, labelled = trained or Coding(), role in ROLES
    chosen = select(rows, spec, kind, form, trained, labelled)
    policy = spec.missing or known.missing
    if trained and policy == "fill" != known.missing:
        raise DataError(f"To fill in {spec}, give the training data `missing: fill`.")
    rows = _long_enough(rows, spec, kind, chosen.texts)
    rows = rows.take(run_of(spec, len(rows)))
    if not spec.is_local:
        rows = rows.take(shuffled_part(spec, len(rows)))
    if policy:  # Neither a label nor a text can be filled in; a prompt may be empty.
        needed = chosen.classes + chosen.targets + chosen.features * (policy == "drop")
        needed += chosen.texts if kind == "text" else chosen.texts[-1:]
        rows = _complete(rows, needed, {*chosen.verbatim, *chosen.texts})

    values = _values(rows, spec, chosen, trained, fill=policy == "fill")
    values |= _texts(rows, kind, chosen.texts)
    whole = form == "any" and not any((values[name] % 1).any() for name in chosen.targets)
    label, labels = "", np.full(len(rows), "0", dtype=object)
    for label in chosen.classes:
        labels = read_categories(rows, label, verbatim=label in chosen.verbatim)
    if spec.is_local and spec.part:
        cells = [values[name] for name in chosen.features + chosen.texts]
        kept = held_apart(
            spec, _keys(cells) if cells else image_keys(rows, chosen.inputs[0]), labels
        )
        rows, labels = rows.take(kept), labels[kept]
        values = {name: column[kept] for name, column in values.items()}

    coding = trained or _fit(rows, spec, form, chosen, values, labels, whole)
    if form == "sets" and labelled and not chosen.targets:
        label = chosen.labels[0]
        numbers, classes = class_sets(rows, label, trained, verbatim=label in chosen.verbatim)
        coding = trained or coding.model_copy(update={"classes": classes})
    elif chosen.targets:
        numbers = code.code_targets(rows, {k: values.pop(k) for k in chosen.targets}, coding)
    else:
        numbers = code.code_labels(rows, label, labels, coding.classes if labelled else None)
    inputs, texts = torch.empty(len(rows), 0), None
    if chosen.image:
        inputs = decode_images(rows, chosen.image, spec, known.channels if labelled else None)
        coding = trained or coding.model_copy(update={"channels": inputs.shape[1]})
    elif chosen.features:
        inputs = code.code_columns(rows, values, coding)
    else:
        prompts = [np.full(len(rows), "", dtype=object)] * (kind == "generation")
        texts = np.stack([*prompts, *values.values()][-2:], axis=1)
    return Decoded(inputs, numbers, texts, coding, rows.places)


def _decode_listed(
    rows: Rows, spec: DatasetSpec, columns: Listed, trained: Coding | None
) -> Decoded:
    for key in ("missing", "min_words"):
        if getattr(spec, key):
            raise DataError(f"{key} does not apply to rows of lists, as in {spec}. Remove it.")
    rows = rows.take(run_of(spec, len(rows)))
    texts = columns.texts(rows)
    if spec.is_local and spec.part:
        kept = held_apart(spec, map(tuple, texts), np.zeros(len(rows)))
    else:
        kept = shuffled_part(spec, len(rows))
    rows, texts = rows.take(kept), texts[kept]
    verbatim = trained.verbatim if trained else [*map(rows.column, spec.categorical or ())]
    labels, classes = columns.labels(rows, texts, trained, verbatim=columns.label in verbatim)
    named = [ColumnCoding(name=name) for name in columns.inputs]
    coding = trained or Coding(
        label=columns.label, classes=classes, columns=named, verbatim=verbatim
    )
    return Decoded(torch.empty(len(rows), 0), labels, texts, coding, rows.places)


def _fit(
    rows: Rows,
    spec: DatasetSpec,
    form: Labels,
    chosen: Selection,
    values: _Values,
    labels: np.ndarray,
    whole: bool,
) -> Coding:
    def column(name: str, *, scaled: bool = True, fill: bool = False) -> ColumnCoding:
        scaled &= spec.is_local if spec.standardize is None else spec.standardize
        verbatim = name in chosen.verbatim
        return code.fit_column(
            rows, name, values[name], standardize=scaled, verbatim=verbatim, fill=fill
        )

    classes = None
    for label in chosen.classes:
        # The Hub's whole numbers are class numbers, whether or not these rows have them all.
        if spec.is_local or label in chosen.verbatim or not is_typed(rows, label):
            classes = code.fit_classes(rows, label, labels, verbatim=label in chosen.verbatim)
    return Coding.model_construct(
        label=next(iter(chosen.labels), None),
        classes=classes,
        targets=[column(name, scaled=form == "numbers") for name in chosen.targets],
        whole=whole and bool(chosen.targets),
        columns=[column(name, fill=spec.missing == "fill") for name in chosen.features]
        or [ColumnCoding(name=name) for name in chosen.inputs],
        verbatim=sorted(chosen.verbatim),
        missing=spec.missing,
    )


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
    rows: Rows, spec: DatasetSpec, chosen: Selection, trained: Coding | None, *, fill: bool
) -> _Values:
    """Return numbers as float64 and categories as strings."""
    names, verbatim = chosen.features, chosen.verbatim
    if trained and names:
        coded = zip(names, code.codings_for(trained.columns, names), strict=True)
        numeric = [name for name, coding in coded if coding.categories is None]
    else:
        numeric = [name for name in names if name not in verbatim and is_numeric(rows, name)]
    numbers = read_numbers(rows, numeric + chosen.targets, spec.decimal, fill=fill)
    return {
        name: numbers[name]
        if name in numbers
        else read_categories(rows, name, verbatim=name in verbatim, fill=fill)
        for name in names + chosen.targets
    }


def _keys(columns: list[np.ndarray]) -> Iterable[Hashable]:
    """Return what rows with the same inputs have in common."""
    parts: list[Iterable[Hashable]] = [c for c in columns if c.dtype == object]
    if numbers := [c.reshape(len(c), -1) for c in columns if c.dtype != object]:
        parts.append(row.tobytes() for row in np.concatenate(numbers, axis=1) + 0.0)  # −0 is 0
    return zip(*parts, strict=True)
