"""Where a board is kept, and the board as it is there at one moment."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tdahub.errors import ConfigError, IntegrityError
from tdahub.leaderboard.folder import FolderPlace
from tdahub.leaderboard.formats import BOARD, SCORES, Accepted, Board, Ledger, Tree
from tdahub.leaderboard.hub import HubPlace

PathLike = str | os.PathLike[str]
# The two have the same methods. A place's `token` also loads its benchmarks from the Hub.
Place = FolderPlace | HubPlace


def open_place(location: PathLike, token: str | None) -> Place:
    if names_a_repo(location):
        return HubPlace(str(location), token)
    return FolderPlace(Path(location), token)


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
