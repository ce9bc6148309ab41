"""Attributions by way of the explanation cache, or of a Hub repo that is laid out like it."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.benchmarks.explain.cache_key import Wanted, keyed_arguments, wanted_for
from tdahub.benchmarks.explain.cached_pass import (
    among,
    checked_blocks,
    place_for,
    read_pass,
    write_pass,
)
from tdahub.config import documents
from tdahub.errors import CacheError, HubError
from tdahub.hub.repo import Content, Repo, holds_all
from tdahub.hub.snapshots import Snapshot, pinned
from tdahub.hub.versions import Destination, Listing, publish
from tdahub.metrics.blocks import reblock
from tdahub.store.bundle import README
from tdahub.store.code_hash import Arguments, any_code_changes_itself, running
from tdahub.store.disk import scratch_folder
from tdahub.store.explanations import (
    BLOCK,
    CONFIG,
    Entry,
    Folder,
    cache_folder,
    most_bytes,
    storing,
)

_BLOCK_VALUES = 2**24
_ENTRIES_TO_COMPARE = 20
_CARD = """\
---
tags: [tdahub-explanations, training-data-attribution]
viewer: false
---

# Attributions for tdahub benchmarks

Each folder is one pass of one explainer, described by its `explanations_config.yaml`.
To score one without computing it, give the arguments that it was made with:

```python
result = bench.evaluate(explainer_cls, expl_kwargs, explanations_repo="{repo_id}")
```
"""


@dataclass(frozen=True)
class Caching:
    """Where attributions are kept or read. By default they are computed, and not kept."""

    cache_dir: Folder = None
    use_cached_expl: bool = False
    explanations_repo: str | None = None

    @property
    def reads(self) -> bool:
        return self.use_cached_expl or self.explanations_repo is not None

    @contextmanager
    def running(self, method: Method) -> Iterator[None]:
        """Keep the entries of `method` through what it changes itself as it runs."""
        caches = self != Caching()
        objects = Arguments(keyed_arguments(method)).objects if caches else []
        # A direct run may come between two that use the cache.
        code = method.cls if caches or any_code_changes_itself() else None
        with running(code), running(*objects, files=True):
            yield

    def blocks(self, attribution: Attribution, caveats: list[str]) -> Iterator[Tensor]:
        """Return the consecutive ``[B, N]`` blocks of one pass: computed, cached or published.

        What may set stored ones apart from computed ones is added to `caveats`.
        """
        if self == Caching():
            return attribution.blocks()
        wanted = wanted_for(attribution, caveats)
        if self.reads:
            return self._read(wanted)
        return write_pass(wanted, self.cache_dir, attribution, reuse=False)

    def _read(self, wanted: Wanted) -> Iterator[Tensor]:
        with storing():
            if self.explanations_repo is not None:
                yield from _published_pass(wanted, self.explanations_repo)
            else:
                yield from read_pass(wanted, self.cache_dir)


def explain(
    passes: Sequence[Attribution], cache_dir: Folder, destination: Destination | None = None
) -> Path:
    """Compute what the cache lacks, publish at any `destination`, and return the first entry."""
    # Whatever is refused, is so before any work: the arguments first, and then the repo.
    wanted = [wanted_for(attribution, []) for attribution in passes]
    repo = destination and _repo_for(destination)
    with Caching(cache_folder(cache_dir)).running(passes[0].method):
        for each, attribution in zip(wanted, passes, strict=True):
            for _ in write_pass(each, cache_dir, attribution, reuse=True):
                pass
    entries = [Entry(place_for(each, cache_dir)) for each in wanted]
    if destination and repo:
        try:
            with storing():
                _push_entries(repo, entries, destination.version)
        except HubError as error:
            raise HubError(
                f"{error}\nThe explanations are cached: the same call again only pushes them."
            ) from None
    return entries[0].path


def _repo_for(destination: Destination) -> Repo:
    """Return a repo that the token may write to, and that is empty or holds explanations."""
    repo, present = destination.open()
    if present and not _entry_names(present):
        raise HubError(
            f"{repo.id} holds other things than explanations, such as {min(present)!r}. "
            "Explanations need a repo of their own."
        )
    return repo


def _push_entries(repo: Repo, entries: list[Entry], version: str | None) -> str:
    """Add `entries` to the repo in one tagged commit, in place of earlier ones of their keys."""
    first = entries[0].path
    with scratch_folder(first.parent, f"push-{first.name}", f"pushing {first.name}") as scratch:
        copies = [_in_large_blocks(entry, scratch) for entry in entries]
        files: dict[str, Content] = {
            f"{copy.name}/{file.name}": file for copy in copies for file in sorted(copy.iterdir())
        }
        folders = tuple(f"{copy.name}/" for copy in copies)

        def obsolete(listing: Listing) -> list[str]:
            return [name for name in listing if name.startswith(folders) and name not in files]

        def is_same(commit: str, listing: Listing) -> bool:
            return holds_all(listing, files) and not obsolete(listing)

        has_card = README in repo.files(repo.resolve())
        card = {} if has_card else {README: _CARD.format(repo_id=repo.id).encode()}
        return publish(repo, {**files, **card}, version, is_same=is_same, obsolete=obsolete)


def _in_large_blocks(entry: Entry, folder: Path) -> Path:
    """Copy an entry in few files, whose bounds do not depend on the batch size."""
    copy = Entry.create(folder / entry.record.key.folder_name, entry.record)
    rows, columns = entry.record.shape
    size = math.ceil(_BLOCK_VALUES / columns)
    runs = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
    for run, block in zip(runs, reblock(entry.blocks(), runs), strict=True):
        copy.append(run.start, block)
    return copy.path


def _published_pass(wanted: Wanted, name: str) -> Iterator[Tensor]:
    """Return the blocks of the pass in the repo ``org/name[@version]``, downloading them once."""
    with pinned(name) as snapshot:
        name = wanted.record.key.folder_name
        if not _is_whole(Entry(snapshot.folder / name)):
            name = _entry_for(wanted, snapshot)
            _download(snapshot, name, *wanted.record.shape)
    return checked_blocks(wanted, Entry(snapshot.folder / name))


def _is_whole(entry: Entry) -> bool:
    with suppress(CacheError):
        return entry.exists and all(len(block) for block in entry.blocks())
    return False


def _entry_for(wanted: Wanted, snapshot: Snapshot) -> str:
    listing, key = snapshot.listing, wanted.record.key
    names = [
        name
        for name in _entry_names(listing)
        if listing[f"{name}/{CONFIG}"].size <= documents.MAX_BYTES
    ]
    if not names:
        raise HubError(
            f"{snapshot} holds no explanations. Benchmark.explain_and_push_to_hub adds some."
        )
    if key.folder_name in names:
        return key.folder_name
    # Folders are named by benchmark, then explainer: the nearest share the longest start.
    starts = (key.folder_name.rpartition("-")[0], key.name)
    spelt = {text: text.replace("_", "").lower() + "-" for text in (*names, *starts)}
    names.sort(key=lambda name: [not spelt[name].startswith(spelt[start]) for start in starts])
    snapshot.fetch(*(f"{name}/{CONFIG}" for name in names[:_ENTRIES_TO_COMPARE]))
    near = [Entry(snapshot.folder / name) for name in names[:_ENTRIES_TO_COMPARE]]
    return among(wanted, near, str(snapshot)).path.name


def _download(snapshot: Snapshot, entry: str, rows: int, columns: int) -> None:
    listing = snapshot.listing
    blocks = [
        name
        for name in listing
        if name.startswith(f"{entry}/") and BLOCK.fullmatch(name.removeprefix(f"{entry}/"))
    ]
    if len(blocks) > rows or sum(listing[n].size for n in blocks) > most_bytes(rows, columns):
        raise CacheError(f"{entry} in {snapshot} is too large to be {rows:,} × {columns:,} values.")
    snapshot.fetch(*blocks, f"{entry}/{CONFIG}")


def _entry_names(paths: Iterable[str]) -> list[str]:
    pattern = re.compile(rf"(\w[\w.-]*)/{re.escape(CONFIG)}", re.ASCII)
    return sorted(match[1] for path in paths if (match := pattern.fullmatch(path)))
