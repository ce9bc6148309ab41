"""Retraining on rows that are known only when someone asks, such as a method's top rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub._progress import progress
from tdahub.config.names import suggest
from tdahub.errors import ConfigError
from tdahub.store.manifest import hash_json
from tdahub.training.fixed_run import processor
from tdahub.training.plan import Workers
from tdahub.training.retraining import Job, Outcome, Retraining
from tdahub.training.single import DivergenceError
from tdahub.training.subset_cache import SubsetCache, shared_cache_root

RUNS = ("fresh", "fixed")


def is_fixed(run: str) -> bool:
    if run not in RUNS:
        raise ConfigError(f"Unknown run {run!r}. {suggest(str(run), RUNS)}")
    return run == "fixed"


def checked_masks(keep: Any, rows: int) -> Tensor:
    """Return `keep` as bool ``[K, N]`` on the CPU, or say what is wrong with it."""
    try:
        masks = keep.cpu() if isinstance(keep, Tensor) else torch.from_numpy(np.array(keep))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"keep must be a bool tensor [K, N]: {error}") from None
    if masks.ndim != 2 or not len(masks) or masks.shape[1] != rows or masks.dtype != torch.bool:
        raise ConfigError(
            f"keep must be a bool tensor [K, N] = [K, {rows}], with a row for each retraining, not "
            f"{masks.dtype} of shape {list(masks.shape)}."
        )
    if len(empty := (~masks.any(1)).nonzero()):
        raise ConfigError(f"keep[{int(empty[0])}] keeps no training row. Keep at least one.")
    return masks


def train_each(
    retraining: Retraining,
    singles: Sequence[Job],
    finish: Callable[[Job, Outcome], None],
    workers: Workers,
) -> None:
    """Train jobs of one model in stacks, and call `finish` with each of them and its outcome."""
    size, alike = retraining.stack_size(), defaultdict(list)
    for job in singles:  # Fresh runs share their steps only if they have as many rows.
        alike[job.fixed or int(job.masks.sum())].append(job)
    stacks = {}
    for group in alike.values():
        for start in range(0, len(group), size):
            members = group[start : start + size]
            # Filled up, since the size of a stack decides its rounding.
            full = members + members[-1:] * (size - len(members))
            masks, seeds = torch.cat([job.masks for job in full]), [job.seeds[0] for job in full]
            stacks[replace(full[0], masks=masks, seeds=tuple(seeds))] = members
    with progress("Retraining", len(singles)) as advance:

        def split(stack: Job, outcome: Outcome) -> None:
            for place, job in enumerate(stacks[stack]):
                finish(job, outcome.member(place))
            advance(len(stacks[stack]))

        workers.run(retraining, list(stacks), split)


def require_converged(job: Job, outcome: Outcome) -> Outcome:
    if not outcome.converged.all():
        raise DivergenceError(
            f"Training diverged on {int(job.masks.count_nonzero()):,} of the rows, and a diverged "
            "model cannot be scored. The card needs a lower training.lr, or training.max_grad_norm."
        )
    return outcome


class Retrainer:
    """Keeps each model's outputs on disk by its rows and seed, so none is trained twice."""

    def __init__(self, retraining: Retraining, workers: Workers) -> None:
        self.retraining, self._workers = retraining, workers
        identity = hash_json([retraining.identity(), processor(retraining.device)])
        self._cache = SubsetCache(shared_cache_root(), identity, retraining.probe())

    @cached_property
    def _quick(self) -> Retraining:
        return self.retraining.with_frozen_layers_run()

    def outputs(self, keep: Tensor, seeds: Sequence[int], fixed: bool, rows: Tensor) -> Tensor:
        """Return ``[S, K, J, ...]``: of the model on ``keep[k]``, for the pool's ``rows[k]``."""
        if fixed:
            self.retraining.require_replayable()
        wanted, found = defaultdict(list), {}
        jobs: dict[Path, Job] = {}
        for place in product(range(len(seeds)), range(len(keep))):
            job = Job(keep[None, place[1]], (seeds[place[0]],), fixed=fixed)
            wanted[jobs.setdefault(self._cache.path(job), job)].append(place)

        def take(job: Job, outcome: Outcome) -> None:
            outputs = require_converged(job, outcome).logits[0]
            found.update({place: outputs[rows[place[1]]] for place in wanted[job]})

        def finish(job: Job, outcome: Outcome) -> None:
            self._cache.write(job, outcome)
            take(job, outcome)

        missing = []
        for job in wanted:
            if outcome := self._cache.read(job):
                take(job, outcome)
            else:
                missing.append(job)
        if missing:
            train_each(self._quick, missing, finish, self._workers)
        stacked = torch.stack([found[place] for place in sorted(found)])
        return stacked.unflatten(0, (len(seeds), len(keep)))
