"""Make an entry, check it as review will, and propose it."""

import json
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tdahub._progress import notice
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.evaluate.evaluation import REFUSALS, warm_up_autograd
from tdahub.benchmarks.explain.attribution import passes_of
from tdahub.config import settings
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.hub.repo import Content
from tdahub.leaderboard.pinning import find_pin, load_pinned
from tdahub.leaderboard.review.inspection import check_name
from tdahub.leaderboard.review.matrices import blocks_of, explained, write_matrix
from tdahub.leaderboard.review.scoring import Judge
from tdahub.leaderboard.storage.base import PathLike, Place
from tdahub.leaderboard.storage.formats import ENTRY, Board, Description, Part, Pin, Submission
from tdahub.leaderboard.storage.state import read_state
from tdahub.leaderboard.submit.describing import measured
from tdahub.store.manifest import hash_file
from tdahub.training.plan import Workers

_UNKNOWN = "0" * 64
_Cost = Mapping[str, float | None]  # the fields of a Part that are in seconds


@dataclass(frozen=True)
class Receipt:
    """A pull request that awaits review, and its `scores` against the public truth."""

    pull: int
    url: str
    scores: dict[str, float]
    size: int  # bytes


@dataclass(frozen=True)
class Source:
    """An explainer and the benchmarks to run it on (None: all), or matrices by benchmark."""

    method: Method | None
    benchmarks: Sequence[PathLike] | None
    attributions: Mapping[PathLike, Any] | None
    seed: int
    device: str | torch.device
    user: UserObjects
    workers: Workers


def submit(
    place: Place,
    source: Source,
    said: Mapping[str, Any],
    seconds: float | Mapping[PathLike, float] | None,
    token: str | None,
) -> Receipt:
    """`said` is the description; what it leaves None is measured where that is possible."""
    state = read_state(place)
    board = state.board
    wanted = source.attributions or dict.fromkeys(source.benchmarks or board.pins)
    given = _by_id(board, wanted, token)
    if isinstance(seconds, Mapping):
        costs = _by_id(board, seconds, token)
    else:
        costs = dict.fromkeys(given, seconds)
    pins = [pin for pin in board.benchmarks if pin.id in given]
    judges = [
        Judge(pin, *load_pinned(place, pin, token, source.device, source.user, source.workers))
        for pin in pins
    ]
    benches = [judge.bench for judge in judges]
    fields = measured(source.method, source.seed, benches) if source.method else {}
    fields |= {key: value for key, value in said.items() if value is not None}
    # Before hours of explaining, all that can be refused without them.
    blanks = {pin.id: _part(pin, _UNKNOWN, {"seconds": costs.get(pin.id)}) for pin in pins}
    draft = _entry(fields, blanks)
    check_name(draft, place.user(), state.entries)
    finished: dict[str, Path] = {}
    with _scratch(finished if source.method else {}) as scratch:
        parts, scores, refusals = {}, {}, []
        for judge in judges:
            pin, path = judge.pin, Path(scratch, draft.file(judge.pin.id))
            try:
                took, trained = _write(path, judge, source, given[pin.id])
                scores[pin.id] = judge.score(blocks_of(pin, path)).public.value
            except (*REFUSALS, MetricError) as error:
                if not (source.method and isinstance(error, REFUSALS)):
                    raise MetricError(f"{pin.id}: {error}") from None
                refusals.append(f"{pin.id} is left out: {error}")
                continue
            if trained and said["models_trained"] is None:
                fields["models_trained"] = max(trained, fields["models_trained"] or 0)
            cost = took if costs.get(pin.id) is None else {"seconds": costs[pin.id]}
            parts[pin.id] = _part(pin, hash_file(path), cost)
            finished[pin.id] = path
        if not parts:
            raise ExplainerError("There is nothing to submit. " + "\n".join(refusals))
        for refusal in refusals:
            notice(refusal)
        entry = _entry(fields, parts)
        if (held := state.intact.get(entry.folder)) and held.submission == entry:
            finished.clear()
            raise ConfigError(f"{entry.name!r} is already on the board, exactly as given.")
        paths = {draft.file(bench_id): path for bench_id, path in finished.items()}
        files: dict[str, Content] = {**paths, f"{entry.folder}/{ENTRY}": entry.to_bytes()}
        pull = place.propose(files, f"Submit {entry.folder}", _pull_text(entry))
        size = sum(path.stat().st_size for path in paths.values())
    return Receipt(pull.number, pull.url, scores, size)


@contextmanager
def _scratch(finished: Mapping[str, Path]) -> Iterator[Path]:
    """Yield a folder, which outlives a failure if it then holds `finished` attributions."""
    root = settings.home() / "submissions"
    root.mkdir(parents=True, exist_ok=True)
    folder, keep = Path(tempfile.mkdtemp(dir=root)), False
    try:
        yield folder
    except BaseException:
        if keep := bool(finished):
            options = (f"--attributions {shlex.quote(f'{i}={p}')}" for i, p in finished.items())
            notice(f"The finished attributions are kept. In place of -e, give: {' '.join(options)}")
        raise
    finally:
        if not keep:
            shutil.rmtree(folder)


def _by_id(board: Board, values: Mapping[Any, Any], token: str | None) -> dict[str, Any]:
    found = {find_pin(board, name, token).id: value for name, value in values.items()}
    if len(found) < len(values):
        raise ConfigError(f"Two of {', '.join(map(str, values))} are the same benchmark.")
    return found


def _write(path: Path, judge: Judge, source: Source, given: Any) -> tuple[_Cost, int]:
    """Write the attributions, and return an explainer's cost and its trainer's models."""
    if source.method is None:
        write_matrix(path, judge.pin, blocks_of(judge.pin, given))
        return {}, 0
    warm_up_autograd()
    start, method = time.perf_counter(), replace(source.method, warms_up=True)
    passes = passes_of(judge.bench, method, judge.queries, source.seed)
    write_matrix(path, judge.pin, explained(judge.pin, passes))
    seconds, setup = time.perf_counter() - start, sum(each.warm_up.seconds for each in passes)
    cost = {"seconds": round(seconds, 4), "setup_seconds": round(setup, 4) or None}
    return cost, passes[0].models_trained


def _part(pin: Pin, sha256: str, cost: _Cost) -> Part:
    fields = {"fingerprint": pin.fingerprint, "sha256": sha256, **cost}
    return Part.parse(fields, f"The cost on {pin.id}")


def _entry(fields: Mapping[str, Any], parts: Mapping[str, Part]) -> Submission:
    entry = Submission.parse({**fields, "attributions": parts}, "The entry's description")
    if (size := len(entry.to_bytes())) > entry.MAX_BYTES:
        raise ConfigError(
            f"The entry's description has {size:,} bytes, over the limit of {entry.MAX_BYTES:,}. "
            "Shorten it, and give a link to the rest."
        )
    return entry


def _pull_text(entry: Submission) -> str:
    said = {key: getattr(entry, key) for key in Description.model_fields}
    said["seconds"] = {bench_id: part.seconds for bench_id, part in entry.attributions.items()}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in said.items()]
    return "\n".join([*lines, "Please do not merge: tdahub leaderboard review scores and adds it."])
