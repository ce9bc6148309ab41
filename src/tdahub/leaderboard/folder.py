"""A board in a folder. Pull requests are numbered folders in its inbox, owned by their authors."""

import errno
import math
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from tdahub.errors import ConfigError
from tdahub.hub.repo import Content
from tdahub.hub.transport import Conflict
from tdahub.leaderboard.formats import BOARD, SCORES, Pull, Rejection, Tree
from tdahub.store.disk import atomic_path, write_text
from tdahub.store.manifest import hash_file, hash_json

_INBOX, _ANSWERS, _REQUEST = "inbox", "answers", "request.txt"
# A commit happens when this folder appears. Its files count from then on, and then move in.
_LANDING = ".landing"
_CHUNK = 2**24


class FolderTree(Tree):
    def __init__(
        self, paths: Mapping[str, Path], found: dict[str, os.stat_result], revision: str
    ) -> None:
        self._paths, self._found, self.revision = paths, found, revision
        self.sizes = {name: status.st_size for name, status in found.items()}

    def sha256(self, name: str) -> str:
        return _hash_once(self._paths[name], _identity(self._found[name]))

    def fetch(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A pipe that took the file's place must not block, nor a file that grew be copied.
            with open(self._paths[name], "rb", opener=_without_blocking) as source:
                # On Windows, ctime means one thing for a path and another for an open file.
                if _identity(os.fstat(source.fileno()))[:3] == _identity(self._found[name])[:3]:
                    with target.open("wb") as copy:
                        for start in range(0, self.sizes[name], _CHUNK):
                            copy.write(source.read(min(_CHUNK, self.sizes[name] - start)))
                    return
        except FileNotFoundError:
            pass
        raise Conflict(f"{self._paths[name]} changed while it was being read. Try again.")


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))  # Windows has no pipes in folders


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=2**16)
def _hash_once(path: Path, identity: tuple[int, ...]) -> str:
    return hash_file(path)


def _walk(root: Path, folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield all but the folders under `folder`, following no link."""
    for path in sorted(folder.rglob("*")):
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR((status := path.lstat()).st_mode):
                yield path.relative_to(root).as_posix(), status


def _owner(path: Path) -> str:
    try:
        return path.owner()
    except (KeyError, NotImplementedError):  # an account with no name; on Windows, all are 0
        return f"user {path.stat().st_uid}"


def _write(root: Path, files: Mapping[str, Content]) -> None:
    for name, content in files.items():
        with atomic_path(root / name) as part:
            if isinstance(content, bytes):
                part.write_bytes(content)
            else:
                shutil.copyfile(content, part)


class FolderPlace:
    files_a_commit = math.inf  # at which a commit should take no more entries

    def __init__(self, folder: Path, token: str | None) -> None:
        self.name, self.folder, self.token = str(folder), folder.expanduser().absolute(), token

    def prepare(self, private: bool | None = None) -> None:
        """Make the place if it is missing, and check the right to write there."""
        if private:
            raise ConfigError(f"{self.name} is a folder, whose permissions say who may read it.")
        (self.folder / _INBOX).mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            self._finish_commit()

    def is_private(self) -> bool:
        return False

    def user(self) -> str:
        """Return who the author of a pull request from here would be."""
        with tempfile.TemporaryDirectory(prefix=".", dir=self.folder / _INBOX) as mine:
            return _owner(Path(mine))

    def head(self) -> Tree:
        # The revision first: a commit that lands during the listing then makes ours a Conflict.
        revision = self._revision()
        paths = self._documents()
        found = {name: path.stat() for name, path in paths.items()}
        for root in (self.folder, self.folder / _LANDING):
            for name, status in _walk(root, root / "entries"):
                paths[name], found[name] = root / name, status
        plain = {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}
        return FolderTree(paths, plain, revision)

    def _documents(self) -> dict[str, Path]:
        roots = self.folder, self.folder / _LANDING
        paths = (root / name for name in (BOARD, SCORES) for root in roots)
        return {path.name: path for path in paths if path.is_file()}

    def _revision(self) -> str:
        return hash_json([hash_file(path) for path in self._documents().values()])

    def commit(
        self, add: Mapping[str, Content], message: str, *, parent: str, delete: Collection[str] = ()
    ) -> None:
        """Change the board, or raise `Conflict` if its revision is no longer `parent`."""
        with FileLock(self.folder / ".lock"):
            self._finish_commit()
            if self._revision() != parent:
                raise Conflict(f"{self.name} has changed in the meantime. Try again.")
            for target in (self.folder / name for name in add):  # so that all can move in
                target.parent.mkdir(parents=True, exist_ok=True)
                if target.is_dir():
                    raise IsADirectoryError(errno.EISDIR, "Is a directory", str(target))
            draft = self.folder / ".draft"
            shutil.rmtree(draft, ignore_errors=True)
            _write(draft, add)
            draft.rename(self.folder / _LANDING)
            self._finish_commit()
            for name in delete:
                (self.folder / name).unlink(missing_ok=True)

    def _finish_commit(self) -> None:
        landing = self.folder / _LANDING
        for name, _ in _walk(landing, landing):
            (landing / name).replace(self.folder / name)
        shutil.rmtree(landing, ignore_errors=True)

    def propose(self, add: Mapping[str, Content], title: str, text: str) -> Pull:
        draft = self.folder / _INBOX / f".{uuid.uuid4().hex}"
        try:
            _write(draft, {**add, _REQUEST: f"{title}\n\n{text}\n".encode()})
            for path in (draft, *draft.rglob("*")):  # for the reviewer, whatever the umask
                path.chmod(0o755 if path.is_dir() else 0o644)
            while True:
                target = draft.with_name(str(max(self._numbers(), default=0) + 1))
                try:
                    draft.rename(target)
                    return self._pull(int(target.name))
                except OSError:
                    if not target.exists():
                        raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _numbers(self) -> list[int]:
        paths = [*self.folder.glob(f"{_INBOX}/*"), *self.folder.glob(f"{_ANSWERS}/*")]
        return sorted({int(path.stem) for path in paths if re.fullmatch(r"[1-9]\d*", path.stem)})

    def _inbox(self, number: int) -> Path:
        return self.folder / _INBOX / str(number)

    def _answer(self, number: int) -> Path:
        return self.folder / _ANSWERS / f"{number}.txt"

    def _pull(self, number: int) -> Pull:
        return Pull(number, _owner(self._inbox(number)), str(self._inbox(number)))

    def pulls(self) -> list[Pull]:
        """Return the open pull requests, the oldest first."""
        # A link would have the owner of whatever it points to.
        return [
            self._pull(number)
            for number in self._numbers()
            if (path := self._inbox(number)).is_dir()
            and not (path.is_symlink() or self._answer(number).exists())
        ]

    def revision_of(self, pull: Pull) -> str:
        root = self._inbox(pull.number)
        return hash_json({name: _identity(status) for name, status in _walk(root, root)})

    def proposal(self, pull: Pull, revision: str) -> Tree:
        root = self._inbox(pull.number)
        found = {name: status for name, status in _walk(root, root) if name != _REQUEST}
        if self._answer(pull.number).exists() or self.revision_of(pull) != revision:
            raise Conflict(f"{root} changed while it was being read. Try again.")
        for name, status in found.items():
            if not stat.S_ISREG(status.st_mode):
                raise Rejection(f"{name} is a link or a special file. Submit plain files.")
        tree = FolderTree({name: root / name for name in found}, found, revision)
        tree.changed = list(found)
        return tree

    def close(self, pull: Pull, text: str) -> None:
        """Answer a pull request. One that is already closed stays as it is."""
        if not self._answer(pull.number).exists():
            write_text(self._answer(pull.number), text + "\n")
        # The request stays, and keeps its number taken. Another user's files may have to as well.
        shutil.rmtree(self._inbox(pull.number) / "entries", ignore_errors=True)
