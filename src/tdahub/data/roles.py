"""Which columns are a model's inputs and its label, where the user does not say.

Cards, ``tdahub init`` and tables in Python all ask here. Text is never left out or joined by a
guess: a column of text that has no certain role stops the reading.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from tdahub._progress import notice
from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data.coding import Coding
from tdahub.data.rows import Rows, plain_name
from tdahub.data.signature import Signature
from tdahub.data.survey import (
    CHAT_NAMES,
    TEXT_NAME,
    Holds,
    counts,
    has_classes,
    holds_messages,
    is_id,
    is_measured,
    is_sentences,
    sample,
    survey,
)
from tdahub.errors import DataError

LABELS = ("labels", "label", "target", "y")
# Less certain, and so only for a card that the user will read.
LIKELY_LABELS = (*LABELS, "outcome", "class", "species", "sentiment", "diagnosis", "survived")
# What a conversation has beside its turns, by the name that it has there.
CHAT_EXTRAS = {
    "system": ("system", "system prompt"),
    "tools": ("tools", "functions"),
    "variables": ("chat template kwargs",),
}
_PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("input", "context")  # of an instruction, in Alpaca's form and in Dolly's
_ANSWERS = ("completion", "response", "output", "answer", "target")
# The input columns of rows of lists, and the names of their label.
_LISTS = {
    "choices": (("question", "choices"), ("label", "answer")),
    "words": (("tokens",), ("tags", "ner_tags", "labels", "label")),
}
# These are text even where their cells are short or alike.
_TEXTS = {*_PROMPTS, *_CONTEXTS, *CHAT_EXTRAS["system"]}
_USUAL = {*LIKELY_LABELS, *CHAT_NAMES, *_TEXTS, *_ANSWERS, "tokens"}
# Categories that say where a row comes from, and not what it asks.
_NOTES = ("category", "source", "split", "subset", "dataset")


class Roles(NamedTuple):
    """Columns as the source spells them. For generation, the last of them all is the answer.

    If `chat`, they make a conversation, with its `extras`. `left_out` are those that were
    surveyed and are no input.
    """

    inputs: list[str]
    labels: list[str]
    chat: bool = False
    extras: Mapping[str, str] = {}
    left_out: Mapping[str, Holds] = {}

    @property
    def read(self) -> list[str]:
        return [*self.inputs, *self.labels, *self.extras.values()]


def is_usual_name(name: str) -> bool:
    return plain_name(name) in _USUAL or bool(TEXT_NAME.fullmatch(plain_name(name)))


def propose(
    rows: Rows,
    spec: DatasetSpec,
    kind: Kind,
    trained: Coding | None = None,
    *,
    labelled: bool = True,
    templated: bool = False,
) -> Roles:
    """Take the columns that `spec` names, else those of the training data, else the usual ones.

    Rows that are not `labelled` need no label. A `templated` model has a chat template.
    """
    known, ignored = trained or Coding(), rows.columns(spec.ignore)
    inputs = _named_inputs(rows, spec, kind, known, ignored, labelled)
    free = [name for name in rows.names if name not in ignored and name not in known.unread]
    if kind == "generation":
        roles = _to_generate(rows, spec, known, inputs, free, templated)
    elif kind in _LISTS:
        usual, names = _LISTS[kind]
        label = spec.label or known.label or rows.find(*names) or names[0]
        roles = Roles(inputs or rows.columns(usual), rows.columns(label)[:1])
    else:
        labels = _labels(rows, spec, known, labelled)
        roles = Roles(inputs, labels) if inputs else _likely_inputs(rows, spec, kind, labels, free)
    _check(rows, spec, kind, roles)
    is_unclear = not spec.input or (kind == "generation" and len(inputs) > 1 and not roles.labels)
    # A bundle of format 1 reads the columns that it was built on.
    if kind != "tensors" and is_unclear and known.format_version > 1:
        _refuse_unread_text(rows, roles, [name for name in free if name not in roles.read])
    return roles


def _named_inputs(
    rows: Rows, spec: DatasetSpec, kind: Kind, trained: Coding, ignored: list[str], labelled: bool
) -> list[str]:
    known = [column.name for column in trained.columns]
    inherited = [found for name in known if (found := rows.find(name))]
    named = [name for name in rows.columns(spec.input) if name not in ignored]
    if len(inherited) == len(known) and kind == "tensors" and sorted(named) == sorted(inherited):
        return inherited  # in the training data's order
    if spec.input:
        return named
    is_coded = labelled and any(column.changes_values for column in trained.columns)
    return rows.columns(known) if is_coded or len(inherited) == len(known) else []


def _labels(rows: Rows, spec: DatasetSpec, trained: Coding, labelled: bool) -> list[str]:
    if named := spec.label or [c.name for c in trained.targets if labelled or rows.find(c.name)]:
        return rows.columns(named)
    found = (trained.label and rows.find(trained.label)) or class_column(rows)
    if found or not labelled:
        return rows.columns(found)
    if rows.names == ["image"]:
        raise DataError(f"{spec} has no classes. Put each class's images in a folder of its name.")
    return rows.columns(trained.label or "label")


def class_column(rows: Rows) -> str | None:
    """Return the column called label, else the only one that the Hub's metadata gives classes."""
    if (found := rows.find("label")) or b"huggingface" not in (rows.table.schema.metadata or {}):
        return found
    import datasets  # It takes seconds to load.

    features = datasets.Features.from_arrow_schema(rows.table.schema)
    classes = [name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    return classes[0] if len(classes) == 1 else None


def _likely_inputs(
    rows: Rows, spec: DatasetSpec, kind: Kind, labels: list[str], free: list[str]
) -> Roles:
    others = [name for name in free if name not in labels]
    if kind == "tensors" and (images := [name for name in others if rows.is_image(name)]):
        return Roles(images, labels)
    if kind == "tensors" and not spec.is_local and all(map(rows.is_typed, others)):
        return Roles(others, labels)
    holds = survey(rows, others, next(iter(labels), None))
    if kind == "tensors":
        features = (Holds.NUMBERS, Holds.CATEGORIES, Holds.RARE_VALUES)
        asked = rows.columns(spec.categorical)
        inputs = [name for name in others if holds[name] in features or name in asked]
    elif (text := rows.find("text")) in others:
        inputs = [str(text)]
    else:
        # Short texts, such as names to classify, look like ids.
        inputs = _holding(holds, Holds.TEXT) or _holding(holds, Holds.NAMES)
    taken = set(inputs)
    return Roles(inputs, labels, left_out={k: v for k, v in holds.items() if k not in taken})


def _to_generate(
    rows: Rows,
    spec: DatasetSpec,
    trained: Coding,
    inputs: list[str],
    free: list[str],
    templated: bool,
) -> Roles:
    labels = rows.columns(spec.label)
    if not inputs:
        inputs, labels = _usual_exchange(rows, free, labels) or _only_text(rows, free, labels)
    elif not labels and trained.label:
        found = rows.find(trained.label)
        is_pair = not found and len(rows.columns(spec.input)) == 2
        labels = [] if is_pair or found in inputs else [rows.column(trained.label)]
    elif not labels and not trained.columns and len(inputs) > 1:
        labels = _first(rows, _ANSWERS, set(free) - set(inputs))
    if _chats(rows, inputs + labels):
        chat = trained.format_version > 1
    elif trained.columns:
        chat = trained.chat
    elif spec.chat is None:
        chat = templated and not spec.input and bool(labels) and rows.find("instruction") in inputs
    else:
        chat = spec.chat
    extras = {key: _first(rows, names, free) for key, names in CHAT_EXTRAS.items() if chat}
    return Roles(inputs, labels, chat, {key: found[0] for key, found in extras.items() if found})


def _usual_exchange(
    rows: Rows, free: Collection[str], labels: list[str]
) -> tuple[list[str], list[str]] | None:
    """Return the inputs and labels of a form that is known by its columns."""
    free = [name for name in free if name not in labels]
    chats = _chats(rows, free)
    if named := _first(rows, CHAT_NAMES, chats):
        return named, labels
    prompt, answer = _first(rows, _PROMPTS, free), labels or _first(rows, _ANSWERS, free)
    if not (prompt and answer):
        return (chats, labels) if len(chats) == 1 else None
    if prompt == [rows.find("instruction")]:
        prompt = _first(rows, CHAT_EXTRAS["system"], free) + prompt + _first(rows, _CONTEXTS, free)
    return prompt, answer


def _only_text(rows: Rows, free: list[str], labels: list[str]) -> tuple[list[str], list[str]]:
    holds = survey(rows, [name for name in free if name not in labels])
    strings = _holding(holds, Holds.TEXT, Holds.NAMES, Holds.RARE_VALUES, Holds.CATEGORIES)
    named = [name for name in strings if TEXT_NAME.fullmatch(plain_name(name))]
    if len(found := _first(rows, ["text"], holds) or named or strings) != 1:
        raise DataError(
            f"Which of {rows.names!r:.200} in {rows.origin} does the model read, and which is its "
            "answer? Name the prompt's columns with `input`, and the answer with `label`. For a "
            "file with one text on each line, give `separator: none`."
        )
    return found, labels


def _refuse_unread_text(rows: Rows, roles: Roles, unread: list[str]) -> None:
    for name in unread:
        # Only a column that is named after the label, such as label_text, may spell it out.
        label = next((x for x in roles.labels if plain_name(x) in plain_name(name)), None)
        holds = survey(rows, [name], label)[name]
        is_text = holds in (Holds.TEXT, Holds.NAMES, Holds.RARE_VALUES, Holds.LISTS)
        is_text |= holds is Holds.CATEGORIES and plain_name(name) not in _NOTES
        is_text |= plain_name(name) in _TEXTS and holds is not Holds.NOTHING
        if is_text and not _repeats(sample(rows, name), name, roles.inputs + roles.labels):
            raise DataError(
                f"The model would read {roles.read} of {rows.origin}, and not the text in "
                f"{name!r}. Name the columns to read with `input` and `label`, or list {name!r} "
                "under `ignore`. In Python, join it to the input or remove it."
            )


def _repeats(rows: Rows, name: str, read: list[str]) -> bool:
    """Say whether a column's text is a copy of a column or a turn that is read, or of all."""
    chats = [holds_messages(rows, each) for each in read]
    columns = [[json.dumps(cell).strip('"') for cell in rows.values(x)] for x in (name, *read)]
    return all(
        cell == "[]"
        or any(
            cell in part if chat else cell == part for part, chat in zip(parts, chats, strict=True)
        )
        or (len(parts) > 1 and all(part in cell for part in parts))
        for cell, *parts in zip(*columns, strict=True)
    )


def _check(rows: Rows, spec: DatasetSpec, kind: Kind, roles: Roles) -> None:
    names, labels = roles.inputs, roles.labels
    if set(labels) & set(names) or not names:
        reasons = "".join(f" {k!r} {v}." for k, v in list(roles.left_out.items())[:10])
        raise DataError(
            f"{spec} needs an input column other than its label, {labels}.{reasons} Name one "
            "with `input`."
        )
    if len(set(names)) < len(names):
        raise DataError(f"The `input` of {spec} names a column twice: {names}.")
    if any(map(rows.is_image, names)) and (len(names) > 1 or kind != "tensors"):
        need = "one image column" if kind == "tensors" else "text for a transformers model"
        raise DataError(f"{rows.origin} needs {need}, not {names}. Name it with `input`.")
    if len(names) > {"text": 2, "words": 1}.get(kind, len(names)):
        need = "one column or a pair" if kind == "text" else "one column of words"
        raise DataError(f"The model reads {need}, and {spec} gives {names}. Name it with `input`.")
    if roles.chat and not labels and not holds_messages(rows, names[-1]) and len(names) == 1:
        raise DataError(
            f"A chat needs a prompt and an answer. Name the answer of {spec} as `label`."
        )
    if kind == "generation" and (len(labels) > 1 or (len(names) > 2 and not labels)):
        raise DataError(f"Which column of {spec} is the answer? Name it, and no other, as `label`.")
    if spec.chat and kind != "generation":
        raise DataError(f"`chat` is for a language model. Remove it from {spec}.")


def likely_label(rows: Rows, spec: DatasetSpec, objective: str | None) -> str | None:
    """Guess the label for a card that the user will read. Rows for a language model have none."""
    ignored, inputs = rows.columns(spec.ignore), rows.columns(spec.input)
    free = [name for name in rows.names if name not in ignored and name not in inputs]
    labels = rows.columns(spec.label)
    if objective == "generation" or (not labels and _chats(rows, inputs or free)):
        return None
    labels = labels or _first(rows, [class_column(rows) or "label", *LIKELY_LABELS], free)
    exchange = _usual_exchange(rows, inputs or free, labels or _first(rows, _ANSWERS, free))
    if exchange and not objective:  # Few different answers are classes, unless to an instruction.
        (answer,) = survey(rows, exchange[1]).values()
        is_instruction = rows.find("instruction") and plain_name(exchange[1][0]) in _ANSWERS
        if is_instruction or answer in (Holds.TEXT, Holds.NAMES, Holds.LISTS):
            return None
    if labels or not free or rows.names == ["image"]:
        return (labels or _labels(rows, spec, Coding(), labelled=True))[0]
    able, last = [name for name in free if has_classes(rows, name)], free[-1]
    regression, is_number = objective == "regression", survey(rows, [last])[last] is Holds.NUMBERS
    if is_number and (regression or is_measured(rows, last, spec)):
        # Beside measurements, a few ages or doses are no classes.
        able = [name for name in able if not regression and counts(rows, name, spec)] or [last]
    if len(able) == 1 or (last in able and not rows.gaps(last).any()):
        notice(f"The label is taken to be {able[-1]!r:.200}. If it is another, give --label.")
        return able[-1]
    raise DataError(
        f"Which column of {rows.origin} is the label? Name it with --label. "
        + (f"These have few values: {able[:20]}." if able else f"There are {rows.names[:20]}.")
    )


def likely_kind(rows: Rows, spec: DatasetSpec) -> Kind:
    """Say whether a classifier for `spec` reads text. A name beside features is none."""
    others = rows.columns(spec.label) + rows.columns(spec.ignore) + rows.columns(spec.categorical)
    names = [name for name in rows.columns(spec.input) or rows.names if name not in others]
    holds = survey(rows, names, others[0])
    if spec.categorical or _holding(holds, Holds.NUMBERS, Holds.CATEGORIES):
        is_text = any(is_sentences(rows, name) for name in _holding(holds, Holds.TEXT))
    else:
        is_text = bool(_holding(holds, Holds.TEXT, Holds.NAMES))
    return "text" if is_text and not _holding(holds, Holds.IMAGES) else "tensors"


def _chats(rows: Rows, names: Iterable[str]) -> list[str]:
    return [name for name in names if holds_messages(rows, name)]


def _first(rows: Rows, names: Iterable[str], among: Collection[str]) -> list[str]:
    return [found for name in names if (found := rows.find(name)) and found in among][:1]


def _holding(holds: Mapping[str, Holds], *kinds: Holds) -> list[str]:
    return [name for name, kind in holds.items() if kind in kinds]


class ModelArguments(NamedTuple):
    """Columns of numbers, and how they reach a user's model: by name, alone, or as one vector."""

    names: list[Any]
    form: Literal["named", "single", "stacked"]


def label_among(names: Collection[Any], origin: str) -> Any:
    """Return the label's column of a table in Python."""
    known = {plain_name(str(name)): name for name in names}
    if found := [known[label] for label in LABELS if label in known]:
        return found[0]
    remedy = "Rename it to 'label', or pass (inputs, labels)."
    if "input_ids" in names:
        remedy = "A row is a dict with 'labels': to generate, its ids with −100 before the answer."
    raise DataError(f"{origin} has no column of labels among {list(names)!r:.200}. {remedy}")


def arguments_for(
    model: Signature, ranks: Mapping[Any, int], origin: str, whole: bool
) -> ModelArguments:
    """Choose among columns by their cells' numbers of axes. A `whole` table has no ids."""
    named = [key for key in ranks if model.names is None or key in model.names]
    alone = named == model.positional[:1] != ["input_ids"]
    # Among the columns x, y and z, the first is not what forward(self, x) means.
    by_chance = alone and len(ranks) > 1 and not any(ranks.values()) and not model.takes_ids
    if named and set(model.required) <= set(named) and not by_chance:
        return ModelArguments(named, "single" if alone else "named")
    # A baseline's model may be an empty module, which names nothing.
    if model.takes_dict or ("input_ids" in ranks and not model.positional):
        return ModelArguments(list(ranks), "named")
    if len(model.required) > 1:
        raise DataError(
            f"The model takes {', '.join(model.required)}, and {origin} has {list(ranks)!r:.200}. "
            "Name the columns as the model names its arguments."
        )
    if len(arrays := [key for key in ranks if ranks[key]]) > 1:
        raise DataError(
            f"Which of {arrays!r:.200} in {origin} is the model's input? Choose it, as in "
            "(table[column], table[label])."
        )
    if arrays:
        return ModelArguments(arrays, "single")
    return ModelArguments([key for key in ranks if whole or not is_id(str(key))], "stacked")
