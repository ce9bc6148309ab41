"""From a bundle to a loaded benchmark. No model is made, as scoring a matrix needs none."""

from dataclasses import replace
from functools import partial
from types import MappingProxyType

import torch

from tdahub.benchmarks.build.builder import build_bundle
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.planting import plant
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.stages import BuildOptions, Built
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.location import Located
from tdahub.config import settings
from tdahub.config.card import Card
from tdahub.data.stored import load_table
from tdahub.errors import ConfigError, DataError
from tdahub.store.bundle import DATA, TRUTH
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import load_tensors
from tdahub.training.devices import usable_device
from tdahub.training.workers import Workers


def load(
    located: Located,
    device: str | torch.device = "cpu",
    user: UserObjects | None = None,
    written: Card | None = None,
    workers: Workers | None = None,
) -> LoadedBenchmark:
    """Read a bundle's data and plant the choices that it stores. See `Built` for `written`."""
    bundle, offline, user = located.bundle, located.offline, user or UserObjects()
    task, device = task_for(bundle.card), usable_device(device)
    architecture = replace(task.architecture(user, bundle), offline=offline)
    stored = load_tensors(bundle.file(TRUTH))
    objective = task.objective(user, stored)
    labels = bundle.read_json(DATA).get("train", {}).get("labels", "classes")
    read = partial(
        load_table, kind=task.kind, labels=labels, transformer=architecture.transformer,
        offline=offline, token=located.token,
    )  # fmt: skip
    decoded = {role: read(bundle, role, spec) for role, spec in task.datasets().items()}
    data, truth = plant(task, decoded, architecture, stored)
    if "targets" not in truth:  # They are the labels, which a slim bundle does not hold.
        truth = MappingProxyType({**truth, "targets": data.pool.labels.clone()})
    built = Built(
        task.card, data, truth, architecture, objective, user, device, bundle, written or task.card,
        offline, workers or Workers(), {},
    )  # fmt: skip
    task.check_truth(built)
    return LoadedBenchmark(
        **vars(built),
        task=task,
        repo_id=located.repo_id,
        commit=located.commit,
        queries=partial(task.queries, built),
        ground_truth=partial(task.ground_truth, built),
    )


def reseeded(bench: LoadedBenchmark, step: int) -> LoadedBenchmark:
    """Return the build of the same card under a seed that is `step` higher, and keep it."""
    if bench.adopted:
        raise ConfigError(
            f"The model of {bench.card.id} came from checkpoints=, so another card seed gives no "
            "other model. Train one under each seed, build a benchmark of each, and give "
            "compare_suite the list of them."
        )
    card = bench.written.model_copy(update={"seed": bench.card.seed + step, "repo_id": None})
    edition = hash_json([bench.bundle.fingerprint, step])[:12]
    folder = settings.home() / "benchmarks" / edition / card.id
    try:
        bench.user.check_for_training()
        bundle = build_bundle(
            card, BuildOptions(folder, bench.device, None, bench.workers), bench.user
        )
    except (ConfigError, DataError) as error:
        raise ConfigError(
            f"Cannot build {card.id} under the seed {card.seed}: {error} If its data or model is "
            "local, give its card's file in place of the bundle. Or build each seed yourself, and "
            "give compare_suite the list of them."
        ) from error
    located = Located(bundle, offline=bench.offline)
    built = load(located, bench.device, bench.user, card, bench.workers)
    # In the cache, a group's cards must have one model, and that holds only within a seed.
    group = card.explanations_group and f"{card.explanations_group}_seed_{card.seed}"
    return replace(built, card=built.card.model_copy(update={"explanations_group": group}))
