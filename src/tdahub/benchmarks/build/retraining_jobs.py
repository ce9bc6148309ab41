"""Parts of a build that make no bundle: one shard of the retraining, and the estimate."""

from tdahub.benchmarks.build.preparing import prepare
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.stages import BuildOptions
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.config.card import Card
from tdahub.errors import ConfigError
from tdahub.training.estimate import Estimate, estimate
from tdahub.training.retraining import Run
from tdahub.training.scheduler import Scheduler


def build_shard(card: Card, options: BuildOptions, shard: int, shards: int) -> int:
    """Train shard `shard` of `shards` into the caches, and return its number of models."""
    try:
        scheduler, runs = _plan(card, options, dry=False)
        members = {run for job in scheduler.jobs(runs)[shard::shards] for run in job}
        return sum(1 for _ in scheduler.outcomes([run for run in runs if run in members]))
    except OSError as error:
        raise ConfigError(
            f"Cannot keep shard {shard} of {card.id}: {error}. Mend that and run it again."
        ) from error


def estimate_build(card: Card, options: BuildOptions) -> Estimate:
    """Estimate the build of a card of any task, and write nothing."""
    return estimate(*_plan(card, options, dry=True))


def _plan(card: Card, options: BuildOptions, *, dry: bool) -> tuple[Scheduler, list[Run]]:
    task = task_for(card)
    prepared, _ = prepare(task, UserObjects(), options.device)
    return Scheduler(prepared.retraining(), options.workers), task.runs(prepared, options, dry=dry)
