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
from tdahub.config.dataset import SPELLING, DatasetSpec
from tdahub.config.documents import parse_yaml
from tdahub.config.local_paths import split_folder
from tdahub.data.files import read_local
from tdahub.data.images import is_grey
from tdahub.data.roles import likely_kind, likely_label, propose
from tdahub.data.rows import MissingValues, Rows
from tdahub.data.sources import read_sources
from tdahub.data.survey import Holds, is_measured, survey
from tdahub.data.table import Table
from tdahub.errors import ConfigError, DataError
from tdahub.objectives.resolving import require_suited, resolve_objective
from tdahub.scaffold.card_text import card_text, summary
from tdahub.scaffold.starting_points import image_transforms, recipe_for, task_named

_HELD_OUT = 0.2
_HELD_OUT_FOLDERS = ("test", "val", "valid", "validation")
# More would not be read, and could pass the limit on a card's size.
_MAX_LISTED = 200
_Section = dict[str, Any]


@dataclass(frozen=True)
class Wishes:
    """The arguments of ``tdahub init``. `keys` are those that are keys of a data set."""

    data: Path
    keys: _Section
    eval_data: Path | None
    held_out: float | None
    objective: str | None
    task: str | None
    pretrained: str | None
    card_id: str | None


def write_card(wishes: Wishes, out: Path) -> Card:
    """Write a commented card to `out`, which must not exist."""
    out = _absolute(out)
    if os.path.lexists(out):
        raise ConfigError(f"{out} exists already. Choose another file with --out, or delete it.")
    try:
        draft, about_rows = _draft(wishes, out.parent)
    except DataError as error:
        raise DataError(_as_options(str(error), wishes.keys)) from None
    text = card_text(draft, about_rows)
    card = load_card(parse_yaml(text, "The card"), folder=out.parent)
    task_for(card)
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write(text)
    for line in about_rows:
        notice(line)
    return card


def _as_options(message: str, keys: _Section) -> str:
    """Return a message that names the command's options in place of a card's keys."""
    message = message.replace("`header: true`", "--header")
    message = message.replace("`header: false`", "--no-header")
    pattern = rf"`({'|'.join([*keys, 'objective'])})(?::( [^`]+))?`"
    return re.sub(pattern, lambda key: f"--{key[1]}{key[2] or ''}", message)


def _draft(wishes: Wishes, folder: Path) -> tuple[_Section, list[str]]:
    """Return what the card is to say, with its data sets by role, and how the rows were read."""
    train, held = _paths(wishes)
    asked = resolve_objective(wishes.objective) if wishes.objective else None
    keys = {"source": str(train)} | {k: v for k, v in wishes.keys.items() if v not in (None, [])}
    spec = DatasetSpec.parse(keys, "An option")
    rows = read_local(spec)
    kind: Kind = "generation"
    label = likely_label(rows, spec, objective=asked.name if asked else None)
    if label is not None:
        spec = spec.model_copy(update={"label": label})
        kind = likely_kind(rows, spec)
    measured = label is not None and is_measured(rows, label, spec)
    usual = "generation" if label is None else "regression" if measured else "classification"
    objective = asked or resolve_objective(usual)
    require_suited(objective, generates=label is None)
    if objective.name == "tagging" or (kind == "text" and not spec.input and rows.find("choices")):
        raise ConfigError(
            "tdahub init writes no card for tagging or multiple choice. Write one whose model has "
            "head: token_classification or head: multiple_choice. To classify a text, name it "
            "with --input."
        )
    if measured and not asked:
        notice(
            "The labels are fractional or seldom repeat, so this is regression. If they are "
            "classes, list their column with --categorical."
        )
    task = task_named(wishes.task, objective)
    columns, left_out = _columns(rows, spec, kind)
    images = kind == "tensors" and any(map(rows.is_image, columns.get("input", ())))
    if wishes.pretrained and kind == "tensors" and not images:
        raise ConfigError(
            f"--pretrained is for text and images. Name the text of {train} with --input."
        )
    sections = _sections(keys if train.is_dir() else keys | columns, held, wishes.held_out)

    def read(*, grey: bool = False) -> dict[str, Table]:
        for section in sections.values() if images else ():
            section["transforms"] = image_transforms(grey, pretrained=bool(wishes.pretrained))
        specs = {role: DatasetSpec.parse(keys, "An option") for role, keys in sections.items()}
        found = read_sources(specs, kind, labels=objective.labels)
        return {role: table for role, (table, _) in found.items()}

    try:
        tables = read()
    except MissingValues:
        sections["train"].setdefault("missing", "fill")
        tables = read()
    if images and not wishes.pretrained and is_grey(tables["train"].inputs):
        tables = read(grey=True)
    for section in sections.values():
        section["source"] = _seen_from(folder, Path(section["source"]))
    pretrained = wishes.pretrained
    if pretrained and (model := _absolute(Path(pretrained))).is_dir():
        pretrained = _seen_from(folder, model)
    recipe = recipe_for(task, objective, tables["train"], pretrained)
    stem = Path(_absolute(wishes.data).name.removesuffix(".gz")).stem
    card_id = wishes.card_id or f"{_slug(stem)}_{task}"
    name = objective.name if asked or usual != "classification" else None
    card = {"id": card_id, "task": task, "objective": name, **recipe, **sections}
    return card, summary(tables["train"], len(tables["eval"]), name, left_out)


def _columns(rows: Rows, spec: DatasetSpec, kind: Kind) -> tuple[_Section, dict[str, str]]:
    """Return the card's keys that name columns, and why each of the others is left out."""
    spec = spec.model_copy(update={"chat": kind == "generation"})
    roles, asked = propose(rows, spec, kind), rows.columns(spec.categorical)
    holds = survey(rows, roles.inputs)
    if kind == "text" and Holds.NUMBERS in holds.values():
        raise DataError(f"--input mixes text and numbers, {roles.inputs}. A model reads one kind.")
    left_out = dict(roles.left_out)
    if kind == "tensors" and not spec.input:
        left_out |= {k: v for k, v in holds.items() if v is Holds.RARE_VALUES and k not in asked}
    keys: _Section = {"label": roles.labels[0]} if roles.labels else {}
    if spec.input or len(roles.inputs) <= _MAX_LISTED:
        keys["input"] = [name for name in roles.inputs if name not in left_out] or roles.inputs
    else:
        keys["ignore"] = [*(spec.ignore or ()), *list(left_out)[:_MAX_LISTED]]
    read = {*roles.read, *rows.columns(spec.ignore)}
    unread = {name: "is beside the input" for name in rows.names if name not in read}
    if kind == "generation":
        keys["chat"] = True
    return keys, unread | left_out if kind == "tensors" else unread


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


def _sections(train: _Section, held: Path | None, share: float | None) -> dict[str, _Section]:
    if held:
        spelling = {key: value for key, value in train.items() if key in SPELLING}
        return {"train": train, "eval": {"source": str(held), **spelling}}
    if not 0 < (share := _HELD_OUT if share is None else share) < 1:
        raise ConfigError(f"--held-out is a share between 0 and 1, such as 0.2, not {share:g}.")
    cut = round(1 - share, 9)
    held_out = {"source": train["source"], "part": {"start": cut}}
    return {"train": train | {"part": {"stop": cut}}, "eval": held_out}


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))


def _seen_from(folder: Path, path: Path) -> str:
    """Name `path` so that a card in `folder` still finds it once both are moved together."""
    return f"./{path.relative_to(folder).as_posix()}" if path.is_relative_to(folder) else str(path)


def _slug(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    return "_".join(re.findall("[a-z0-9]+", letters))[:48] or "data"
