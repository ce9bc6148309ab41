"""Parts of a build that make no bundle: one shard of the retraining, and the estimate."""

from pathlib import Path

import torch

from tdahub.benchmarks.build.preparing import gather
from tdahub.benchmarks.core.devices import usable_device
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.user_objects import Own
from tdahub.benchmarks.tasks.lds.task import LinearDatamodelingRules, retraining_of
from tdahub.config.card import Card
from tdahub.errors import ConfigError
from tdahub.training.estimate import Estimate, estimate
from tdahub.training.plan import Plan


def build_shard(
    card: Card,
    destination: Path,
    shard: int,
    shards: int,
    *,
    device: str | torch.device = "cpu",
    sealed_dir: Path | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> int:
    """Train shard `shard` of `shards` into the caches, and return its number of models."""
    try:
        plan = _plan(card, destination, device, sealed_dir, create=True)
        jobs = plan.jobs(shard, shards)
        plan.run(jobs, workers=workers, ray=ray)
    except OSError as error:
        raise ConfigError(
            f"Cannot keep shard {shard} of {card.id}: {error}. Mend that and run it again."
        ) from error
    return plan.models(jobs)


def estimate_build(
    card: Card,
    destination: Path,
    *,
    device: str | torch.device = "cpu",
    sealed_dir: Path | None = None,
    workers: int | None = None,
) -> Estimate:
    """Estimate the build of a card of any task, and write nothing."""
    return estimate(_plan(card, destination, device, sealed_dir, create=False), workers)


def _plan(
    card: Card, destination: Path, device: str | torch.device, sealed_dir: Path | None, create: bool
) -> Plan:
    device = usable_device(device)
    task = task_for(card)
    if not task.trains:
        raise ConfigError(f"{card.id} trains no model, so there is no training to estimate.")
    _, data, _, architecture = gather(task, Own())
    retraining = retraining_of(card, data, architecture, device, Own())
    if isinstance(task, LinearDatamodelingRules):
        return task.plan(retraining, task.vault(destination, sealed_dir, create=create))
    return Plan(retraining, {})
