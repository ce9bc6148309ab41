"""Training a benchmark's main model, once: finished work is found again, not redone."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tdahub._progress import notice
from tdahub.benchmarks.build.adopted_model import adopt
from tdahub.benchmarks.core.stages import Build
from tdahub.config import settings
from tdahub.errors import IntegrityError
from tdahub.store.bundle import CHECKPOINTS, write_json
from tdahub.store.disk import atomic_path
from tdahub.store.manifest import FROZEN, hash_json, list_files
from tdahub.store.tensors import load_checkpoint, save_checkpoint
from tdahub.training.reproduction import require_learning_from_rows
from tdahub.training.single import train_model
from tdahub.training.train_fn import train_by

History = list[dict[str, float]]

# Hidden files of a build in progress. They are no part of the bundle.
_RECIPE, _SNAPSHOT, _TRAINED = WORKING_FILES = (".recipe", ".snapshot", ".trained.json")
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, IntegrityError)
# A model with fewer weights gains little from more threads.
_THREADED_WEIGHTS = 2**20


def claim(folder: Path, recipe: str) -> None:
    """Empty `folder`, unless the work in it is an earlier attempt at this `recipe`."""
    with suppress(*_UNREADABLE):
        if json.loads((folder / _RECIPE).read_bytes()) == recipe:
            return
    shutil.rmtree(folder, ignore_errors=True)
    write_json(folder / _RECIPE, recipe)


def train_main(build: Build) -> History:
    """Train ``build.model`` and write its checkpoints, and return the record of each epoch."""
    checkpoints, shared = build.folder / CHECKPOINTS, _shared_record(build)
    history = _finished(build, checkpoints)
    if history is None and shared:
        history = _copied(shared, checkpoints)
    if history is None:
        history = _trained(build, checkpoints)
    else:
        load_checkpoint(build.model.to(build.device).eval(), max(checkpoints.glob("epoch_*")))
    frozen = [name for name, weight in build.model.named_parameters() if not weight.requires_grad]
    record = {"history": history, "checkpoints": _hashes(checkpoints), "frozen": frozen}
    write_json(build.folder / _TRAINED, record)
    (build.folder / _SNAPSHOT).unlink(missing_ok=True)
    if shared:
        finished = build.options.destination.absolute() / CHECKPOINTS
        write_json(shared, record | {"folder": str(finished)})
    return history


def _trained(build: Build, checkpoints: Path) -> History:
    card, model, data = build.card, build.model, build.data

    def keep(epoch: int, lr: float) -> None:
        path = checkpoints / f"epoch_{epoch:06}.safetensors"
        save_checkpoint(path, model, lr, frozen_once=build.architecture.frozen_once)

    if build.user.checkpoints:
        adopt(build, keep)
        return []
    if build.user.train_fn:
        require_learning_from_rows(build.retraining(), card.seed)
        train_by(
            build.user.train_fn, model, data.train.plain(), card.seed, build.device, build.objective
        )
        keep(1, 1.0)
        return []
    assert card.training
    return train_model(
        model, data.train, card.training, card.seed, device=build.device, val=data.val,
        on_checkpoint=keep, snapshot=build.folder / _SNAPSHOT, objective=build.objective,
        threads=_threads(build),
    )  # fmt: skip


def _threads(build: Build) -> int:
    """Return all of torch's threads, unless something relies on the rounding of one.

    Retraining has one thread a model. A fixed run repeats the main run, and so does the check of a
    user's model. The cards of a group share one model, and any of them may have a fixed run.
    """
    card, size = build.card, sum(weight.numel() for weight in build.model.parameters())
    is_repeated = card.task_args.get("run") == "fixed" or build.architecture.is_users
    if is_repeated or card.explanations_group or size < _THREADED_WEIGHTS:
        return 1
    return torch.get_num_threads()


def _hashes(checkpoints: Path) -> dict[str, str]:
    return {name: entry.sha256 for name, entry in list_files(checkpoints).items()}


def _finished(build: Build, checkpoints: Path) -> History | None:
    with suppress(*_UNREADABLE):
        record = json.loads((build.folder / _TRAINED).read_bytes())
        if record["checkpoints"] == _hashes(checkpoints):
            # A train_fn may have frozen weights, and no checkpoint shows that.
            for name, weight in build.model.named_parameters():
                weight.requires_grad_(name not in record["frozen"])
            return record["history"]
    return None


def _shared_record(build: Build) -> Path | None:
    """Return the note of where a fine-tuning of this card's ``explanations_group`` lies."""
    card, transformer, data = build.card, build.architecture.transformer, build.data
    if not (card.explanations_group and transformer and card.training) or build.user.checkpoints:
        return None
    own = build.user.origin(card) if build.user.model else {}
    recipe: list[Any] = [
        card.model_dump(mode="json", include={"explanations_group", "seed", "model", "training"}),
        [
            build.architecture.origin | own,
            transformer.settings,
            build.device.type,
            torch.__version__,
        ],
        build.objective.identity(),
        [rows and rows.content_hash() for rows in (data.train, data.val)],
    ]
    return settings.home() / "trained" / f"{hash_json(recipe)[:32]}.json"


def _copied(shared: Path, checkpoints: Path) -> History | None:
    try:
        record = json.loads(shared.read_bytes())
        folder = Path(record["folder"])
        if _hashes(folder) != record["checkpoints"]:
            return None
    except _UNREADABLE:
        return None
    notice(f"Using the model that was trained for {folder.parent.name}")
    copies = {folder / name: checkpoints / name for name in record["checkpoints"]}
    copies |= dict.fromkeys(folder.parent.glob(FROZEN), checkpoints.parent / FROZEN)
    for source, target in copies.items():
        with atomic_path(target) as part:
            shutil.copyfile(source, part)
    return record["history"]
