"""A pass in the explanation cache: where it is, and how it is read and written."""

from collections.abc import Generator, Iterator
from pathlib import Path

from torch import Tensor

from tdahub._progress import notice
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.benchmarks.explain.cache_key import Wanted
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


def place_for(wanted: Wanted, cache_dir: Folder) -> Path:
    """Return the entry's folder. An entry as `cache_dir` has its run's other passes beside it."""
    key, given = wanted.record.key, Entry(cache_folder(cache_dir))
    if not given.exists:
        return given.path / key.folder_name
    if given.path.name == key.folder_name or wanted.may_be(given):
        return given.path.with_name(given.path.name.removesuffix(UNFINISHED))
    if not set(key.differing(given.record.key)) <= {"seed", "kind", *wanted.excused(given)}:
        raise _miss(wanted.record, [given], "cache_dir")
    return given.path.with_name(key.folder_name)


def read_pass(wanted: Wanted, cache_dir: Folder) -> Iterator[Tensor]:
    entry = Entry(place_for(wanted, cache_dir))
    if not entry.exists:
        if (begun := _unfinished(entry.path)).exists:
            raise CacheError(
                f"The pass {entry.path.name} is unfinished, at row {begun.rows:,} of "
                f"{wanted.record.shape[0]:,}. Run Benchmark.explain again to resume it."
            )
        entry = among(wanted, entries_in(entry.path.parent), "the cache")
    return checked_blocks(wanted, entry)


def checked_blocks(wanted: Wanted, entry: Entry) -> Iterator[Tensor]:
    if not wanted.may_be(entry):
        raise _miss(wanted.record, [entry], entry.path.name)
    return wanted.take(entry).blocks()


def among(wanted: Wanted, entries: list[Entry], where: str) -> Entry:
    """Return the one of `entries` that may be the wanted pass."""
    whole = [each for each in entries if each.readable and each.path.suffix != UNFINISHED]
    found = [entry for entry in whole if wanted.may_be(entry)]
    if len(found) > 1:
        raise CacheError(
            f"Each of {', '.join(entry.path.name for entry in found)} in {where} may be this "
            "run. Give the right one's folder as cache_dir, or run Benchmark.explain again."
        )
    if not found:
        raise _miss(wanted.record, entries, where)
    return found[0]


def _miss(record: Record, entries: list[Entry], where: str) -> CacheError:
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
    wanted: Wanted, cache_dir: Folder, attribution: Attribution, *, reuse: bool
) -> Generator[Tensor, None, None]:
    """Yield a pass while storing it, going on from where an earlier attempt stopped.

    A finished entry stays until its successor is whole. With `reuse` it is not computed again,
    and rows that are stored already are not yielded.
    """
    with storing():
        record, done = wanted.record, Entry(place_for(wanted, cache_dir))
    with writing(done.path):
        with storing():
            current = reuse and _continues(done, record)
            if current and done.keep_intact_rows() == record.shape[0]:
                notice(f"{done.path.name} is cached already")
                wanted.take(done)
                return
            _check_group(record, done.path)
            work = _unfinished(done.path)
            if current and not work.exists:  # damaged from some row on
                done.move_to(work)
            if not _continues(work, record):
                work.clear()
            row, rows = work.keep_intact_rows(), record.shape[0]
            earlier = wanted.take(work).record if row else record
            sizes = sorted({*earlier.batch_sizes, *(record.batch_sizes if row < rows else [])})
            kept = {"batch_sizes": sizes, "doubts": earlier.doubts}
            work = Entry.create(work.path, record.model_copy(update=kept))
        if row:
            notice(f"Resuming {done.path.name} at row {row:,} of {rows:,}")
        if not reuse:
            yield from (work.read(*span) for span in work.spans())
        for block in attribution.blocks(row) if row < rows else ():
            caveats = list(dict.fromkeys([*earlier.doubts, *attribution.caveats]))
            sizes = [] if attribution.ignores_batch_size else sizes
            with storing():
                work.describe(doubts=caveats, batch_sizes=sizes)
                work.append(row, block)
            row += len(block)
            yield block
        with storing():
            work.move_to(done)


def _unfinished(entry: Path) -> Entry:
    return Entry(entry.with_name(entry.name + UNFINISHED))


def _continues(entry: Entry, record: Record) -> bool:
    """Return whether `entry` is of this pass, and of the same code."""
    if not entry.readable or entry.record.key != record.key:
        return False
    # Code that is as it was given can do better than an entry that it made once it had changed.
    same = entry.record.source == record.source and entry.record.carried <= record.carried
    if not same:
        notice(
            f"{entry.path.name} is not of the present code of {record.key.explainer} and the "
            "values that it reads, so it is computed anew."
        )
    return same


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
