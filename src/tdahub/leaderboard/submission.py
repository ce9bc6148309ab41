"""A submission: an entry that is made, described, checked as review will, and proposed."""

import inspect
import platform
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdahub._progress import notice
from tdahub._version import __version__
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described, hardware, qualified_name
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.evaluate import evaluation
from tdahub.benchmarks.evaluate.attribution_file import (
    caveats_as_metadata,
    given_blocks,
    stored_caveats,
)
from tdahub.benchmarks.evaluate.evaluation import REFUSALS, warm_up_autograd
from tdahub.benchmarks.explain.attribution import in_step, passes_of
from tdahub.config import settings
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.explainers.construct import keywords
from tdahub.explainers.registry import builtin_name
from tdahub.hub.repo import Content
from tdahub.leaderboard.formats import ENTRY, Board, EntryFile, Pin, Submission
from tdahub.leaderboard.pins import find_pin, load_pinned
from tdahub.leaderboard.place import PathLike, Place, read_state
from tdahub.leaderboard.review import check_name
from tdahub.leaderboard.scorekeeper import Judge
from tdahub.metrics.blocks import checked, row_blocks
from tdahub.metrics.outputs import SCORE
from tdahub.store.manifest import hash_file
from tdahub.store.tensors import save_tensors
from tdahub.training.workers import Workers

_UNKNOWN = "0" * 64
_DO_NOT_MERGE = "Please do not merge: tdahub leaderboard review scores this entry and adds it."
_Cost = Mapping[str, float | None]  # the fields of an EntryFile that are in seconds
# A benchmark gives these to an explainer, so their defaults are not in force.
_GIVEN = {
    "model", "train_dataset", "checkpoints", "checkpoints_load_func", "measurement", "objective",
    "device", "training", "trainer", "row_fit", "ensemble", "collate_fn", "tokenizer",
    "fresh_runs", "offline",
}  # fmt: skip


@dataclass(frozen=True)
class Receipt:
    """A pull request that awaits review, with its number `pull`, its `url` and its public `scores`.

    `size` is the bytes that were sent.
    """

    pull: int
    url: str
    scores: dict[str, float]
    size: int


@dataclass(frozen=True)
class Contribution:
    """An explainer and the benchmarks to run it on (None: all), or matrices by benchmark."""

    method: Method | None
    benchmarks: Sequence[PathLike] | None
    attributions: Mapping[PathLike, Any] | None
    seed: int
    device: str | torch.device
    user: UserObjects
    workers: Workers
    negate: bool | None


def submit(
    place: Place,
    source: Contribution,
    said: Mapping[str, Any],
    seconds: float | Mapping[Any, float] | None,
) -> Receipt:
    """`said` is the description; what it leaves None is measured where that is possible."""
    state = read_state(place)
    board = state.board
    wanted = source.attributions or dict.fromkeys(source.benchmarks or board.pins)
    given = _by_id(board, wanted, place.token)
    costs = seconds if isinstance(seconds, Mapping) else dict.fromkeys(given, seconds)
    costs = _by_id(board, costs, place.token)
    pins = [pin for pin in board.benchmarks if pin.id in given]
    loading = source.device, source.user, source.workers
    judges = [Judge(pin, *load_pinned(place, pin, *loading)) for pin in pins]
    benches = [judge.bench for judge in judges]
    fields = _measured(source.method, source.seed, benches) if source.method else {}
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
                result = evaluation.score(judge.bench, path, None, judge.queries.draw, None)
            except (*REFUSALS, MetricError) as error:
                if not (source.method and isinstance(error, REFUSALS)):
                    raise MetricError(f"{pin.id}: {error}") from None
                refusals.append(f"{pin.id} is left out: {error}")
                continue
            if trained and said["models_trained"] is None:
                fields["models_trained"] = max(trained, fields["models_trained"] or 0)
            cost = took if costs.get(pin.id) is None else {"seconds": costs[pin.id]}
            parts[pin.id] = _part(pin, hash_file(path), cost)
            finished[pin.id], scores[pin.id] = path, result[SCORE]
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
        pull = place.propose(files, f"Submit {entry.folder}", _DO_NOT_MERGE)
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


def _write(path: Path, judge: Judge, source: Contribution, given: Any) -> tuple[_Cost, int]:
    """Write the attributions, and return an explainer's cost and its trainer's models."""
    pin, runs = judge.pin, row_blocks(*judge.pin.shape[-2:])
    if source.method is None:
        values, ids = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        blocks = given_blocks(values, ids, pin.query_ids, tuple(pin.shape), runs, source.negate)
        _save(path, pin, _matrix(pin, blocks), stored_caveats(values))
        return {}, 0
    warm_up_autograd()
    start, method = time.perf_counter(), replace(source.method, warms_up=True)
    passes = passes_of(judge.bench, method, judge.queries, source.seed)
    matrix = _matrix(pin, in_step((each.blocks() for each in passes), runs))
    seconds, setup = time.perf_counter() - start, sum(each.warm_up.seconds for each in passes)
    _save(path, pin, matrix, [caveat for each in passes for caveat in each.caveats])
    cost = {"seconds": round(seconds, 4), "setup_seconds": round(setup, 4) or None}
    return cost, passes[0].models_trained


def _matrix(pin: Pin, blocks: Iterable[Tensor]) -> Tensor:
    """Join consecutive runs of queries, as float32 unless that would round a value."""
    matrix, start = torch.empty(pin.shape, dtype=torch.float32), 0
    for block in blocks:
        rows = slice(start, start + block.shape[-2])
        block = checked(block, matrix[..., rows, :].shape, pin.query_ids[rows])
        if block.dtype == torch.float64 and not torch.equal(block.float().double(), block):
            matrix = matrix.double()
        matrix[..., rows, :], start = block, rows.stop
    return matrix


def _save(path: Path, pin: Pin, matrix: Tensor, caveats: list[str]) -> None:
    tensors = {"attributions": matrix, "query_ids": torch.tensor(pin.query_ids)}
    save_tensors(path, tensors, caveats_as_metadata(caveats))


def _part(pin: Pin, sha256: str, cost: _Cost) -> EntryFile:
    fields = {"fingerprint": pin.fingerprint, "sha256": sha256, **cost}
    return EntryFile.parse(fields, f"The cost on {pin.id}")


def _entry(fields: Mapping[str, Any], parts: Mapping[str, EntryFile]) -> Submission:
    entry = Submission.parse({**fields, "attributions": parts}, "The entry's description")
    if (size := len(entry.to_bytes())) > entry.MAX_BYTES:
        raise ConfigError(
            f"The entry's description has {size:,} bytes, over the limit of {entry.MAX_BYTES:,}. "
            "Shorten it, and give a link to the rest."
        )
    return entry


def _measured(method: Method, seed: int, benches: Sequence[LoadedBenchmark]) -> dict[str, Any]:
    """Return what an entry says of its explainer, unless its submitter says otherwise."""
    package = method.cls.__module__.partition(".")[0]
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if package != "tdahub":
        versions |= {name: version(name) for name in packages_distributions().get(package, ())}
    return {
        "method": qualified_name(method.cls),
        "hyperparameters": described(_in_force(method, seed)),
        "run": _run(method, seed),
        "versions": versions | {"tdahub": __version__},
        "hardware": hardware(benches[0].device),
        # Of another's class, nobody here can tell.
        "models_trained": _ensemble_size(method, benches) if package == "tdahub" else None,
    }


def _in_force(method: Method, seed: int) -> dict[str, Any]:
    """Return the explainer's own arguments: those given, and the defaults of the others."""
    values: dict[str, Any] = {}
    for owner in getattr(method.cls, "__mro__", (method.cls,)):
        parameters = inspect.signature(owner).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        values = {key: value for key, value in defaults.items() if key not in _GIVEN} | values
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    seeded = {"seed": seed} if "seed" in keywords(method.cls)[0] else {}
    return values | seeded | dict(method.kwargs or {})


def _run(method: Method, seed: int) -> dict[str, Any] | None:
    """Return what the command line needs to run `method`, if that can name its class."""
    module, name = method.cls.__module__, getattr(method.cls, "__qualname__", "<object>")
    if module == "__main__" or not all(map(str.isidentifier, f"{module}.{name}".split("."))):
        return None
    return {
        "explainer": builtin_name(method.cls) or f"{module}:{name}",
        "arguments": described(method.kwargs),
        "seed": seed,
        "batch_size": method.batch_size,
    }


def _ensemble_size(method: Method, benches: Sequence[LoadedBenchmark]) -> int:
    if "ensemble" not in inspect.signature(method.cls).parameters:
        return 0
    offers = (bench.task.offered(bench) | dict(method.kwargs or {}) for bench in benches)
    return max(len(offer.get("ensemble") or ()) for offer in offers)
