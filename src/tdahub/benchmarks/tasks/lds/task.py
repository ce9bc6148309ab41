"""Linear datamodeling: do summed attributions predict what retraining on a subset does?"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.architecture import Architecture
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.task import Build, Built, Task, TaskData, Tensors
from tdahub.benchmarks.core.user_objects import Own
from tdahub.benchmarks.tasks.lds.seal import (
    Folder,
    Vault,
    open_vault,
    read_seal,
    unseal,
)
from tdahub.config.card import Card
from tdahub.config.strict import Strict
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.metrics import SubsetTruth, TaskType
from tdahub.models.measurement import measure
from tdahub.store.bundle import CHECKPOINTS
from tdahub.store.manifest import hash_json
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


class _Args(Strict):
    subsets: int = Field(100, ge=2)
    alpha: float = Field(0.5, gt=0, lt=1)
    seeds: int = Field(1, ge=1)
    measurement: Literal["margin", "log_prob"] = "margin"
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


class LinearDatamodelingRules(Task[_Args]):
    name = TaskType.LINEAR_DATAMODELING
    summary = (
        "The rank correlation, across random subsets of the training data, of summed attributions "
        "and the output of models retrained on those subsets."
    )
    args_type = _Args
    kinds = ("tensors", "text", "generation")
    _loaded: tuple[Path, Tensors] | None = None

    def __init__(self, card: Card) -> None:
        if card.kind == "generation":
            args = {"measurement": "log_prob"} | card.task_args
            card = card.model_copy(update={"task_args": args})
        super().__init__(card)
        if card.kind == "generation" and self.args.measurement != "log_prob":
            raise ConfigError("A language model's measurement is log_prob. Remove the key.")

    @property
    def measurement(self) -> str:
        return self.args.measurement

    def metric_args(self) -> dict[str, Any]:
        return {"correlation": self.args.correlation}

    def choose(self, tables: dict[str, Table]) -> Tensors:
        self._subset_size(len(tables["train"]))  # refused before anything is trained
        return {}

    def plan(self, retraining: Retraining, vault: Vault | None) -> Plan:
        """Return all the retraining that the card asks for."""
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

    def vault(
        self, destination: Path, sealed_dir: Folder | None, *, create: bool = True
    ) -> Vault | None:
        """Return the place of the sealed truth of the bundle at `destination`, if it has any."""
        if self.args.sealed_subsets:
            return open_vault(destination, sealed_dir, create=create)
        if sealed_dir:
            raise ConfigError(
                f"A sealed_dir is given, but {self.card.id} seals nothing. "
                "Set task_args.sealed_subsets."
            )
        return None

    def extend(self, build: Build) -> None:
        vault = self.vault(build.destination, build.options.get("sealed_dir"))
        retraining = retraining_of(
            self.card, build.data, build.architecture, build.device, build.own
        )
        if build.own.train_fn:
            # No hash sees all that a function does. What it made of the whole data shows more.
            main = hash_tensors(build.model.state_dict())
            retraining = replace(retraining, origin={**retraining.origin, "main": main})
        plan = self.plan(retraining, vault)
        plan.run(plan.jobs(), workers=build.options.get("workers"), ray=build.options.get("ray"))
        truth = plan.truth(_PUBLIC)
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
            vault.seal(plan.truth(_SEALED), build.folder)
        figure, values = "log_prob", truth["logits"][..., 0]
        if self.kind != "generation":
            figure, values = "accuracy", truth["logits"].argmax(-1) == build.data.pool.labels
        means = values[..., : len(build.data.eval)].double().mean(-1)
        build.notes["subset_models"] = {
            "count": means.numel(),
            f"mean_{figure}": means.mean().item(),
            f"lowest_{figure}": means.min().item(),
        }

    def ground_truth(self, built: Built, queries: Queries) -> SubsetTruth:
        path = built.bundle.file(SUBSETS)
        if not self._loaded or self._loaded[0] != path:
            self._loaded = path, load_tensors(path)
        return self.truth_of(self._loaded[1], queries)

    def truth_of(self, stored: Tensors, queries: Queries) -> SubsetTruth:
        logits = stored["logits"][:, :, queries.ids]
        if self.kind == "generation":  # what is stored is the measurement itself
            return SubsetTruth(stored["masks"].clone(), logits[..., 0])
        outcomes = measure(logits, queries.targets, self.measurement)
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


def retraining_of(
    card: Card, data: TaskData, architecture: Architecture, device: torch.device, own: Own
) -> Retraining:
    origin = {**architecture.origin, **own.origin}
    if architecture.transformer:
        origin["settings"] = hash_json(architecture.transformer.settings)
    return Retraining(
        *architecture.factory, card.training, data.train.plain(), data.pool, device, own.train_fn,
        origin,
    )  # fmt: skip


class LinearDatamodeling(Benchmark, rules=LinearDatamodelingRules):
    """Compares attributions with models retrained from scratch on random subsets of the data."""

    _task: LinearDatamodelingRules

    @property
    def seal(self) -> str | None:
        """The SHA-256 of the sealed truth, or None if the card has no ``sealed_subsets``."""
        return read_seal(self._built.bundle) if self._task.args.sealed_subsets else None

    def sealed_truth(self, queries: Queries, sealed_dir: Folder | None = None) -> SubsetTruth:
        """Return the truth of the sealed subsets, once it is found to match `seal`.

        `sealed_dir` is the folder that the build wrote, or one that holds ``<id>.sealed``.
        By default it is looked for beside the bundle.
        """
        if not self._task.args.sealed_subsets:
            raise ConfigError(f"{self.config.id} has no sealed truth: it has no sealed_subsets.")
        return self._task.truth_of(unseal(self._built.bundle, sealed_dir), queries)
