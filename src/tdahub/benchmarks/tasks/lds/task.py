"""Linear datamodeling: do summed attributions predict what retraining on a subset does?"""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.stages import Additions, Build, BuildOptions, Built, Prepared
from tdahub.benchmarks.core.task import Task, TaskArgs
from tdahub.benchmarks.core.task_data import Tensors
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.tasks.lds.seal import (
    Vault,
    open_vault,
    read_seal,
    unseal,
)
from tdahub.config.card import Card
from tdahub.config.names import suggest
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.metrics import SubsetTruth, TaskType
from tdahub.objectives.base import FullObjective
from tdahub.objectives.resolving import card_objective
from tdahub.store.bundle import CHECKPOINTS
from tdahub.store.tensors import hash_tensors, load_checkpoint, load_tensors, save_tensors
from tdahub.training.plan import Plan
from tdahub.training.retraining import Retraining, Subsets
from tdahub.training.subset_cache import shared_cache_root

SUBSETS = "subsets.safetensors"
SUBSET_CHECKPOINTS = "subset_checkpoints"
ENSEMBLE = "ensemble"
# The roles of retrained models. Masks and seeds derive from these words, so they never change.
_PUBLIC, _ENSEMBLE, _SEALED = "subset", "ensemble member", "sealed subset"
_MAX_MODELS = 1_000_000
_MAX_CHECKPOINTS = 10_000  # a manifest lists no more, nor does a folder on the Hub hold more


class _Args(TaskArgs):
    subsets: int = Field(100, ge=2)
    alpha: float = Field(0.5, gt=0, lt=1)
    seeds: int = Field(1, ge=1)
    measurement: str | None = Field(None, description="by default, the objective's first")
    correlation: Literal["spearman", "kendall"] = "spearman"
    ensemble: int = Field(0, ge=0, le=_MAX_CHECKPOINTS)
    keep_checkpoints: bool = False
    sealed_subsets: int = Field(0, ge=0)

    @field_validator("measurement", "correlation", mode="before")
    @classmethod
    def _in_lower_case(cls, name: Any) -> Any:
        return name.strip().lower() if isinstance(name, str) else name

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.sealed_subsets == 1:
            raise ValueError("sealed_subsets must be 0, or at least 2 for a correlation")
        if (self.subsets + self.sealed_subsets) * self.seeds > _MAX_MODELS:
            raise ValueError(f"subsets times seeds is over the limit of {_MAX_MODELS:,} models")
        if self.keep_checkpoints and self.subsets * self.seeds > _MAX_CHECKPOINTS:
            raise ValueError(f"keep_checkpoints keeps at most {_MAX_CHECKPOINTS:,} models")
        return self


@register_task
class LinearDatamodelingTask(Task[_Args]):
    name = TaskType.LINEAR_DATAMODELING
    label = "LDS"
    summary = (
        "The rank correlation, across random subsets of the training data, of summed attributions "
        "and the output of models retrained on those subsets."
    )
    args_type = _Args
    retrains = True

    def __init__(self, card: Card) -> None:
        if not card.objective:  # Such a card's fingerprint covers the name of its measurement.
            default = {"measurement": card_objective(card).measurement()}
            card = card.model_copy(update={"task_args": default | card.task_args})
        super().__init__(card)

    def objective(self, user: UserObjects, truth: Tensors | None = None) -> FullObjective:
        objective, name = super().objective(user, truth), self.args.measurement
        if name and name not in objective.measurements:
            raise ConfigError(
                f"task_args.measurement: the objective {objective.name} has no measurement "
                f"{name!r}. {suggest(name, objective.measurements)}"
            )
        return objective

    def measurement(self, objective: FullObjective) -> str:
        return self.args.measurement or objective.measurement()

    def metric_args(self) -> dict[str, Any]:
        return {"correlation": self.args.correlation}

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        self._subset_size(len(tables["train"]))  # refused before anything is trained
        return {}

    def plan(self, prepared: Prepared, options: BuildOptions, *, dry: bool = False) -> Plan:
        return self._plan(prepared.retraining(), self._vault(options, dry))

    def _plan(self, retraining: Retraining, vault: Vault | None) -> Plan:
        card, args, rows = self.card, self.args, len(retraining.train)
        size, shared = self._subset_size(rows), shared_cache_root()
        public = Subsets(
            rows, size, args.subsets, args.seeds, card.seed, _PUBLIC, args.keep_checkpoints
        )
        families = {
            public: shared,
            Subsets(rows, size, args.ensemble, 1, card.seed, _ENSEMBLE, keep_weights=True): shared,
        }
        if vault:
            sealed = Subsets(rows, size, args.sealed_subsets, args.seeds, vault.secret, _SEALED)
            families[sealed] = vault.cache_root
        return Plan(retraining, families)

    def _vault(self, options: BuildOptions, dry: bool = False) -> Vault | None:
        """Return the place of the sealed truth, if the card has any."""
        if self.args.sealed_subsets:
            return open_vault(options.destination, options.sealed_dir, create=not dry)
        if options.sealed_dir:
            raise ConfigError(
                f"A sealed_dir is given, but {self.card.id} seals nothing. "
                "Set task_args.sealed_subsets."
            )
        return None

    def extend(self, build: Build) -> Additions:
        vault, retraining = self._vault(build.options), build.retraining()
        if build.user.train_fn:
            # No hash sees all that a function does. What it made of the whole data shows more.
            main = hash_tensors(build.model.state_dict())
            retraining = replace(retraining, origin={**retraining.origin, "main": main})
        plan = self._plan(retraining, vault)
        plan.run(plan.jobs(), workers=build.options.workers, ray=build.options.ray)
        truth = self._to_store(plan.truth(_PUBLIC), build)
        save_tensors(build.folder / SUBSETS, truth)
        # These are last checkpoints, so they have the rate of the main model's last.
        last = max((build.folder / CHECKPOINTS).glob("*.safetensors"))
        lr = load_checkpoint(plan.retraining.fresh_model(0), last)
        for subset, repeat, weights in plan.weights(_PUBLIC):
            name = f"{SUBSET_CHECKPOINTS}/subset_{subset:05}_seed_{repeat}.safetensors"
            save_tensors(build.folder / name, weights, {"lr": repr(lr)})
        for member, _, weights in plan.weights(_ENSEMBLE):
            name = f"{ENSEMBLE}/model_{member:05}.safetensors"
            save_tensors(build.folder / name, weights, {"lr": repr(lr)})
        if vault:
            vault.seal(self._to_store(plan.truth(_SEALED), build), build.folder)
        return Additions(notes={"subset_models": _quality(truth["logits"], build)})

    def ground_truth(self, built: Built, queries: Queries) -> SubsetTruth:
        return self._truth_of(built.once(_public_subsets), built, queries)

    def seal(self, built: Built) -> str | None:
        return read_seal(built.bundle) if self.args.sealed_subsets else None

    def sealed_truth(self, built: Built, queries: Queries, sealed_dir: Any = None) -> SubsetTruth:
        if not self.args.sealed_subsets:
            return super().sealed_truth(built, queries)
        return self._truth_of(unseal(built.bundle, sealed_dir), built, queries)

    def _to_store(self, subsets: Tensors, build: Build) -> Tensors:
        """Add the outcomes under a user's objective, so that scoring does not need its code."""
        if (objective := build.objective).given is objective:
            return subsets
        outcomes = objective.outcomes(subsets["logits"].clone(), build.data.pool.labels)
        return {**subsets, "outcomes": outcomes}

    def _truth_of(self, stored: Tensors, built: Built, queries: Queries) -> SubsetTruth:
        if "outcomes" in stored:
            outcomes = stored["outcomes"][:, :, queries.ids]
        else:
            outputs, name = stored["logits"][:, :, queries.ids], self.measurement(built.objective)
            outcomes = built.objective.outcomes(outputs, queries.targets, name)
        return SubsetTruth(stored["masks"].clone(), outcomes)

    def offered(self, built: Built) -> dict[str, Any]:
        return {"ensemble": built.bundle.files_in(ENSEMBLE)} if self.args.ensemble else {}

    def _subset_size(self, rows: int) -> int:
        size = round(self.args.alpha * rows)
        if not 0 < size < rows:
            raise ConfigError(
                f"task_args.alpha {self.args.alpha} of {rows:,} training rows is {size:,} rows, "
                "which makes all subsets the same. Move it towards 0.5."
            )
        return size


def _quality(outputs: Tensor, build: Build) -> dict[str, float]:
    """Summarise how good the models are that gave `outputs` ``[S, M, P, ...]`` on the pool."""
    rows = torch.arange(len(build.data.eval))
    targets = build.data.eval.take(rows)[1]
    models = [build.objective.quality(each[rows], targets) for each in outputs.flatten(0, 1)]
    return {"count": len(models)} | {
        f"{word}_{figure}": summary([model[figure] for model in models])
        for figure in models[0]
        for word, summary in (("mean", fmean), ("lowest", min), ("highest", max))
    }


def _public_subsets(built: Built) -> Tensors:
    return load_tensors(built.bundle.file(SUBSETS))
