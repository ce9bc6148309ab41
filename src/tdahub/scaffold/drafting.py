"""A first card for a user's data, which is read in full to be sure that the card works."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdahub._progress import notice
from tdahub.benchmarks.core.registry import task_for
from tdahub.config.card import Card, Kind, load_card
from tdahub.config.dataset import DatasetSpec
from tdahub.config.documents import parse_yaml
from tdahub.config.local_paths import split_folder
from tdahub.data.images.decoding import is_grey
from tdahub.data.sources.decoding import Decoded
from tdahub.data.sources.files import read_local
from tdahub.data.sources.reading import read_sources
from tdahub.data.table import Labels
from tdahub.data.tabular.text_columns import MissingValues
from tdahub.errors import ConfigError, DataError
from tdahub.objectives.resolving import require_suited, resolve_objective
from tdahub.scaffold.card_text import Draft, card_text
from tdahub.scaffold.guessing import Columns, Guess, guess
from tdahub.scaffold.starting_points import (
    PRETRAINED_TRANSFORMS,
    image_transforms,
    recipe_for,
    task_named,
)

_HELD_OUT = 0.2
_HELD_OUT_FOLDERS = ("test", "val", "valid", "validation")
# More would not be read, and could pass the limit on a card's size.
_MAX_LISTED = 200
_KINDS: dict[str, Kind] = {"text": "text", "chat": "generation"}


@dataclass(frozen=True)
class Wishes(Columns):
    """The arguments of ``tdahub init``."""

    data: Path
    eval_data: Path | None
    held_out: float | None
    header: bool | None
    missing: str | None
    objective: str | None
    task: str | None
    pretrained: str | None
    card_id: str | None


def write_card(wishes: Wishes, out: Path) -> Card:
    """Write a commented card to `out`, which must not exist."""
    out = _absolute(out)
    if os.path.lexists(out):
        raise ConfigError(f"{out} exists already. Choose another file with --out, or delete it.")
    draft = _draft(wishes, out.parent)
    text = card_text(draft)
    card = load_card(parse_yaml(text, "The card"), folder=out.parent)
    task_for(card)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}.") from error
    for line in (*draft.summary(), *draft.remarks()):
        notice(line)
    return card


def _draft(wishes: Wishes, folder: Path) -> Draft:
    train, held = _paths(wishes)
    asked = resolve_objective(wishes.objective) if wishes.objective else None
    rows = read_local(train, wishes.header, every_column=not (wishes.inputs or wishes.ignore))
    if rows.doubt:
        raise DataError(rows.doubt)
    found = guess(rows, wishes, regression=asked is not None and asked.labels == "numbers")
    is_chat = found.form == "chat"
    usual = "generation" if is_chat else "regression" if found.measured else "classification"
    objective = asked or resolve_objective(usual)
    require_suited(objective, generates=is_chat)
    if not wishes.inputs and rows.find("choices") in found.left_out:
        raise ConfigError(
            "tdahub init writes no card for multiple choice. Write one whose model has "
            "head: multiple_choice or, to leave the choices out, name the text with --input."
        )
    if objective.name == "tagging":
        raise ConfigError(
            "tdahub init writes no card for tagging. Write one whose model has "
            "head: token_classification, and whose data names its words and tags."
        )
    if found.measured and not asked:
        notice(
            "The labels are fractional or seldom repeat, so this is regression. If they are "
            "classes, list their column with --categorical."
        )
    task = task_named(wishes.task, objective)
    if wishes.pretrained and found.form == "table":
        raise ConfigError(
            f"--pretrained is for text and images. Name the text of {train} with --input."
        )
    sections = _sections(wishes, found, train, held)
    try:
        tables = _read(sections, found, objective.labels)
    except MissingValues:
        sections["train"].setdefault("missing", "fill")
        tables = _read(sections, found, objective.labels)
    if found.form == "images" and not wishes.pretrained and is_grey(tables["train"].inputs):
        for section in sections.values():
            section["transforms"] = image_transforms(grey=True)
        tables = _read(sections, found, objective.labels)
    names = tables["train"].coding.classes or ()
    if not asked and len(names) > 10 and all(map(str.isdecimal, names)):
        notice("If the labels are measurements and no classes, give --objective regression.")
    for section in sections.values():
        section["source"] = _seen_from(folder, Path(section["source"]))
    pretrained = wishes.pretrained
    if pretrained and (model := _absolute(Path(pretrained))).is_dir():
        pretrained = _seen_from(folder, model)
    recipe = recipe_for(task, objective, tables["train"], pretrained)
    stem = Path(_absolute(wishes.data).name.removesuffix(".gz")).stem
    card_id = wishes.card_id or f"{_slug(stem)}_{task}"
    name = objective.name if asked or usual != "classification" else None
    return Draft(card_id, task, name, recipe, sections, found, tables["train"], len(tables["eval"]))


def _paths(wishes: Wishes) -> tuple[Path, Path | None]:
    """Return the training data and, if there is any, separate held-out data."""
    data, held = _absolute(wishes.data), wishes.eval_data and _absolute(wishes.eval_data)
    train = split_folder(data, "train") or data
    if held is None and wishes.held_out is None:
        parts = (split_folder(data, name) for name in _HELD_OUT_FOLDERS)
        held = next((part for part in parts if part and part.is_dir()), None)
    if held and wishes.held_out is not None:
        raise ConfigError("--held-out cuts a part from one file. Leave it out, or --eval.")
    if held == train:
        raise ConfigError("--eval names the training data. Leave it out to hold out a part.")
    return train, held


def _sections(
    wishes: Wishes, found: Guess, train: Path, held: Path | None
) -> dict[str, dict[str, Any]]:
    first: dict[str, Any] = {"source": str(train)}
    second: dict[str, Any] = {"source": str(held or train)}
    if not train.is_dir():
        if found.label:
            first["label"] = found.label
        if wishes.inputs or len(found.inputs) <= _MAX_LISTED:
            first["input"] = found.inputs
        elif ignore := wishes.ignore + list(found.left_out)[:_MAX_LISTED]:
            first["ignore"] = ignore
    if wishes.categorical:
        first["categorical"] = wishes.categorical
    if wishes.missing:
        first["missing"] = wishes.missing
    for key, value in (("decimal", wishes.decimal), ("header", wishes.header)):
        if value is not None:
            first[key] = second[key] = value
    if not held:
        share = _HELD_OUT if wishes.held_out is None else wishes.held_out
        if not 0 < share < 1:
            raise ConfigError(f"--held-out is a share between 0 and 1, such as 0.2, not {share:g}.")
        cut = round(1 - share, 9)
        first["part"], second["part"] = {"stop": cut}, {"start": cut}
    if found.form == "images":
        steps = PRETRAINED_TRANSFORMS if wishes.pretrained else image_transforms(grey=False)
        first["transforms"] = second["transforms"] = steps
    return {"train": first, "eval": second}


def _read(sections: dict[str, dict[str, Any]], found: Guess, labels: Labels) -> dict[str, Decoded]:
    specs = {role: DatasetSpec.parse(section, "An option") for role, section in sections.items()}
    sources = read_sources(specs, _KINDS.get(found.form, "tensors"), labels=labels)
    return {role: table for role, (table, _) in sources.items() if isinstance(table, Decoded)}


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))


def _seen_from(folder: Path, path: Path) -> str:
    """Name `path` so that a card in `folder` still finds it once both are moved together."""
    return f"./{path.relative_to(folder).as_posix()}" if path.is_relative_to(folder) else str(path)


def _slug(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    return "_".join(re.findall("[a-z0-9]+", letters))[:48] or "data"
