"""Parts of a build that make no bundle: one shard of the retraining, and the estimate."""

from tdahub.benchmarks.build.preparing import prepare
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.stages import BuildOptions
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.config.card import Card
from tdahub.errors import ConfigError
from tdahub.training.estimate import Estimate, estimate
from tdahub.training.plan import Plan


def build_shard(card: Card, options: BuildOptions, shard: int, shards: int) -> int:
    """Train shard `shard` of `shards` into the caches, and return its number of models."""
    try:
        plan = _plan(card, options, dry=False)
        jobs = plan.jobs(shard, shards)
        plan.run(jobs, options.workers)
    except OSError as error:
        raise ConfigError(
            f"Cannot keep shard {shard} of {card.id}: {error}. Mend that and run it again."
        ) from error
    return plan.models(jobs)


def estimate_build(card: Card, options: BuildOptions) -> Estimate:
    """Estimate the build of a card of any task, and write nothing."""
    return estimate(_plan(card, options, dry=True), options.workers.count)


def _plan(card: Card, options: BuildOptions, *, dry: bool) -> Plan:
    task = task_for(card)
    return task.plan(prepare(task, UserObjects(), options.device)[0], options, dry=dry)
