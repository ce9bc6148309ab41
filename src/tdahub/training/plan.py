"""The jobs of a build: which are left, who runs them, and their gathered results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import torch
from torch import Tensor

from tdahub._progress import notice, progress
from tdahub.errors import ConfigError, IntegrityError
from tdahub.training.fixed_run import processor
from tdahub.training.retraining import Job, Outcome, Retraining, Subsets
from tdahub.training.subset_cache import SubsetCache
from tdahub.training.workers.local import Finish, run_locally, usable_cores
from tdahub.training.workers.ray_cluster import run_on_ray


@dataclass(frozen=True)
class Workers:
    """Who runs jobs: `count` processes here or, if it has an address, a `ray` cluster."""

    count: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None and not (isinstance(self.count, Integral) and self.count > 0):
            raise ConfigError(f"workers must be a whole number of 1 or more, not {self.count!r}.")

    def on(self, device: torch.device) -> int:
        """Return how many processes train here. By default a GPU gets one."""
        return self.count or (usable_cores() if device.type == "cpu" else 1)

    def run(self, retraining: Retraining, jobs: list[Job], finish: Finish) -> None:
        def checked(job: Job, outcome: Outcome) -> None:
            _require_own_processor(outcome, retraining.device, "A worker")
            finish(job, outcome)

        if self.ray:
            run_on_ray(retraining, jobs, checked, self.ray)
        else:
            run_locally(retraining, jobs, checked, self.on(retraining.device))


def _require_own_processor(outcome: Outcome, device: torch.device, who: str) -> None:
    if outcome.processor and outcome.processor != processor(device):
        raise ConfigError(
            f"{who} trained a fixed run on another kind of processor ({outcome.processor}, and "
            f"this one is {processor(device)}). Their rounding differs, and would pass for the "
            "effect of the dropped rows. Use machines of one kind, and delete such files."
        )


@dataclass(frozen=True)
class _Place:
    """Where a job belongs: its family, the index of its seed, and the subsets that count."""

    family: Subsets
    repeat: int
    subsets: range
    cache: SubsetCache


class Plan:
    """Every job of some families of subsets, each family with the root folder of its cache."""

    def __init__(self, retraining: Retraining, families: Mapping[Subsets, Path]) -> None:
        self.retraining = retraining
        self._families = {family.purpose: family for family in families}
        identity, probe, stack = retraining.identity(), retraining.probe(), retraining.stack_size()
        self._places = {
            job: _Place(family, repeat, subsets, SubsetCache(root, identity, probe))
            for family, root in families.items()
            for repeat, subsets, job in family.jobs(stack)
        }

    def jobs(self, shard: int = 0, shards: int = 1) -> list[Job]:
        return list(self._places)[shard::shards]

    def models(self, jobs: list[Job]) -> int:
        return sum(len(self._places[job].subsets) for job in jobs)

    def unfinished(self, jobs: list[Job]) -> list[Job]:
        return [job for job in jobs if self._outcome(job) is None]

    def run(self, jobs: list[Job], workers: Workers) -> None:
        """Train those of `jobs` that are not cached, and cache each as it ends."""
        left = self.unfinished(jobs)
        total, cached = self.models(jobs), self.models(jobs) - self.models(left)
        if cached:
            notice(f"{cached:,} of {total:,} retrained models are in the cache")
        if not left:
            return
        retraining = self.retraining.with_frozen_layers_run()
        with progress("Retraining on subsets", total) as advance:
            advance(cached)

            def finish(job: Job, outcome: Outcome) -> None:
                self._places[job].cache.write(job, outcome)
                self._refuse_diverged(job, outcome)
                advance(self.models([job]))

            workers.run(retraining, left, finish)

    def truth(self, purpose: str) -> dict[str, Tensor]:
        """Return a finished family's ``masks [M, N]`` and ``logits [S, M, Q, C]``."""
        family, logits = self._families[purpose], torch.empty(0)
        for place, outcome in self._outcomes(purpose):
            if not logits.numel():
                logits = torch.empty(family.seeds, family.count, *outcome.logits.shape[1:])
            subsets = place.subsets
            logits[place.repeat, subsets.start : subsets.stop] = outcome.logits[: len(subsets)]
        return {"masks": family.masks(range(family.count)), "logits": logits}

    def weights(self, purpose: str) -> Iterator[tuple[int, int, dict[str, Tensor]]]:
        """Yield the subset, the seed's index and the weights of each model of a finished family."""
        for place, outcome in self._outcomes(purpose):
            for subset, weights in zip(place.subsets, outcome.weights, strict=False):
                yield subset, place.repeat, weights

    def _outcomes(self, purpose: str) -> Iterator[tuple[_Place, Outcome]]:
        for job, place in self._places.items():
            if place.family.purpose == purpose:
                if (outcome := self._outcome(job)) is None:
                    raise IntegrityError(
                        f"{place.cache.path(job)} was removed during the build. Build again."
                    )
                yield place, outcome

    def _outcome(self, job: Job) -> Outcome | None:
        if outcome := self._places[job].cache.read(job):
            where = f"The shard in {self._places[job].cache.folder}"
            _require_own_processor(outcome, self.retraining.device, where)
            self._refuse_diverged(job, outcome)
        return outcome

    def _refuse_diverged(self, job: Job, outcome: Outcome) -> None:
        place = self._places[job]
        converged = zip(place.subsets, outcome.converged, strict=False)
        if diverged := [str(subset) for subset, fine in converged if not fine]:
            raise ConfigError(
                f"Training diverged on {place.family.purpose} {', '.join(diverged)} under seed "
                f"index {place.repeat}, and a diverged model cannot be scored. "
                "Lower training.lr, or set training.max_grad_norm."
            )
