"""Sealed truth for a reviewer: in a folder, or in a private repo."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tdahub.config import settings
from tdahub.errors import ConfigError, HubError, IntegrityError
from tdahub.leaderboard.formats import Pin, Tree
from tdahub.leaderboard.hub import HubPlace
from tdahub.leaderboard.place import PathLike, names_a_repo
from tdahub.store.disk import write_text
from tdahub.store.manifest import hash_file

_Truth = TypeVar("_Truth")


def push_sealed(sealed_dir: PathLike, repo_id: str, *, token: str | None = None) -> list[str]:
    """Copy the truth in `sealed_dir` to the private `repo_id` for review; return its hashes.

    The secret seed stays behind. One repo can hold the truth of many benchmarks. `token` is the
    Hub's, by default that of your login.
    """
    folder = Path(sealed_dir).expanduser()
    paths = [*folder.glob("*.safetensors"), *folder.glob("*.sealed/*.safetensors")]
    files = {path.name: path for path in paths if re.fullmatch("[0-9a-f]{64}", path.stem)}
    if not files:
        raise ConfigError(
            f"{folder} holds no sealed truth. Give the folder <id>.sealed that the build wrote."
        )
    for path in files.values():
        if hash_file(path) != path.stem:
            raise IntegrityError(f"{path} does not match its hash. Restore it from a copy.")
    place = HubPlace(repo_id, token)
    place.prepare(private=True)
    place.commit(files, "Add sealed truth", parent=place.resolve())
    return sorted(path.stem for path in files.values())


def private_folder() -> Path:
    """Return where a keeper's machine holds what must stay off the board."""
    folder = settings.home() / "reviews"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def remember_sealed(pin: Pin, bundle: Path) -> None:
    """Let review on this machine find the sealed truth that a build has left beside its bundle."""
    if pin.seal and (folder := Path(f"{bundle}.sealed")).is_dir():
        write_text(_note_of(pin), str(folder))


def _note_of(pin: Pin) -> Path:
    return private_folder() / f"{pin.seal}.txt"


def find_sealed(
    pin: Pin, read: Callable[[Path], _Truth], sources: Sequence[PathLike], token: str | None
) -> _Truth:
    """Return the sealed truth of `pin`, `read` from a folder: the first of `sources` with it."""
    if not sources and _note_of(pin).is_file():
        sources = [Path(_note_of(pin).read_text(encoding="utf-8"))]
    elif not sources and pin.copied_from:
        sources = [Path(f"{pin.copied_from}.sealed")]
    name, faults = f"{pin.seal}.safetensors", []
    for source in sources:
        try:
            if not names_a_repo(source):
                path = Path(source).expanduser()
                return read(path.parent if path.is_file() else path)
            with _holding(HubPlace(str(source), token), name).copy_of(name) as path:
                return read(path.parent)
        except IntegrityError as error:
            faults.append(f"\n  {error}")
    raise IntegrityError(
        f"{pin.id} is ranked by its sealed truth, so nothing is reviewed without it. Name its "
        f"folder or private repo with --sealed.{''.join(faults)}"
    )


def _holding(place: HubPlace, name: str) -> Tree:
    tree = place.head()
    if name not in tree.sizes:
        raise IntegrityError(f"{place.name} does not hold {name}.")
    if not place.is_private():
        raise HubError(
            f"{place.name} is public, so anyone can fit the truth in it. Build the benchmark with "
            "new sealed subsets, and keep those private."
        )
    return tree
