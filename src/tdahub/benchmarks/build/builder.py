"""From a card to a bundle.

Work happens in a hidden folder beside the destination, under a lock, and a rename finishes it.
So a killed build leaves nothing that loads, and the next one resumes from what was finished.
"""

import time
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tdahub._progress import notice
from tdahub._randomness import derive_seed, permutation, seeded
from tdahub.benchmarks.build.adopted_model import adoption_caveats
from tdahub.benchmarks.build.hub_card import hub_card
from tdahub.benchmarks.build.ingredients import changed_ingredients, prepare
from tdahub.benchmarks.build.main_model import WORKING_FILES, claim, train_main
from tdahub.benchmarks.core.model_checks import require_fixed_outputs, to_recognise
from tdahub.benchmarks.core.registry import recipe_differences, task_for
from tdahub.benchmarks.core.rows import GENERATED, SPLITS, Tensors
from tdahub.benchmarks.core.stages import Build, BuildOptions, Built
from tdahub.benchmarks.core.task import TRUTH_SUMS, Task, tune_rows
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.config.card import Card
from tdahub.config.documents import to_yaml
from tdahub.data.stored import store_table
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.objectives.diffusion import Diffusion
from tdahub.store import bundle as layout
from tdahub.store.bundle import Bundle, credited, finish_bundle, open_bundle, write_json
from tdahub.store.code_hash import running
from tdahub.store.disk import exclusive, leftovers, write_text
from tdahub.store.manifest import MANIFEST, hash_json
from tdahub.store.seal import unseal
from tdahub.store.tensors import save_tensors
from tdahub.training.devices import repeatable, usable_device
from tdahub.training.estimate import Estimate, estimate
from tdahub.training.predict import predict
from tdahub.training.reproduction import arithmetic
from tdahub.training.retraining import Run
from tdahub.training.scheduler import Scheduler


def built_bundle(card: Card, destination: Path, user: UserObjects | None = None) -> Bundle | None:
    """Return the bundle that `card` built at `destination`, or None if the place is free."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return None
    advice = "Change id or bench_save_dir, or delete it yourself."
    if not (destination / MANIFEST).is_file():
        raise ConfigError(f"{destination} exists and is not a finished bundle. {advice}")
    bundle = open_bundle(destination)
    if differences := recipe_differences(card, bundle.card):
        raise ConfigError(
            f"{destination} was built from a card that differs in {', '.join(differences)}. "
            f"{advice}"
        )
    if changed := changed_ingredients(task_for(card), bundle, user or UserObjects()):
        raise ConfigError(
            f"{destination} was built before {' and '.join(changed)} changed. {advice}"
        )
    return bundle


@torch.inference_mode(False)
def build_bundle(card: Card, options: BuildOptions, user: UserObjects | None = None) -> Bundle:
    """Build `card`, or resume that build, or return its finished bundle."""
    task, device, destination = task_for(card), usable_device(options.device), options.destination
    user = user or UserObjects()
    if options.sealed_dir and not task.seals:
        raise ConfigError(
            f"A sealed_dir is given, but {card.id} seals nothing. Leave it out, or set "
            "task_args.sealed_subsets of linear_datamodeling or sealed_rows of leave_one_out."
        )
    if bundle := built_bundle(card, destination, user):
        if options.sealed_dir:
            unseal(bundle, options.sealed_dir)  # which refuses a folder without its truth
        return credited(bundle, card)
    folder = destination.with_name(f".{destination.name}.building")
    lock = destination.with_name(f".{destination.name}.lock")
    try:
        with exclusive(lock, f"building {destination.name}"):
            if bundle := built_bundle(card, destination, user):
                return bundle
            notice(f"Building {card.id}")
            code = user.code(card, type(task)).values()
            with running(*code), seeded(derive_seed(card.seed, "build"), device):
                _fill(folder, task, options, user)
            with suppress(FileNotFoundError):
                destination.rmdir()
            folder.rename(destination)
            for name in WORKING_FILES:
                (destination / name).unlink(missing_ok=True)
            for leftover in leftovers(destination):
                leftover.unlink()
    except OSError as error:
        raise ConfigError(
            f"Cannot build {card.id} in {destination.parent}: {error}. "
            "Finished work is kept: once that is mended, run the same command again."
        ) from error
    return credited(open_bundle(destination), card)


def _fill(folder: Path, task: Task[Any], options: BuildOptions, user: UserObjects) -> None:
    started, card = time.perf_counter(), task.card
    prepared, sources = prepare(task, user, options.device)
    data, architecture, truth = prepared.data, prepared.architecture, dict(prepared.truth)
    model = architecture.fresh(derive_seed(card.seed, "model"))
    origin = architecture.origin | user.origin(card, type(task)) | user.adopted
    hashes = [table.content_hash() for table, _ in sources.values()]
    claim(
        folder, hash_json([card.stored().to_dict(), hashes, origin, prepared.objective.identity()])
    )
    build = Build(**vars(prepared), folder=folder, options=options, model=model)
    history, notes = [], dict[str, Any]()
    if user.gives_weights(card):
        if architecture.is_users or isinstance(data.pool, TextExamples):
            require_fixed_outputs(architecture.fresh(0), prepared.objective, data.pool)
        if not build.adopted:
            notes = {"arithmetic": arithmetic(build.device), "untrained": build.untrained_outputs()}
        flags = _trainable(model)
        history = train_main(build)
        if task.generates_queries:
            truth[GENERATED] = _generated(build)
            data = data.with_generated(truth[GENERATED])
            build = replace(build, data=data)
        logits = predict(model, data.pool, build.objective)
        truth |= {"logits": logits, **to_recognise(build.objective, logits, data)}
        if architecture.is_users or _trainable(model) != flags:
            truth["trainable"] = torch.tensor(_trainable(model))
    if build.adopted:
        notes["caveats"] = adoption_caveats(build, sources["train"][0])
    additions = task.extend(replace(build, truth=truth))
    truth |= additions.truth
    truth |= fix_queries(task, replace(build, truth=truth))
    references = {role: store_table(folder, role, *source) for role, source in sources.items()}
    if card.objective:
        # This says how to read the Hub's rows again, where the objective's code is not at hand.
        references["train"]["labels"] = build.objective.labels
    libraries = ["tdahub", "torch", "numpy"]
    if architecture.transformer:
        architecture.transformer.save(folder / layout.MODEL)
        libraries += ["transformers", "tokenizers"]
    evidence = {
        "sanity_check": task.figures(replace(build, truth=truth), model),
        "rows": {
            "train": len(data.train),
            "planted": len(data.train.transform_indices),
            **_query_counts(task, truth),
        },
        "training": history,
        "origin": origin,
        "device": build.device.type,
        "seconds": round(time.perf_counter() - started, 1),
        "versions": {name: version(name) for name in libraries},
        **notes,
        **additions.notes,
    }
    write_text(folder / layout.CONFIG, to_yaml(card.stored().to_dict()))
    write_json(folder / layout.DATA, references)
    write_json(folder / layout.EVIDENCE, evidence)
    save_tensors(folder / layout.TRUTH, truth)
    stored = task_for(card.stored())

    def finish() -> None:
        finish_bundle(folder, lambda digest: hub_card(stored, digest, references, evidence))

    finish()
    if "task" in origin:  # A user's task gives its truth only for a finished bundle.
        built = Built(
            **vars(replace(prepared, truth=truth)), bundle=open_bundle(folder), written=card,
            offline=False, workers=options.workers, _made={},
        )  # fmt: skip
        sums = task.truth_sums(built)
        save_tensors(folder / layout.TRUTH, truth | {TRUTH_SUMS: sums})
        finish()


def _generated(build: Build) -> torch.Tensor:
    """Return as many of the main model's images as the pool has rows."""
    assert isinstance(build.objective, Diffusion)
    train, count = build.data.train, len(build.data.pool)
    like = train.take(permutation(len(train), 0, "range")[:1024])[0].to(build.device)
    seeds = torch.tensor([derive_seed(build.card.seed, "generated", row) for row in range(count)])
    with repeatable(build.device):
        return build.objective.generate(build.model.eval(), like, seeds).cpu()


def _trainable(model: nn.Module) -> list[bool]:
    return [weight.requires_grad for weight in model.parameters()]


def _query_counts(task: Task[Any], truth: Tensors) -> dict[str, int]:
    splits = SPLITS if task.passes[0].has_queries else ()
    return {f"{split}_queries": len(truth[f"{split}_ids"]) for split in splits}


def fix_queries(task: Task[Any], build: Build) -> Tensors:
    """Return the pool's targets, and the rows that are test and tune queries."""
    card, data, objective = task.card, build.data, build.objective
    predictions = data.pool.labels
    if (outputs := build.truth.get("logits")) is not None:
        predictions = objective.classes(outputs) if objective.labels == "classes" else outputs
    rows = torch.arange(len(data.pool))
    is_tune = tune_rows(build)
    is_query = task.is_query(build, predictions)
    is_bool = torch.is_tensor(is_query) and is_query.dtype == torch.bool
    if not is_bool or is_query.shape != rows.shape:
        raise ConfigError(f"is_query of {task.name} must return a bool tensor [{len(rows)}].")
    test_ids = rows[is_query & ~is_tune]
    needed = getattr(task.args, "min_queries", 1)
    if len(test_ids) < needed:
        raise ConfigError(
            f"{card.id} would have too few queries: {len(test_ids)} of {int((~is_tune).sum()):,} "
            f"test rows pass the filter of {task.name}, and task_args.min_queries is {needed}. "
            "Train for longer, plant a stronger effect, or give more evaluation rows."
        )
    return {
        "targets": task.targets(build, predictions).clone(),
        "test_ids": test_ids,
        "tune_ids": rows[is_query & is_tune],
    }


def build_shard(card: Card, options: BuildOptions, shard: int, shards: int) -> int:
    """Train shard `shard` of `shards` into the caches, and return its number of models."""
    if task_for(card).generates_queries:
        raise ConfigError(
            f"A shard has no main model to generate the queries of {card.id}. Use workers or Ray."
        )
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
