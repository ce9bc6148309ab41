"""The very benchmarks that a board pins."""

from pathlib import Path

import numpy as np
import torch

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.core.verdict import verdict_of
from tdahub.benchmarks.loader import load
from tdahub.benchmarks.location import locate
from tdahub.errors import ConfigError, IntegrityError, suggest
from tdahub.leaderboard.formats import BOARD, Board, Kind, Pin
from tdahub.leaderboard.place import PathLike, Place
from tdahub.results.verdict import Outcome
from tdahub.training.workers import Workers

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


def check_task(bench: LoadedBenchmark, queries: Queries) -> None:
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
    check_task(bench, queries := bench.queries(draw))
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
