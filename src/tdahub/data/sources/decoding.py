"""From the rows of a source to a `Table`."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from unicodedata import normalize

import numpy as np
import pyarrow.compute as pc
import torch

from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data.images.decoding import decode_images, image_keys
from tdahub.data.rows import Rows
from tdahub.data.sources.parts import held_apart, run_of, shuffled_part
from tdahub.data.table import Labels, Table
from tdahub.data.tabular.coding import (
    Coding,
    ColumnCoding,
    code_columns,
    code_labels,
    code_targets,
    fit_classes,
    fit_column,
)
from tdahub.data.tabular.number_columns import is_numeric, is_typed, read_numbers
from tdahub.data.tabular.selection import Selection, select
from tdahub.data.tabular.text_columns import read_categories, refuse_missing, strings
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
    rows = _long_enough(rows, spec, kind, chosen)
    rows = rows.take(run_of(spec, len(rows)))
    if not spec.is_local:
        rows = rows.take(shuffled_part(spec, len(rows)))

    image = chosen.inputs[0] if rows.is_image(chosen.inputs[0]) else None
    named = chosen.labels if kind != "generation" else []
    if named and not labelled and (spec.is_local or not is_typed(rows, named[0])):
        named = []
    targets = named if labelled and _are_numbers(rows, named, form, trained, verbatim) else []
    if len(chosen.labels) > 1 and labelled and not targets:
        raise DataError(f"Several labels, {chosen.labels}, need `objective: regression`.")
    features = chosen.inputs if kind == "tensors" and not image else []
    values = _values(rows, spec, features, targets, trained, verbatim)
    measured = {name: values.pop(name) for name in targets}
    whole = form == "any" and bool(targets) and not any((v % 1).any() for v in measured.values())
    if kind != "tensors":
        values = _texts(rows, kind, chosen)
    label = named[0] if named and not targets else None
    labels = np.full(len(rows), "0", dtype=object)
    if label:
        labels = read_categories(rows, label, verbatim=label in verbatim)
    if spec.is_local and spec.part:
        kept = held_apart(spec, image_keys(rows, image) if image else _keys(values), labels)
        rows, labels = rows.take(kept), labels[kept]
        values, measured = ({k: v[kept] for k, v in part.items()} for part in (values, measured))

    if not (coding := trained):
        standardize = spec.is_local if spec.standardize is None else spec.standardize
        fit = partial(fit_column, rows, standardize=standardize)
        # The Hub's whole numbers are class numbers, whether or not the training rows have them all.
        has_names = label and (spec.is_local or label in verbatim or not is_typed(rows, label))
        coding = Coding.model_construct(
            label=next(iter(chosen.labels), None),
            classes=fit_classes(rows, label, labels, verbatim=label in verbatim)
            if label and has_names
            else None,
            targets=[
                fit(name, column, standardize=standardize and form == "numbers", verbatim=False)
                for name, column in measured.items()
            ],
            whole=whole,
            columns=[
                fit(name, values[name], verbatim=name in verbatim)
                if features
                else ColumnCoding(name=name)
                for name in chosen.inputs
            ],
            verbatim=sorted(verbatim),
        )
    if not targets:
        numbers = code_labels(rows, str(label), labels, coding.classes if labelled else None)
    else:
        plain = [ColumnCoding(name=name) for name in targets]  # after built-in training data
        numbers = code_targets(
            rows, measured, coding if coding.targets else Coding(targets=plain, whole=whole)
        )
    inputs, texts = torch.empty(len(rows), 0), None
    if image:
        inputs = decode_images(rows, image, spec, known.channels if labelled else None)
        coding = trained or coding.model_copy(update={"channels": inputs.shape[1]})
    elif kind == "tensors":
        inputs = code_columns(rows, values, _codings(coding, chosen.inputs))
    else:
        prompts = [np.full(len(rows), "", dtype=object)] * (kind == "generation")
        texts = np.stack([*prompts, *values.values()][-2:], axis=1)
    return Decoded(inputs, numbers, texts, coding, rows.places)


def _are_numbers(
    rows: Rows, names: list[str], form: Labels, trained: Coding | None, verbatim: set[str]
) -> bool:
    if form != "any":
        return form == "numbers"
    if trained and trained.label:
        return bool(trained.targets)
    return all(name not in verbatim and is_numeric(rows, name) for name in names)


def _text_columns(kind: Kind, chosen: Selection) -> list[str]:
    return chosen.inputs + chosen.labels * (kind == "generation")


def _long_enough(rows: Rows, spec: DatasetSpec, kind: Kind, chosen: Selection) -> Rows:
    names = _text_columns(kind, chosen)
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


def _texts(rows: Rows, kind: Kind, chosen: Selection) -> _Values:
    names, values = _text_columns(kind, chosen), {}
    for name in names:
        cells = strings(rows, name)
        if kind == "text" or name == names[-1]:  # a prompt may be empty
            advice = "`min_words: 1` drops rows with no text." * (len(names) == 1)
            refuse_missing(rows, name, pc.equal(cells, "").to_numpy(), advice)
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


def _codings(coding: Coding, names: list[str]) -> list[ColumnCoding]:
    if not any(column.changes_values for column in coding.columns):
        return [ColumnCoding(name=name) for name in names]
    if len(names) != len(coding.columns):
        raise DataError(
            f"The columns {names!r:.200} cannot be coded as the {len(coding.columns):,} of the "
            "training data are. Give every data set the same `input`."
        )
    return coding.columns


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
        coded = zip(names, _codings(trained, names), strict=True)
        numeric = [name for name, coding in coded if coding.categories is None]
    else:
        numeric = [name for name in names if name not in verbatim and is_numeric(rows, name)]
    numbers = read_numbers(rows, numeric + targets, spec.decimal)
    return {
        name: numbers[name]
        if name in numbers
        else read_categories(rows, name, verbatim=name in verbatim)
        for name in names + targets
    }


def _keys(values: _Values) -> Iterable[Hashable]:
    """Return what rows with the same inputs have in common."""
    parts: list[Iterable[Hashable]] = [c for c in values.values() if c.dtype == object]
    if numbers := [c.reshape(len(c), -1) for c in values.values() if c.dtype != object]:
        parts.append(row.tobytes() for row in np.concatenate(numbers, axis=1) + 0.0)  # −0 is 0
    return zip(*parts, strict=True)
