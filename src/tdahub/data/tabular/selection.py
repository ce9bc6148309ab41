"""The columns that one data set of a card reads."""

from typing import NamedTuple

from tdahub._progress import notice
from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data.rows import Rows, plain_name
from tdahub.data.table import Labels
from tdahub.data.tabular.coding import Coding
from tdahub.data.tabular.column_roles import survey
from tdahub.data.tabular.number_columns import is_numeric, is_typed
from tdahub.errors import DataError


class Selection(NamedTuple):
    """Columns as the source's header spells them. For generation, the label is the completion.

    Of all `inputs` and `labels`, those that are read are named again, by what they become.
    """

    inputs: list[str]
    labels: list[str]
    image: str | None
    features: list[str]
    texts: list[str]
    classes: list[str]  # one at most
    targets: list[str]
    verbatim: set[str]


def select(
    rows: Rows, spec: DatasetSpec, kind: Kind, form: Labels, trained: Coding | None, labelled: bool
) -> Selection:
    """Take the columns that `spec` names, else those of the training data, else the likely ones."""
    known = trained or Coding()
    labels = _labels(rows, spec, kind, known, labelled)
    names = _inputs(rows, spec, kind, known, labels, labelled)
    verbatim = {rows.column(name) for name in spec.categorical or ()}
    verbatim |= {found for name in known.verbatim if (found := rows.find(name))}
    image = names[0] if rows.is_image(names[0]) else None
    texts = names * (kind != "tensors") + labels * (kind == "generation")
    numeric = form == "numbers" or (form == "sets" and len(labels) > 1)
    if form == "any" and trained:
        numeric = bool(trained.targets)
    elif form == "any":
        numeric = all(name not in verbatim and is_numeric(rows, name) for name in labels)
    if len(labels) > 1 and labelled and not numeric:
        raise DataError(f"Several labels, {labels}, need `objective: regression` or `multi_label`.")
    classes, targets = ([], labels) if numeric and labelled else (labels[:1], [])
    unused = (
        classes and not labelled and (spec.is_local or numeric or not is_typed(rows, labels[0]))
    )
    if kind == "generation" or unused or (form == "sets" and not targets):
        classes, targets = [], []
    features = [] if image or texts else names
    return Selection(names, labels, image, features, texts, classes, targets, verbatim)


def _inputs(
    rows: Rows, spec: DatasetSpec, kind: Kind, trained: Coding, labels: list[str], labelled: bool
) -> list[str]:
    label, ignored = next(iter(labels), None), {rows.column(name) for name in spec.ignore or ()}
    known = [column.name for column in trained.columns]
    inherited = [found for name in known if (found := rows.find(name))]
    has_all = bool(known) and len(inherited) == len(known)
    if spec.input is not None:
        names = [name for name in map(rows.column, _listed(spec.input)) if name not in ignored]
        if has_all and kind == "tensors" and sorted(names) == sorted(inherited):
            names = inherited
    elif has_all or (labelled and any(column.changes_values for column in trained.columns)):
        names = [rows.column(name) for name in known]
    else:
        others = [name for name in rows.names if name not in labels and name not in ignored]
        names = _likely_inputs(rows, spec, kind, label, others)
    if set(labels) & set(names) or not names:
        raise DataError(f"{spec} needs an input column other than its label, {label!r}.")
    if len(set(names)) < len(names):
        raise DataError(f"The `input` of {spec} names a column twice: {names}.")
    _check_count(rows, kind, names, label)
    return names


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def class_column(rows: Rows) -> str | None:
    """Return the column called label, else the only one that the Hub's metadata gives classes."""
    if (found := rows.find("label")) or b"huggingface" not in (rows.table.schema.metadata or {}):
        return found
    import datasets  # It takes seconds to load.

    features = datasets.Features.from_arrow_schema(rows.table.schema)
    classes = [name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    return classes[0] if len(classes) == 1 else None


def _labels(
    rows: Rows, spec: DatasetSpec, kind: Kind, trained: Coding, labelled: bool
) -> list[str]:
    if given := spec.label or [c.name for c in trained.targets if labelled or rows.find(c.name)]:
        return [rows.column(name) for name in _listed(given)]
    if kind == "generation":
        if trained.label and len(_listed(spec.input or [])) < 2:
            return [rows.column(trained.label)]  # or else the prompt would be taken for the answer
        found = None if spec.input else rows.find("prompt") and rows.find("completion")
    else:
        found = (trained.label and rows.find(trained.label)) or class_column(rows)
    if found or not labelled or kind == "generation":
        return [found] if found else []
    if rows.folder:
        raise DataError(f"{spec} has no classes. Put each class's images in a folder of its name.")
    return [rows.column(trained.label or "label")]


def _likely_inputs(
    rows: Rows, spec: DatasetSpec, kind: Kind, label: str | None, others: list[str]
) -> list[str]:
    if kind != "tensors":
        usual = "prompt" if kind == "generation" and label else "text"
        if named := [name for name in others if plain_name(name) == usual]:
            return named
    elif images := [name for name in others if rows.is_image(name)]:
        return images
    elif not spec.is_local and all(is_typed(rows, name) for name in others):
        return others
    found = survey(rows, label, others)
    if kind != "tensors":
        if not found.texts:
            raise DataError(f"Name the text column of {spec} with `input`: one of {others[:20]}.")
        return found.texts
    asked = {rows.column(name) for name in spec.categorical or ()}
    left_out = found.left_out | dict.fromkeys(found.texts, "is text, which needs a text model")
    for name in others:
        if name in left_out and name not in asked:
            notice(f"The column {name!r} of {spec} {left_out[name]}, and is no input.")
    return [name for name in others if name not in left_out or name in asked]


def _check_count(rows: Rows, kind: Kind, names: list[str], label: str | None) -> None:
    if any(rows.is_image(name) for name in names) and (len(names) > 1 or kind != "tensors"):
        need = "one image column" if kind == "tensors" else "text for a transformers model"
        raise DataError(f"{rows.origin} needs {need}, not {names}. Name it with `input`.")
    if kind == "text" and len(names) > 2:
        raise DataError(
            f"A text model reads one column or a pair, and {rows.origin} gives {names}. "
            "Name them with `input`."
        )
    if kind == "generation" and len(names) + bool(label) > 2:
        raise DataError(
            f"A language model reads a text, or a prompt and its completion, and {rows.origin} "
            f"gives {names}{f' and {label!r}' if label else ''}. Name them with `input`."
        )
