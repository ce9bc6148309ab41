"""Make a board, and load the very benchmarks that it pins."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tdahub._progress import notice
from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.load.loading import open_benchmark
from tdahub.benchmarks.load.locating import Located
from tdahub.config.names import suggest
from tdahub.errors import ConfigError, IntegrityError
from tdahub.hub.repo import Content
from tdahub.leaderboard.display.page import board_readme
from tdahub.leaderboard.storage.base import PathLike, Place
from tdahub.leaderboard.storage.formats import BOARD, MAX_BENCHMARKS, Board, Pin
from tdahub.metrics import TaskType
from tdahub.models.registry import is_registered
from tdahub.store.manifest import MANIFEST

MAX_FILE_BYTES = 2 * 2**30


def pin_of(bench: Benchmark, max_eval_n: int | None, eval_seed: int) -> Pin:
    queries, seal = bench.queries(max_eval_n, eval_seed), getattr(bench, "seal", None)
    passes = [2] if bench._task.passes == "randomized" else []
    return Pin(
        id=bench.config.id,
        task=bench.task,
        summary=bench._task.summary,
        kind="sealed" if seal else "open" if bench._task.ranked else "diagnostic",
        fingerprint=bench.fingerprint,
        seal=seal,
        repo_id=bench.repo_id,
        commit=bench.commit,
        copied_from=None if bench.repo_id else str(bench.path),
        max_eval_n=queries.max_eval_n,
        eval_seed=queries.eval_seed,
        query_ids=queries.ids.tolist(),
        shape=[*passes, len(queries), len(bench.train_dataset)],
    )


def create(
    place: Place,
    benchmarks: Sequence[Benchmark | PathLike],
    *,
    title: str | None,
    max_eval_n: int | None,
    eval_seed: int,
    private: bool | None,
    token: str | None,
) -> None:
    if not 1 <= len(benchmarks) <= MAX_BENCHMARKS:
        raise ConfigError(f"A board has 1 to {MAX_BENCHMARKS} benchmarks, not {len(benchmarks)}.")
    pins: dict[str, Pin] = {}
    files: dict[str, Content] = {}
    for given in benchmarks:
        bench = given if isinstance(given, Benchmark) else open_benchmark(given, token=token)
        pin = pin_of(bench, max_eval_n, eval_seed)
        _check_fit(pin, place, pins)
        pins[pin.id] = pin
        if pin.task == TaskType.LINEAR_DATAMODELING and not pin.seal:
            notice(
                f"{pin.id} has no sealed subsets, so an entry can fit its public truth without "
                "attributing anything. To prevent that, build it with task_args.sealed_subsets."
            )
        # A copy, so that the board outlives the cache and anyone who can read it can submit.
        for name in () if pin.repo_id else (*bench._bundle.manifest.files, MANIFEST):
            files[f"benchmarks/{pin.id}/{name}"] = bench.path / name
    title = title or (place.folder.resolve().name if place.folder else place.name)
    board = Board.parse({"title": title, "benchmarks": list(pins.values())}, "The board")
    if place.folder and not (place.folder / BOARD).exists():
        _check_empty(place, [path.name for path in place.folder.glob("*")], "inbox", "benchmarks")
    place.prepare(private)
    tree = place.head()
    if BOARD not in tree.sizes:
        _check_empty(place, list(tree.sizes))
        files |= {"README.md": board_readme(board, place), BOARD: board.to_bytes()}
        place.commit(files, "Start the leaderboard", tree)
    elif tree.read(BOARD, Board).key != board.key:
        raise ConfigError(
            f"{place.name} is already a board, of other benchmarks, versions or queries. Their "
            "scores would not compare, so give the new board another name."
        )


def _check_empty(place: Place, names: list[str], *ours: str) -> None:
    if found := sorted(name for name in names if name not in ours and not name.startswith(".")):
        raise ConfigError(f"{place.name} already holds {found[0]}. A board needs an empty place.")


def _check_fit(pin: Pin, place: Place, earlier: dict[str, Pin]) -> None:
    if pin.id.lower() in map(str.lower, earlier):
        raise ConfigError(f"{pin.id} is given twice. A board holds one version of a benchmark.")
    if not (place.folder or pin.repo_id):
        raise ConfigError(
            f"{pin.id} is a local build, which submitters to {place.name} could not load. Publish "
            "it with `tdahub push` and give its repo, or start the path of a folder board with ./"
        )
    if pin.max_bytes > MAX_FILE_BYTES:
        raise ConfigError(
            f"Attributions of shape {pin.shape} for {pin.id} could take {pin.max_bytes:,} bytes, "
            f"over the limit of {MAX_FILE_BYTES >> 30} GiB. Lower max_eval_n."
        )


def load_pinned(
    place: Place,
    pin: Pin,
    token: str | None,
    device: str | torch.device = "cpu",
    model: Any = None,
    evaluator: Any = None,
) -> tuple[Benchmark, Queries]:
    """Return the benchmark and its queries, once they are found to be those of `pin`.

    A board may mix kinds, so `model` and `evaluator` go only to a benchmark that takes them.
    """
    if pin.repo_id and pin.commit:
        bench = open_benchmark(pin.repo_id, None, device, revision=pin.commit, token=token)
    elif place.folder:
        bench = open_benchmark(place.folder / "benchmarks" / pin.id, None, device)
    else:
        raise IntegrityError(f"{BOARD} of {place.name} names no commit for {pin.id}. Restore it.")
    found = pin_of(bench, pin.max_eval_n, pin.eval_seed)
    for key in ("fingerprint", "seal", "kind", "query_ids", "shape"):
        if getattr(found, key) != getattr(pin, key):
            raise IntegrityError(
                f"{bench.path} is not the version of {pin.id} that {place.name} pins: they differ "
                f"in {key}. Restore the bundle, or {BOARD}."
            )
    if not bench._task.trains:
        bench._attach(evaluator)
    elif model is not None and not is_registered(bench.config.model.name):
        located = Located(bench._bundle, bench.repo_id, bench.commit)
        bench = type(bench)(located, device, token=token, model=model)
    return bench, bench.queries(pin.max_eval_n, pin.eval_seed)


def find_pin(board: Board, name: PathLike, token: str | None) -> Pin:
    """Return the pin of an id, or of a bundle folder or repo if that is the pinned version."""
    pins = board.pins
    if name in pins:
        return pins[str(name)]
    if "/" not in str(name) and not Path(name).is_dir():
        raise ConfigError(f"{name} is not on this board. {suggest(name, pins)}")
    bench = open_benchmark(name, token=token, build=False)
    pin = pins.get(bench.config.id)
    if pin is None:
        raise ConfigError(f"{name} is not on this board. {suggest(bench.config.id, pins)}")
    if pin.fingerprint != bench.fingerprint:
        raise ConfigError(other_version(pin, bench.fingerprint, str(name)))
    return pin


def other_version(pin: Pin, fingerprint: str, what: str) -> str:
    return (
        f"{what} is for another version of {pin.id}: its fingerprint is {fingerprint[:12]}, and "
        f"the board pins {pin.fingerprint[:12]}. `tdahub export BOARD` writes the pinned one."
    )
