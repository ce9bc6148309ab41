"""A benchmark before, during and after its build, as the frozen values that tasks are given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from tdahub._randomness import derive_seed
from tdahub.benchmarks.core.architecture import Architecture
from tdahub.benchmarks.core.model_checks import check_model, check_objective, freeze_as_built
from tdahub.benchmarks.core.rows import Queries, TaskData, Tensors
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.config.card import Card
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.metrics.truth import Retrained, SubsetTruth
from tdahub.objectives.base import FullObjective
from tdahub.store.bundle import EVIDENCE, Bundle
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import load_checkpoint
from tdahub.training.predict import predict
from tdahub.training.reproduction import arithmetic, require_learning_from_rows
from tdahub.training.retrainer import Retrainer
from tdahub.training.retraining import Retraining
from tdahub.training.scheduler import Scheduler, same_within_rounding
from tdahub.training.workers import Workers

_T = TypeVar("_T")


@dataclass(frozen=True)
class BuildOptions:
    """Where and how a build does its work. None of it changes the card's meaning."""

    destination: Path
    device: str | torch.device = "cpu"
    sealed_dir: str | PathLike[str] | None = None
    workers: Workers = field(default_factory=Workers)


@dataclass(frozen=True, eq=False)
class Prepared:
    """The planted data, the kind of model and its objective. `truth` holds the task's choices."""

    card: Card
    data: TaskData
    truth: Tensors
    architecture: Architecture
    objective: FullObjective
    user: UserObjects
    device: torch.device

    def classes(self, model: nn.Module, rows: Examples) -> Tensor:
        """Return the ``[N]`` classes that `model` predicts."""
        return self.objective.classes(predict(model, rows, self.objective))

    @property
    def adopted(self) -> bool:
        """Whether the main model was given as checkpoints, and not trained by the build."""
        return bool(self.user.checkpoints)

    def untrained_outputs(self) -> list[float]:
        """Return a few, of a user's model that the card's recipe trains. It may read any file."""
        if not (self.card.training and self.architecture.is_users) or self.adopted:
            return []
        rows = self.data.pool.subset(torch.tensor([0]))
        return predict(self.architecture.fresh(0), rows, self.objective).flatten()[:16].tolist()

    def retraining(self) -> Retraining:
        return self._retraining(self.architecture)

    def _retraining(self, architecture: Architecture) -> Retraining:
        data = self.data
        origin = {**architecture.origin, **self.user.origin(self.card)}
        if architecture.transformer:
            origin["settings"] = hash_json(architecture.transformer.settings)
        return Retraining(
            *architecture.factory, self.card.training, data.train.plain(), data.pool, self.device,
            self.user.train_fn, origin, self.objective, self.adopted, self.truth.get("targets"),
        )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Build(Prepared):
    """A build in progress, with its main `model`.

    Files written under `folder` join the bundle, and ``.safetensors`` ones its fingerprint.
    """

    folder: Path
    options: BuildOptions
    model: nn.Module

    def scheduler(self) -> Scheduler:
        """Return what retrains, once that is seen to be what trained the main model."""
        retraining, workers = self.retraining(), self.options.workers
        if not (self.adopted or retraining.train_fn):
            return Scheduler(retraining, workers)
        if self.adopted:  # Otherwise the function was tried before it trained the main model.
            require_learning_from_rows(retraining, self.card.seed)
        own = None if self.adopted else arithmetic(self.device)
        return Retrainer(retraining, self.truth["logits"], self.card.seed, workers, own).scheduler


@dataclass(frozen=True)
class Additions:
    """What a task adds to a build: `truth` to truth.safetensors, and `notes` to evidence.json."""

    truth: Tensors = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Built(Prepared):
    """A verified bundle with its data.

    Beside the task's own tensors, `truth` holds the pool's ``logits [P, C]`` and ``targets [P]``,
    ``test_ids`` and ``tune_ids``. The logits are whatever the objective stores of outputs.
    `written` is the card as its user wrote it, which unlike the stored one may name local paths.
    """

    bundle: Bundle
    written: Card
    offline: bool
    workers: Workers
    _made: dict[object, Any]

    @property
    def adopted(self) -> bool:
        return "checkpoints" in self.bundle.read_json(EVIDENCE).get("origin", {})

    def model(self, checkpoint: Path | None = None) -> nn.Module:
        """Return a new model in eval mode, by default with the trained weights."""
        trained = self.bundle.checkpoints[-1]
        check_objective(self.objective, self.card, self.data, self.truth)
        with torch.inference_mode(False):
            model = self.architecture.blank(checkpoint or trained)
            load_checkpoint(model, checkpoint or trained)
            freeze_as_built(model, self.card, self.truth)
            if checkpoint in (None, trained):
                check_model(model.eval(), self.objective, self.card, self.data, self.truth)
            return model.to(self.device).eval()

    def retraining(self) -> Retraining:
        """Return what repeats the build's training, or say what it would take to."""
        card, user = self.card, self.user
        if not card.training and not user.train_fn:
            raise ConfigError(
                f"{card.id} cannot retrain, as its card has no training section. If it was built "
                "with a train_fn, pass that to load_pretrained."
            )
        if card.training and user.train_fn:
            raise ConfigError(f"{card.id} is trained by its card's recipe. Leave out train_fn=.")
        user.check_for_training()
        self.model()  # an architecture or an objective that is missing or has changed is refused
        return self._retraining(self.architecture.to_retrain(self.written.model, self.offline))

    def require_same_training(self) -> None:
        """Refuse a bundle that the user's code, though its hash is the same, no longer builds."""
        now, then = self.untrained_outputs(), self.bundle.read_json(EVIDENCE).get("untrained")
        is_same_start = not then or same_within_rounding(torch.tensor(now), torch.tensor(then))
        if (self.user.train_fn and not self.adopted) or not is_same_start:
            self.once(retrainer)  # which trains on all rows, and refuses another model

    def retrained(
        self,
        keep: Tensor,
        rows: Tensor,
        seeds: int,
        fixed: bool,
        measurement: str,
        by_token: bool = False,
    ) -> Retrained:
        """Return ``[S, K, J]`` for the pool's `rows` ``[K, J]``, after training on `keep`."""
        # Every mask gets the same seeds, so that two of them differ by their rows alone.
        fresh = [derive_seed(self.card.seed, "retrain", repeat) for repeat in range(seeds)]
        chosen = [self.card.seed] if fixed else fresh
        return self.once(retrainer).retrained(keep, rows, chosen, fixed, measurement, by_token)

    def subset_truth(self, stored: Tensors, queries: Queries, measurement: str) -> SubsetTruth:
        """Return the truth of `queries`, from `stored` masks and their outcomes or logits."""
        if "outcomes" in stored:
            outcomes = stored["outcomes"][:, :, queries.ids]
        else:
            outputs = stored["logits"][:, :, queries.ids]
            outcomes = self.objective.outcomes(outputs, queries.targets, measurement)
        return SubsetTruth(stored["masks"].clone(), outcomes)

    def once(self, make: Callable[[Self], _T]) -> _T:
        """Return ``make(self)``, which is called only the first time that it is asked for."""
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]


@torch.inference_mode(False)
def retrainer(built: Built) -> Retrainer:
    require_learning_from_rows(retraining := built.retraining(), built.card.seed)
    recorded = built.bundle.read_json(EVIDENCE).get("arithmetic")
    return Retrainer(retraining, built.truth["logits"], built.card.seed, built.workers, recorded)
