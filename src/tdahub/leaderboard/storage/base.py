"""Where a board is kept. A folder and a Hub repo differ in these few operations alone."""

import math
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tdahub.errors import IntegrityError
from tdahub.hub.pulls import Pull
from tdahub.hub.repo import Content
from tdahub.leaderboard.storage.formats import Document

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
