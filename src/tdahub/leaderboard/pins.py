"""A new board, and the very benchmarks that a board pins."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from tdahub._progress import notice
from tdahub.benchmarks.benchmark import Benchmark, loaded_of
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.core.verdict import verdict_of
from tdahub.benchmarks.loader import load
from tdahub.benchmarks.location import Located, locate
from tdahub.errors import ConfigError, IntegrityError, suggest
from tdahub.hub.repo import Content
from tdahub.leaderboard.formats import BOARD, MAX_BENCHMARKS, Board, Kind, Pin
from tdahub.leaderboard.instructions import board_readme
from tdahub.leaderboard.place import PathLike, Place
from tdahub.leaderboard.sealed import remember_sealed
from tdahub.results.verdict import Outcome
from tdahub.store.manifest import MANIFEST, read_manifest
from tdahub.training.workers import Workers

MAX_FILE_BYTES = 2 * 2**30
# That review retrains for one entry on one benchmark.
MAX_RETRAININGS = 2000


def pin_of(bench: LoadedBenchmark, draw: Draw) -> Pin:
    queries, seal = bench.queries(draw), bench.seal
    verdict = verdict_of(bench.bundle)
    kind: Kind = "retrained" if bench.task.hides_truth else "open"
    return Pin(
        id=bench.card.id,
        task=bench.card.task,
        summary=bench.task.summary_for(bench.objective),
        kind="sealed" if seal else kind if bench.task.ranked else "diagnostic",
        fingerprint=bench.bundle.fingerprint,
        seal=seal,
        repo_id=bench.repo_id,
        commit=bench.commit,
        max_eval_n=queries.max_eval_n,
        eval_seed=queries.eval_seed,
        query_ids=queries.ids.tolist(),
        shape=list(bench.shape(queries)),
        description=bench.card.description,
        k=np.ravel(bench.task.metric_args().get("k", [])).tolist(),
        audit=Outcome(**verdict.model_dump(include={*Outcome.model_fields})) if verdict else None,
    )


def create(
    place: Place,
    benchmarks: Sequence[Benchmark | PathLike],
    said: Mapping[str, str],
    draw: Draw,
    private: bool | None,
) -> None:
    """Make a board, or renew what describes one. `said` has its title, location or install."""
    if not 1 <= len(benchmarks) <= MAX_BENCHMARKS:
        raise ConfigError(f"A board has 1 to {MAX_BENCHMARKS} benchmarks, not {len(benchmarks)}.")
    pins: dict[str, Pin] = {}
    files: dict[str, Content] = {}
    unsealed = []
    for given in benchmarks:
        if isinstance(given, Benchmark):
            bench = loaded_of(given)
        else:
            bench = load(locate(given, token=place.token, build_on="cpu"))
        pin = pin_of(bench, draw)
        _check_fit(pin, place, pins)
        _check_task(bench, queries := bench.queries(draw))
        if bench.task.scoring_plan(bench, queries):  # Review has none of the user's objects.
            load(Located(bench.bundle, token=place.token)).retraining()
        pins[pin.id] = pin
        remember_sealed(pin, bench.bundle.path)
        if bench.task.retrains and not (pin.seal or bench.task.credit):
            unsealed.append(pin.id)
        # A copy, so that the board outlives the cache and anyone who can read it can submit.
        # The manifest is read anew, as an audit may have joined it since the bundle was opened.
        for name in () if pin.repo_id else (*read_manifest(bench.bundle.path).files, MANIFEST):
            files[f"benchmarks/{pin.id}/{name}"] = bench.bundle.path / name
    if unsealed:
        notice(
            f"There is no sealed truth for {', '.join(unsealed)}, so an entry can fit the public "
            "truth without attributing anything. To prevent that, build with "
            "task_args.sealed_subsets, or sealed_rows for leave-one-out."
        )
    title = place.folder.resolve().name if place.folder else place.name
    board = Board.parse({"title": title, **said, "benchmarks": list(pins.values())}, "The board")
    if place.folder and not (place.folder / BOARD).exists():
        _check_empty(place, [path.name for path in place.folder.glob("*")], "inbox", "benchmarks")
    place.prepare(private)
    tree = place.head()
    if BOARD not in tree.sizes:
        _check_empty(place, list(tree.sizes))
        files |= {"README.md": board_readme(board, place), BOARD: board.to_bytes()}
        place.commit(files, "Start the leaderboard", parent=tree.revision)
    elif (held := tree.read(BOARD, Board)).key != board.key:
        raise ConfigError(
            f"{place.name} is already a board, of other benchmarks, versions or queries. Their "
            "scores would not compare, so give the new board another name."
        )
    elif (renewed := _renewed(held, board, said)) != held:
        place.commit({BOARD: renewed.to_bytes()}, "Describe the board anew", parent=tree.revision)


def _renewed(held: Board, new: Board, said: Mapping[str, str]) -> Board:
    renewed = ("summary", "description", "k", "audit", "copied_from")
    pins = [
        old.model_copy(update={key: getattr(pin, key) for key in renewed})
        for old, pin in zip(held.benchmarks, new.benchmarks, strict=True)
    ]
    return held.model_copy(update={key: getattr(new, key) for key in said} | {"benchmarks": pins})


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


def _check_task(bench: LoadedBenchmark, queries: Queries) -> None:
    if bench.task.passes[0].kind == "tokens":
        raise ConfigError(f"A board takes scores by row, and {bench.card.id} has unit: token.")
    official = bench.suite()._official
    if bench.task.ranked and official and official.higher_is_better is False:
        raise ConfigError(
            f"A board puts the highest score first, and on {bench.card.id} lower is better. Let "
            "the task's official metric return the negative, with higher_is_better = True."
        )
    models = sum(each.count * each.seeds for each in bench.task.scoring_plan(bench, queries))
    if models > MAX_RETRAININGS:
        raise ConfigError(
            f"Each entry on {bench.card.id} would retrain up to {models:,} models, over a board's "
            f"limit of {MAX_RETRAININGS:,}. Lower max_eval_n, or the card's seeds."
        )


def load_pinned(
    place: Place,
    pin: Pin,
    device: str | torch.device = "cpu",
    user: UserObjects | None = None,
    workers: Workers | None = None,
) -> tuple[LoadedBenchmark, Queries]:
    """Return the benchmark and its queries, once they are found to be those of `pin`.

    A board may mix kinds, so the `user`'s objects go only to the benchmarks that need them.
    """
    if pin.repo_id and pin.commit:
        located = locate(pin.repo_id, revision=pin.commit, token=place.token)
    elif place.folder:
        located = locate(place.folder / "benchmarks" / pin.id)
    else:
        raise IntegrityError(f"{BOARD} of {place.name} names no commit for {pin.id}. Restore it.")
    needed = user and task_for(located.bundle.card).needed_of(user, located.bundle)
    bench = load(located, device, needed, workers=workers)
    found = pin_of(bench, draw := Draw(pin.max_eval_n, pin.eval_seed))
    for key in ("fingerprint", "seal", "kind", "query_ids", "shape"):
        if getattr(found, key) != getattr(pin, key):
            raise IntegrityError(
                f"{bench.bundle.path} is not the version of {pin.id} that {place.name} pins: "
                f"they differ in {key}. Restore the bundle, or {BOARD}."
            )
    _check_task(bench, queries := bench.queries(draw))
    return bench, queries


def find_pin(board: Board, name: PathLike, token: str | None) -> Pin:
    """Return the pin of an id, or of a bundle folder or repo if that is the pinned version."""
    if name not in board.pins and ("/" in str(name) or Path(name).is_dir()):
        bundle = locate(name, token=token).bundle
        if (pin := board.pins.get(bundle.card.id)) and pin.fingerprint != bundle.fingerprint:
            raise ConfigError(pin.other_version(bundle.fingerprint, str(name)))
        name = bundle.card.id
    if name not in board.pins:
        raise ConfigError(f"{name} is not on this board. {suggest(name, board.pins)}")
    return board.pins[str(name)]
