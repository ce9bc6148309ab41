"""Writing safely: whole files or none, locks between processes, and room on the disk."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tdahub._progress import notice

MAX_BYTES = 64 * 2**30


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield part
        with part.open("rb+") as file:
            os.fsync(file.fileno())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def leftovers(folder: Path) -> list[Path]:
    """Return the scratch files, ours and those of safetensors, that killed writes left behind."""
    return [*folder.rglob(".*.part"), *folder.rglob(".tmp??????")]


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_path(path) as part:
        part.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


@contextmanager
def exclusive(path: Path, doing: str, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock `path`. If another process is `doing` that, say so and wait, or `Timeout`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise
        notice(f"Waiting for another process that is {doing}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def scratch_folder(parent: Path, name: str, doing: str) -> Iterator[Path]:
    """Yield an empty hidden folder. What a killed process left in it goes at the next use."""
    folder = parent / f".{name}"
    with exclusive(parent / ".locks" / folder.name, doing):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def check_room(folder: Path, size: int) -> None:
    """Raise now the `OSError` that writing `size` bytes in `folder` would end in."""
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {size:,} bytes in {folder}, which has {free:,} free")
