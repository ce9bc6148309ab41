"""Where a board is kept, and the board as it is there at one moment."""

import math
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from tdahub.errors import ConfigError, IntegrityError
from tdahub.hub.pulls import Pull
from tdahub.hub.repo import Content
from tdahub.leaderboard.formats import BOARD, SCORES, Accepted, Board, Document, Ledger

PathLike = str | os.PathLike[str]
_Document = TypeVar("_Document", bound=Document)


class Tree(ABC):
    """The files of the board, or of a pull request, at one `revision`."""

    revision: str
    sizes: dict[str, int]

    @abstractmethod
    def sha256(self, name: str) -> str: ...

    @abstractmethod
    def fetch(self, name: str, target: Path) -> None:
        """Copy a file to `target`, where nobody else can change it."""

    def url(self, name: str) -> str | None:
        """Return where a browser gets a file, if that is the same from everywhere."""
        return None

    def read(self, name: str, kind: type[_Document]) -> _Document:
        if self.sizes[name] > kind.MAX_BYTES:
            raise IntegrityError(
                f"{name} has {self.sizes[name]:,} bytes, over the limit of {kind.MAX_BYTES:,}."
            )
        with tempfile.TemporaryDirectory(prefix="tdahub-") as scratch:
            self.fetch(name, Path(scratch, "file"))
            return kind.from_bytes(Path(scratch, "file").read_bytes(), name)


@dataclass(frozen=True)
class Proposal:
    """A pull request at one commit, and the paths that it adds, changes or deletes."""

    tree: Tree
    changed: Collection[str]


class Place(ABC):
    """A folder and a Hub repo differ in these few operations alone."""

    name: str
    folder: Path | None = None  # None on the Hub
    files_a_commit = math.inf  # at which a commit should take no more entries

    @abstractmethod
    def prepare(self, private: bool | None = None) -> None:
        """Make the place if it is missing, and check the right to write there."""

    def check_may_close(self) -> None:  # noqa: B027
        """Refuse a reviewer who could change the board, but not answer its pull requests."""

    @abstractmethod
    def is_private(self) -> bool: ...

    @abstractmethod
    def user(self) -> str:
        """Return who the author of a pull request from here would be."""

    @abstractmethod
    def head(self) -> Tree: ...

    @abstractmethod
    def commit(
        self, add: Mapping[str, Content], message: str, parent: Tree, delete: Collection[str] = ()
    ) -> None:
        """Change the board, or raise `Conflict` if it has changed since `parent`."""

    @abstractmethod
    def propose(self, add: Mapping[str, Content], title: str, text: str) -> Pull: ...

    @abstractmethod
    def pulls(self) -> list[Pull]:
        """Return the open pull requests, the oldest first."""

    @abstractmethod
    def revision_of(self, pull: Pull) -> str: ...

    @abstractmethod
    def proposal(self, pull: Pull, revision: str) -> Proposal: ...

    @abstractmethod
    def close(self, pull: Pull, text: str) -> None:
        """Answer a pull request. One that is already closed stays as it is."""


def names_a_repo(location: PathLike) -> bool:
    """``org/name`` is on the Hub unless it exists here, or reads as a file or a sealed folder."""
    return (
        isinstance(location, str)
        and location.count("/") == 1
        and not location.startswith(("/", ".", "~"))
        and not location.endswith(("/", ".safetensors"))
        and not Path(location).exists()
        and not (location.endswith(".sealed") and Path(location).parent.is_dir())
    )


@dataclass(frozen=True)
class BoardState:
    tree: Tree
    board: Board
    ledger: Ledger

    @cached_property
    def folders(self) -> set[str]:
        """The entry folders that hold any file."""
        paths = (name.split("/") for name in self.tree.sizes)
        return {"/".join(path[:2]) for path in paths if path[0] == "entries" and len(path) > 2}

    @cached_property
    def entries(self) -> dict[str, Accepted]:
        """The reviewed entries, but for those whose folder a maintainer has deleted."""
        return {key: entry for key, entry in self.ledger.entries.items() if key in self.folders}

    @cached_property
    def intact(self) -> dict[str, Accepted]:
        """The entries whose attributions are still those that were reviewed."""
        return {key: entry for key, entry in self.entries.items() if self._is_intact(key, entry)}

    def _is_intact(self, folder: str, entry: Accepted) -> bool:
        submission, pins = entry.submission, self.board.pins
        return folder == submission.folder and all(
            bench_id in pins
            and pins[bench_id].fingerprint == part.fingerprint
            and submission.file(bench_id) in self.tree.sizes
            and self.tree.sha256(submission.file(bench_id)) == part.sha256
            for bench_id, part in submission.attributions.items()
        )

    @property
    def withheld(self) -> list[str]:
        """The folders that were written outside review, as by a merge, and so have no score."""
        return sorted(self.folders - self.intact.keys())


def read_state(place: Place) -> BoardState:
    tree = place.head()
    if BOARD not in tree.sizes:
        raise ConfigError(
            f"{place.name} is not a leaderboard: it has no {BOARD}. Check the name, or make one "
            "with `tdahub leaderboard init`."
        )
    board = tree.read(BOARD, Board)
    ledger = tree.read(SCORES, Ledger) if SCORES in tree.sizes else Ledger(board=board.key)
    if ledger.board != board.key:
        raise IntegrityError(
            f"The benchmarks in {BOARD} of {place.name} are not those that its scores are for. "
            "Restore the file. Other benchmarks, versions or queries need a new board."
        )
    return BoardState(tree, board, ledger)
