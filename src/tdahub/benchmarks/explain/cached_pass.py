"""Finding a pass in the explanation cache, and putting one there."""

import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from torch import Tensor

from tdahub._progress import notice
from tdahub.errors import CacheError
from tdahub.store.explanation_key import Record
from tdahub.store.explanations import (
    UNFINISHED,
    Entry,
    Folder,
    cache_folder,
    entries_in,
    storing,
    writing,
)

Compute = Callable[[int], Iterator[Tensor]]  # the blocks of a pass, from a row on


def place_for(record: Record, cache_dir: Folder) -> Path:
    """Return the entry's folder. An entry as `cache_dir` has its run's other passes beside it."""
    given = Entry(cache_folder(cache_dir))
    if not given.exists:
        return given.path / record.key.folder_name
    if given.path.name == record.key.folder_name or given.record.key == record.key:
        return given.path.with_name(given.path.name.removesuffix(UNFINISHED))
    if not set(record.key.differing(given.record.key)) <= {"seed", "kind"}:
        raise miss(record, [given], "cache_dir")
    return given.path.with_name(record.key.folder_name)


def read_pass(record: Record, cache_dir: Folder) -> Iterator[Tensor]:
    entry = Entry(place_for(record, cache_dir))
    if entry.exists:
        return checked_blocks(record, entry)
    if (begun := _unfinished(entry.path)).exists:
        raise CacheError(
            f"The pass {entry.path.name} is unfinished, at row {begun.rows:,} of "
            f"{record.shape[0]:,}. Run Benchmark.explain again to resume it."
        )
    raise miss(record, entries_in(entry.path.parent), "the cache")


def checked_blocks(record: Record, entry: Entry) -> Iterator[Tensor]:
    """Return the blocks of `entry`, if it is the pass that `record` describes."""
    if (entry.record.key, entry.record.shape) != (record.key, record.shape):
        raise miss(record, [entry], entry.path.name)
    if (entry.record.source, entry.record.state) != (record.source, record.state):
        python = entry.record.python
        doubt = f", or only Python has ({python} then)" if python != record.python else ""
        warnings.warn(
            f"The source of {record.key.explainer} has changed since the entry {entry.path.name} "
            f"was made, in its code or a value that it reads{doubt}. The score is that of the "
            "earlier code; explain again to renew it.",
            stacklevel=2,
        )
    return entry.blocks()


def miss(record: Record, entries: list[Entry], where: str) -> CacheError:
    """Return the error for a pass that is not among `entries`, in terms of the nearest one."""
    start = (
        f"No explanations by {record.key.explainer} for this run of {record.benchmark} in {where}"
    )
    advice = "Use the same arguments, or compute them with Benchmark.explain."
    if not (entries := [entry for entry in entries if entry.readable]):
        return CacheError(f"{start}, which is empty. Compute them with Benchmark.explain.")

    def distance(entry: Entry) -> tuple[bool, bool, int]:
        parts = record.key.differing(entry.record.key)
        return "name" in parts, "explainer" in parts, len(parts)

    nearest = min(entries, key=distance)
    if record.contradicts(nearest.record):
        return _broken_group(record, nearest)
    differences = record.differences(nearest.record) or "its folder's name or its shape"
    return CacheError(
        f"{start}. The nearest entry, {nearest.path.name}, differs in {differences}. {advice}"
    )


def write_pass(
    record: Record, cache_dir: Folder, compute: Compute, *, reuse: bool
) -> Generator[Tensor, None, None]:
    """Yield a pass while storing it, going on from where an earlier attempt stopped.

    A finished entry stays until its successor is whole. With `reuse` it is not computed again,
    and rows that are stored already are not yielded.
    """
    done = Entry(place_for(record, cache_dir))
    with writing(done.path):
        with storing():
            current = reuse and _continues(done, record, {"source", "state"})
            if current and done.keep_intact_rows() == record.shape[0]:
                notice(f"{done.path.name} is cached already")
                return
            _check_group(record, done.path)
            work = _unfinished(done.path)
            if current and not work.exists:  # damaged from some row on
                done.move_to(work)
            if not _continues(work, record, {"source"}):
                work.clear()
                work = Entry.create(work.path, record)
            row, rows = work.keep_intact_rows(), record.shape[0]
            if work.record.state != record.state:
                work = Entry.create(work.path, _resumed_in_another_state(record) if row else record)
        if row:
            notice(f"Resuming {done.path.name} at row {row:,} of {rows:,}")
        if not reuse:
            yield from (work.read(*span) for span in work.spans())
        for block in compute(row) if row < rows else ():
            with storing():
                work.append(row, block)
            row += len(block)
            yield block
        with storing():
            work.move_to(done)


def _unfinished(entry: Path) -> Entry:
    return Entry(entry.with_name(entry.name + UNFINISHED))


def _continues(entry: Entry, record: Record, hashes: set[str]) -> bool:
    """Return whether `entry` is of this pass, and agrees with it in those `hashes` of the code."""
    if not entry.readable or entry.record.key != record.key:
        return False
    same = entry.record.model_dump(include=hashes) == record.model_dump(include=hashes)
    if not same:
        notice(
            f"The source of {record.key.explainer}, or a value that it reads, has changed since "
            f"{entry.path.name} was made, so it is computed anew."
        )
    return same


def _resumed_in_another_state(record: Record) -> Record:
    """The value may be a mere switch, so the finished rows are kept; but every reader is told."""
    warnings.warn(
        f"A global or class attribute that {record.key.explainer} reads has changed since its pass "
        "was interrupted. If that affects its attributions, explain once more to compute all anew.",
        stacklevel=2,
    )
    return record.model_copy(update={"state": "changed during the pass"})


def _check_group(record: Record, place: Path) -> None:
    for entry in entries_in(place.parent):
        of_group = entry.path.name.startswith(f"{record.key.name}-") and entry.readable
        if of_group and record.contradicts(entry.record):
            raise _broken_group(record, entry)


def _broken_group(record: Record, entry: Entry) -> CacheError:
    return CacheError(
        f"{record.benchmark} and {entry.record.benchmark} share the explanations_group "
        f"{record.key.name}, but the run and the entry {entry.path.name} differ in "
        f"{record.differences(entry.record)}. Give one of them another group; or, if the entry is "
        f"from an earlier build, run `tdahub cache remove {record.key.name}`."
    )
