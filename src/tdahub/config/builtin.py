"""The cards that ship with tdahub, and where their bundles are kept."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TypeVar

from tdahub.config import settings
from tdahub.config.documents import read_yaml, to_yaml

# A paper often comes after its benchmark, so these keys of a card are in no hash.
CREDIT_KEYS = frozenset({"authors", "citation"})
_PACKAGE = Path(__file__).resolve().parents[1]
_Id = TypeVar("_Id")


def cards_folder() -> Path:
    # A wheel holds the folder inside the package; a checkout holds it at its top level.
    folder = _PACKAGE / "benchmark_cards"
    return folder if folder.is_dir() else _PACKAGE.parents[1] / "benchmark_cards"


AUDITS = cards_folder() / "core" / "audits.json"


def builtin_cards() -> dict[str, Path]:
    """Return each built-in benchmark's name and card, in order of name."""
    return {path.stem: path for path in sorted(cards_folder().glob("*.yaml"))}


def builtin_suites() -> dict[str, list[str]]:
    """Return each suite's name and the names of its benchmarks."""
    return dict(read_yaml(cards_folder() / "core" / "suites.yaml"))


def expand_suites(ids: Iterable[_Id]) -> list[_Id | str]:
    """Return `ids` with each suite's name replaced by its benchmarks, and none twice."""
    suites = builtin_suites()
    members = (suites.get(each, [each]) if isinstance(each, str) else [each] for each in ids)
    return list(dict.fromkeys(chain.from_iterable(members)))


def builtin_folder(name: str, cache_dir: str | PathLike[str] | None = None) -> Path:
    """Return where a built-in benchmark is kept. Each edition of its card has its own place."""
    card = read_yaml(builtin_cards()[name])
    recipe = {key: value for key, value in card.items() if key not in CREDIT_KEYS}
    edition = hashlib.sha256(to_yaml(recipe).encode()).hexdigest()[:12]
    return Path(cache_dir or settings.home()).expanduser() / "benchmarks" / edition / name
