"""Make an entry, check it as review will, and propose it."""

import inspect
import json
import os
import platform
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import torch

from tdahub._progress import notice
from tdahub._version import __version__
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described, qualified_name
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.evaluate.comparing import REFUSALS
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
from tdahub.store.manifest import hash_file

_UNKNOWN = "0" * 64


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
    judges = [
        Judge(pin, *load_pinned(place, pin, token, source.device, source.user))
        for pin in _pins(board, given)
    ]
    fields = _measured(source.method, judges) if source.method else {"versions": {}}
    fields |= {key: value for key, value in said.items() if value is not None}
    # Before hours of explaining, all that can be refused without them.
    draft = _entry(fields, {j.pin.id: _part(j.pin, _UNKNOWN, costs.get(j.pin.id)) for j in judges})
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
            cost = costs.get(pin.id)
            parts[pin.id] = _part(pin, hash_file(path), took if cost is None else cost)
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


def _pins(board: Board, ids: Mapping[str, Any]) -> list[Pin]:
    return [pin for pin in board.benchmarks if pin.id in ids]


def _by_id(board: Board, values: Mapping[Any, Any], token: str | None) -> dict[str, Any]:
    found = {find_pin(board, name, token).id: value for name, value in values.items()}
    if len(found) < len(values):
        raise ConfigError(f"Two of {', '.join(map(str, values))} are the same benchmark.")
    return found


def _write(path: Path, judge: Judge, source: Source, given: Any) -> tuple[float | None, int]:
    """Write the attributions, and return an explainer's seconds and its trainer's models."""
    if source.method is None:
        write_matrix(path, judge.pin, blocks_of(judge.pin, given))
        return None, 0
    start = time.perf_counter()
    passes = passes_of(judge.bench, source.method, judge.queries, source.seed)
    write_matrix(path, judge.pin, explained(judge.pin, passes))
    return round(time.perf_counter() - start, 3), passes[0].trainer.models_trained


def _part(pin: Pin, sha256: str, seconds: float | None) -> Part:
    fields = {"fingerprint": pin.fingerprint, "sha256": sha256, "seconds": seconds}
    return Part.parse(fields, f"The cost on {pin.id}")


def _entry(fields: Mapping[str, Any], parts: Mapping[str, Part]) -> Submission:
    entry = Submission.parse({**fields, "attributions": parts}, "The entry's description")
    if (size := len(entry.to_bytes())) > entry.MAX_BYTES:
        raise ConfigError(
            f"The entry's description has {size:,} bytes, over the limit of {entry.MAX_BYTES:,}. "
            "Shorten it, and give a link to the rest."
        )
    return entry


def _measured(method: Method, judges: Sequence[Judge]) -> dict[str, Any]:
    package = method.cls.__module__.partition(".")[0]
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if package != "tdahub":
        versions |= {name: version(name) for name in packages_distributions().get(package, ())}
    device = judges[0].bench.device
    return {
        "method": qualified_name(method.cls),
        "hyperparameters": described(method.kwargs),
        "versions": versions | {"tdahub": __version__},
        "hardware": (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{platform.machine()} {device.type}, {torch.get_num_threads()} of "
            f"{os.cpu_count()} threads"
        ),
        # Of another's class, nobody here can tell.
        "models_trained": _ensemble_size(method, judges) if package == "tdahub" else None,
    }


def _ensemble_size(method: Method, judges: Sequence[Judge]) -> int:
    if "ensemble" not in inspect.signature(method.cls).parameters:
        return 0
    offers = (j.bench.task.offered(j.bench) | dict(method.kwargs or {}) for j in judges)
    return max(len(offer.get("ensemble") or ()) for offer in offers)


def _pull_text(entry: Submission) -> str:
    said = {key: getattr(entry, key) for key in Description.model_fields}
    said["seconds"] = {bench_id: part.seconds for bench_id, part in entry.attributions.items()}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in said.items()]
    return "\n".join([*lines, "Please do not merge: tdahub leaderboard review scores and adds it."])
