"""The paths in a card: fixed when the user's card is read, and taken out before it is stored."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tdahub.config.dataset import FILE_SUFFIXES, HUB_NAME, LOCAL_PREFIX, ROLES, SPELLING, is_path

Section = dict[str, Any]
# How a file spells its rows is no part of a benchmark: the hash of their content stands for it.
_SPELLING = {"input", "label", "ignore", "categorical", "standardize", "missing", "chat", *SPELLING}


def data_sections(card: Mapping[str, Any]) -> Iterator[tuple[str, Section]]:
    """Yield the key and content of every data set of a card, those in ``task_args`` last."""
    args = card.get("task_args")
    in_order = sorted(args.items(), key=lambda item: str(item[0])) if isinstance(args, dict) else []
    own = [(f"{role}_dataset", card.get(f"{role}_dataset")) for role in ROLES]
    for key, section in (*own, *((f"task_args.{key}", value) for key, value in in_order)):
        if isinstance(section, dict) and isinstance(section.get("source"), str | os.PathLike):
            yield key, section


def truth_files(card: Mapping[str, Any]) -> Iterator[tuple[str, Section]]:
    """Yield each key of ``task_args.truth`` that names a file or its address, and that section."""
    args = card.get("task_args")
    if isinstance(args, dict) and isinstance(truth := args.get("truth"), dict):
        for key in ("masks", "outcomes", "bank"):
            name = truth.get(key)
            if isinstance(name, str | os.PathLike | Mapping) and name != f"{LOCAL_PREFIX}{key}":
                yield key, truth


def anchored(card: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a copy of `card` in which paths, so far relative to `folder`, are absolute."""
    copy = _copied(card)
    for _, section in data_sections(copy):
        if _names_a_path(section):
            path = _absolute(section["source"], folder)
            section["source"] = str(split_folder(path, str(section.get("split", "train"))) or path)
    for key, truth in truth_files(copy):
        if not isinstance(truth[key], Mapping):
            truth[key] = str(_absolute(truth[key], folder))
    model = copy.get("model")
    args = model.get("args") if isinstance(model, dict) else None
    if isinstance(args, dict) and model.get("name") == "transformers":
        given = args.get("pretrained")
        if isinstance(given, os.PathLike) or (
            isinstance(given, str) and (is_spelt_as_path(given) or os.path.isdir(folder / given))
        ):
            args["pretrained"] = str(_absolute(given, folder))
    return copy


def without_paths(card: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `card` that names each local source after the first data set to use it."""
    copy, names = _copied(card), dict[str, str]()
    for key, section in data_sections(copy):
        if is_path(section["source"]):
            name = names.setdefault(section["source"], key.removesuffix("_dataset"))
            section.update(source=f"{LOCAL_PREFIX}{name}", split="train")
            for spelling in _SPELLING & section.keys():
                del section[spelling]
    for key, truth in truth_files(copy):
        truth[key] = f"{LOCAL_PREFIX}{key}"
    return copy


def is_spelt_as_path(name: str) -> bool:
    return name.startswith((".", "~")) or os.path.isabs(name)


def split_folder(folder: Path, split: str) -> Path | None:
    """Return the part of an image folder laid out as ``<split>/<class>/<image>``."""
    try:
        parts = {part.name.lower(): part for part in folder.iterdir() if part.is_dir()}
        # A class may be called train too, but that holds images and no folders.
        nested = "train" in parts and any(
            entry.is_dir() and not entry.name.startswith(".") for entry in parts["train"].iterdir()
        )
    except (OSError, ValueError):
        return None
    return parts.get(split.lower(), folder / split) if nested else None


def _names_a_path(section: Section) -> bool:
    source = section["source"]
    if not isinstance(source, str) or is_path(source.strip()):
        return True
    # data/rows.csv could be a name on the Hub, and is taken as one if it has a revision.
    is_file = Path(source.strip()).suffix.lower() in FILE_SUFFIXES and not section.get("revision")
    return is_file and bool(re.fullmatch(HUB_NAME, source.strip()))


def _absolute(path: str | os.PathLike[str], folder: Path) -> Path:
    return Path(os.path.abspath(folder / os.path.expanduser(os.fspath(path).strip())))


def _copied(value: Any) -> Any:
    """Copy each mapping, so that two which a YAML alias made one are changed once each."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return value
