"""Which runs are left to train, which of them share a stack, and their outcomes on the disk."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from tdahub._progress import notice, progress
from tdahub.config.settings import home
from tdahub.errors import ConfigError, IntegrityError
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import hash_tensors, load_tensors, save_tensors
from tdahub.training.retraining import Job, Outcome, Retraining, Run
from tdahub.training.single import DivergenceError
from tdahub.training.workers import Workers


def shared_cache() -> Path:
    return home() / "subsets"


def same_within_rounding(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 1e-4, 1e-5, equal_nan=True)


class Scheduler:
    """Trains runs in stacks, and none twice if it has a cache.

    A cached outcome counts only if it was stored with this `probe`, by default the retraining's.
    """

    def __init__(
        self, retraining: Retraining, workers: Workers, probe: Tensor | None = None
    ) -> None:
        self.retraining, self.workers, self._given_probe = retraining, workers, probe
        self._size = retraining.stack_size()
        self._trials: dict[int, set[str]] = {}

    def outcomes(self, runs: Sequence[Run]) -> Iterator[Outcome]:
        """Train those of `runs` that are not cached, and then yield the outcome of each."""
        held: dict[Run, Outcome] = {}

        def hold(run: Run, outcome: Outcome) -> None:
            self._require_usable(run, outcome)
            if not (run.cache and run.keep_weights):  # The weights of all may not fit in memory.
                held[run] = outcome

        def finish(job: Job, outcomes: list[Outcome]) -> None:
            new = {run: each for run, each in zip(job, outcomes, strict=True) if run in wanted}
            for run, outcome in new.items():
                self._require_own_processor(outcome, "A worker")
                self._write(run, outcome)
            for run, outcome in new.items():
                hold(run, outcome)
            advance(len(new))

        missing = []
        for run in runs:
            if outcome := self._read(run):
                hold(run, outcome)
            else:
                missing.append(run)
        if (cached := len(runs) - len(missing)) and runs[0].place is not None:
            notice(f"{cached:,} of {len(runs):,} retrained models are in the cache")
        if wanted := set(missing):
            with progress("Retraining", len(missing)) as advance:
                self.workers.run(self._quick, self.jobs(missing), finish)
        for run in runs:
            if not (outcome := held.get(run) or self._read(run)):
                raise IntegrityError(f"{self._path(run)} was removed while in use. Run this again.")
            yield outcome

    def missing(self, runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if not self._read(run)]

    def jobs(self, runs: Sequence[Run]) -> list[Job]:
        """Put `runs` in stacks, so that no outcome depends on which others are trained.

        A stack's size and a member's place in it can decide its rounding, which training amplifies.
        So each run has one place in stacks of one size, and copies fill the places left over.
        """
        anywhere: dict[int, list[Run]] = defaultdict(list)
        queues: dict[tuple[int, bool, int], dict[int, list[Run]]] = defaultdict(dict)
        for run in runs:
            if run.place is None and run.fixed and self._rounds_alike(self._size):
                anywhere[run.seed].append(run)
                continue
            size, place = self._size, run.place
            if place is None:  # Places that are drawn leave gaps, and small stacks fewer.
                size, place = max(size // 4, 1), int(run.digest, 16)
            shared = run.seed if run.fixed else int(run.mask.count_nonzero())
            queues[size, run.fixed, shared].setdefault(place % size, []).append(run)
        stacks: list[Sequence[Run | None]] = []
        for (size, *_), at in queues.items():
            stacks += zip_longest(*(at.get(place, []) for place in range(size)))
        for group in anywhere.values():
            for start in range(0, len(group), self._size):
                members = group[start : start + self._size]
                sizes = (len(members), len(members) + 1, self._size)
                size = next(size for size in sizes if self._rounds_alike(size))
                stacks.append([*members, *[None] * (size - len(members))])
        return [_filled(stack) for stack in stacks]

    def _rounds_alike(self, size: int) -> bool:
        """Try whether a fixed run has the same bits anywhere in this stack and in a full one."""
        if self._size == 1:
            return True
        assert self.retraining.recipe
        batch, rows = self.retraining.recipe.batch_size, len(self.retraining.train)
        for each in {size, self._size} - self._trials.keys():
            trial = self.retraining.shortened(batch + rows % batch, epochs=2)
            run = Run(torch.ones(len(trial.train)), 0, fixed=True, keep_weights=True)
            self._trials[each] = {hash_tensors(x.weights) for x in trial.run((run,) * each)}
        return len(self._trials[size] | self._trials[self._size]) == 1

    @cached_property
    def _quick(self) -> Retraining:
        return self.retraining.with_frozen_layers_run()

    def _require_usable(self, run: Run, outcome: Outcome) -> None:
        self._require_own_processor(outcome, f"A shard in {run.cache}")
        if not outcome.converged:
            name = run.name or f"{int(run.mask.count_nonzero()):,} of the rows"
            raise DivergenceError(
                f"Training diverged on {name}, and a diverged model cannot be scored. The card "
                "needs a lower training.lr, or training.max_grad_norm."
            )

    def _require_own_processor(self, outcome: Outcome, who: str) -> None:
        if outcome.processor and outcome.processor != (own := self.retraining.processor):
            raise ConfigError(
                f"{who} trained a fixed run on another kind of processor ({outcome.processor}, and "
                f"this one is {own}). Their rounding differs, and would pass for the effect of the "
                "dropped rows. Use machines of one kind, and delete such files."
            )

    # The cache: a file for each run.

    @cached_property
    def _identity(self) -> str:
        return self.retraining.identity()[:32]

    @cached_property
    def _probe(self) -> Tensor:
        return self.retraining.probe() if self._given_probe is None else self._given_probe

    def _path(self, run: Run) -> Path:
        assert run.cache
        # A build gathers shards from any machine. What is trained on demand stays with its own.
        rounding = self.retraining.processor if run.place is None else run.place
        name = hash_json([run.digest, rounding, run.query, run.keep_logits])
        return run.cache / self._identity / f"{name[:32]}.safetensors"

    def _write(self, run: Run, outcome: Outcome) -> None:
        if not run.cache:
            return
        tensors = {f"weights/{name}": weight for name, weight in outcome.weights.items()} | {
            "outputs": outcome.outputs,
            "converged": torch.tensor(outcome.converged),
            "processor": _as_tensor(outcome.processor),
            "probe": self._probe,
        }
        try:
            save_tensors(self._path(run), tensors | {"sha256": _as_tensor(hash_tensors(tensors))})
        except OSError as error:
            raise ConfigError(
                f"Cannot keep a retrained model in {run.cache}: {error}. Finished work is kept: "
                "once that is mended, or TDAHUB_HOME names another folder, run this again."
            ) from error

    def _read(self, run: Run) -> Outcome | None:
        """Return the run's outcome, or None if it is missing, damaged, stale or lacks weights."""
        if not run.cache:
            return None
        try:
            tensors = load_tensors(self._path(run))
        except IntegrityError:
            whole = run.query is not None and self._read(replace(run, query=None))
            return replace(whole, outputs=whole.outputs[[run.query]]) if whole else None
        if not tensors.pop("sha256", torch.empty(0)).equal(_as_tensor(hash_tensors(tensors))):
            return None
        weights = {key[8:]: x for key, x in tensors.items() if key.startswith("weights/")}
        if not same_within_rounding(tensors["probe"], self._probe) or (
            run.keep_weights and not weights
        ):
            return None
        kind = bytes(tensors["processor"].tolist()).decode()
        return Outcome(tensors["outputs"].clone(), bool(tensors["converged"]), weights, kind)


def _filled(stack: Sequence[Run | None]) -> Job:
    spare = replace(next(filter(None, stack)), keep_weights=False)
    return tuple(run or spare for run in stack)


def _as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)
