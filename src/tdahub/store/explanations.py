"""The explanation cache: a folder of entries, each one pass of one explainer.

An entry is ``explanations_config.yaml`` and blocks named ``<first row>-<end row>-<hash>``. The
hash covers the block's values, its place and the entry's key, so a block proves itself. A pass
grows in ``<entry>.unfinished`` and moves in when it is whole.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout
from torch import Tensor

from tdahub.config import settings
from tdahub.config.documents import read_yaml, to_yaml
from tdahub.errors import CacheError, ConfigError, IntegrityError
from tdahub.store.disk import exclusive, leftovers, write_text
from tdahub.store.explanation_key import FORMAT_VERSION, Record
from tdahub.store.manifest import NewerFormat, format_version
from tdahub.store.tensors import hash_tensors, load_tensors, save_tensors

CONFIG = "explanations_config.yaml"
UNFINISHED = ".unfinished"
BLOCK = re.compile(r"(\d{7})-(\d{7})-[0-9a-f]{32}\.safetensors")
Folder = str | os.PathLike[str] | None


@dataclass
class Entry:
    path: Path

    @classmethod
    def create(cls, path: Path, record: Record) -> "Entry":
        write_text(path / CONFIG, to_yaml(record.model_dump(mode="json")))
        return cls(path)

    @property
    def exists(self) -> bool:
        return (self.path / CONFIG).is_file()

    @cached_property
    def record(self) -> Record:
        try:
            document = read_yaml(self.path / CONFIG)
            format_version(document, FORMAT_VERSION, f"The entry {self.path.name}")
            return Record.parse(document, CONFIG)
        except NewerFormat as error:
            raise CacheError(str(error)) from None
        except (ConfigError, IntegrityError) as error:
            raise self._damaged(f"its {CONFIG} cannot be read") from error

    @property
    def readable(self) -> bool:
        with suppress(CacheError):
            return self.exists and bool(self.record)
        return False

    def spans(self) -> list[tuple[int, int, Path]]:
        """Return the first row, the end row and the file of each block, up to the first gap."""
        spans, row = [], 0
        for path in sorted(self.path.glob("*.safetensors")):
            if (match := BLOCK.fullmatch(path.name)) and int(match[1]) == row < int(match[2]):
                spans.append((row, row := int(match[2]), path))
        return spans

    @property
    def rows(self) -> int:
        return max((stop for _, stop, _ in self.spans()), default=0)

    def describe(self, **changes: list[Any]) -> None:
        """Record what has become known of the pass while it runs."""
        if (record := self.record.model_copy(update=changes)) != self.record:
            self.record = record
            self.create(self.path, record)

    def append(self, start: int, block: Tensor) -> None:
        save_tensors(self.path / self._block_name(start, block), {"attributions": block})

    def read(self, start: int, stop: int, path: Path) -> Tensor:
        block = None
        with suppress(IntegrityError, FileNotFoundError):
            if path.stat().st_size <= most_bytes(stop - start, self.record.shape[1]):
                block = load_tensors(path).get("attributions")
        if (
            block is None
            or block.shape != (stop - start, self.record.shape[1])
            or block.dtype not in (torch.float32, torch.float64)
            or self._block_name(start, block) != path.name
            or not block.isfinite().all()
        ):
            raise self._damaged(f"rows {start} to {stop} are not what was written")
        return block

    def blocks(self) -> Iterator[Tensor]:
        """Yield the whole pass as ``[B, N]`` blocks, each one checked as it is read."""
        if self.rows != self.record.shape[0]:
            raise self._damaged(f"it holds {self.rows:,} of {self.record.shape[0]:,} rows")
        return (self.read(*span) for span in self.spans())

    def keep_intact_rows(self) -> int:
        """Drop everything from the first damaged block on, and return the rows that are left."""
        kept = set()
        with suppress(CacheError):
            for span in self.spans():
                self.read(*span)
                kept.add(span[2])
        for path in set(self._block_files()) - kept:
            path.unlink()
        return self.rows

    def clear(self) -> None:
        """Delete the entry. Whatever else a user keeps in its folder stays."""
        for path in [*self._block_files(), self.path / CONFIG]:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def move_to(self, other: "Entry") -> None:
        other.clear()
        if not other.path.exists():  # in one step, so that no interruption splits a whole pass
            self.path.rename(other.path)
            return
        for path in [*self._block_files(), self.path / CONFIG]:
            path.replace(other.path / path.name)
        self.clear()

    def names(self) -> set[str]:
        """Return what a user may call this entry."""
        owners = {self.record.key.name, self.record.benchmark} if self.readable else set()
        return {self.path.name, *owners}

    def summary(self) -> tuple[str, str, str]:
        """Return its state, its size and its run, in words."""
        size = f"{sum(file.stat().st_size for *_, file in self.spans()) / 1e6:,.1f} MB"
        if not self.readable:
            return "unreadable", size, ""
        key, (rows, _) = self.record.key, self.record.shape
        run = {"pass": key.kind, "split": key.split, "max_eval_n": key.max_eval_n}
        run |= {"eval_seed": key.eval_seed, "seed": key.seed}
        words = [f"{name}={value}" for name, value in run.items() if value not in (None, "queries")]
        words += [f"{self.record.expl_kwargs!r:.120}"] if self.record.expl_kwargs else []
        state = "complete" if self.rows == rows else f"{self.rows}/{rows} rows"
        return state, size, " ".join(words)

    def remove(self) -> None:
        try:
            with writing(self.path, wait=False), storing():
                self.clear()
        except Timeout:
            raise CacheError(f"{self.path.name} is being written. Remove it later.") from None

    def _block_files(self) -> list[Path]:
        """Return the blocks, and the scratch files of writes that were killed."""
        scratch = (path for path in leftovers(self.path) if path.parent == self.path)
        return [*(p for p in self.path.glob("*") if BLOCK.fullmatch(p.name)), *scratch]

    def _block_name(self, start: int, block: Tensor) -> str:
        digest = hash_tensors({f"{self.record.key.digest}/{start}": block})
        return f"{start:07}-{start + len(block):07}-{digest[:32]}.safetensors"

    def _damaged(self, how: str) -> CacheError:
        return CacheError(
            f"The cache entry {self.path.name} is damaged: {how}. "
            "Run Benchmark.explain again to mend it."
        )


def most_bytes(rows: int, columns: int) -> int:
    """Return the limit on blocks of that many values: float64, and a header for every row."""
    return rows * (8 * columns + 1024)


def cache_folder(cache_dir: Folder) -> Path:
    return (
        Path(cache_dir).expanduser().absolute() if cache_dir else settings.home() / "explanations"
    )


def entries_in(cache_dir: Folder) -> list[Entry]:
    """Return the entries of a cache, unfinished ones too; or the entry that `cache_dir` is."""
    folder = cache_folder(cache_dir)
    if Entry(folder).exists:
        return [Entry(folder)]
    return [Entry(config.parent) for config in sorted(folder.glob(f"*/{CONFIG}"))]


@contextmanager
def writing(entry: Path, *, wait: bool = True) -> Iterator[None]:
    """Be the only writer of an entry. Readers need no lock, as they check every block."""
    name = entry.name.removesuffix(UNFINISHED)
    with ExitStack() as held:
        with storing():
            lock = entry.parent / ".locks" / name
            held.enter_context(exclusive(lock, f"computing {name}", wait=wait))
        yield


@contextmanager
def storing() -> Iterator[None]:
    """Report a full disk, or a folder that may not be read or written, as a fault of the cache."""
    try:
        yield
    except Timeout:
        raise
    except OSError as error:
        raise CacheError(
            f"Cannot use the explanation cache: {error}. Make room, or choose another cache_dir; "
            "the same call then resumes at the last block."
        ) from error
