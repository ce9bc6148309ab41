"""Linear datamodeling: do summed attributions predict what retraining on a subset does?"""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator
from torch import nn

from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Queries
from tdahub.benchmarks.core.stages import Additions, Build, Built, Prepared
from tdahub.benchmarks.tasks.causal.base import RunArgs
from tdahub.benchmarks.tasks.causal.imported_truth import TruthFiles
from tdahub.benchmarks.tasks.causal.stored_subsets import PUBLIC, SEALED, StoredSubsets
from tdahub.config.card import Card
from tdahub.errors import ConfigError
from tdahub.metrics import TaskType
from tdahub.objectives.resolving import card_objective
from tdahub.store.bundle import CHECKPOINTS, Bundle
from tdahub.store.tensors import save_checkpoint, stored_rate
from tdahub.training.subsets import Subsets

SUBSET_CHECKPOINTS = "subset_checkpoints"
ENSEMBLE = "ensemble"
_ENSEMBLE = "ensemble member"  # Masks and seeds derive from this role, so it never changes.
_NOT_ABOUT_RETRAINING = ("truth", "measurement", "correlation")
_MAX_MODELS = 1_000_000
_MAX_CHECKPOINTS = 10_000  # a manifest lists no more, nor does a folder on the Hub hold more


class _DatamodelingArgs(RunArgs):
    truth: TruthFiles | None = None  # in place of every argument that says how to retrain
    subsets: int = Field(100, ge=2)
    alpha: float = Field(0.5, gt=0, lt=1)
    correlation: Literal["spearman", "kendall"] = "spearman"
    ensemble: int = Field(0, ge=0, le=_MAX_CHECKPOINTS)
    keep_checkpoints: bool = False
    sealed_subsets: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.truth and (extra := sorted(self.model_fields_set - {*_NOT_ABOUT_RETRAINING})):
            raise ValueError(
                "with truth, the files give the subsets, and nothing is retrained or sealed. "
                f"Remove {', '.join(extra)}"
            )
        if self.sealed_subsets == 1:
            raise ValueError("sealed_subsets must be 0, or at least 2 for a correlation")
        if (self.subsets + self.sealed_subsets) * self.seeds > _MAX_MODELS:
            raise ValueError(f"subsets times seeds is over the limit of {_MAX_MODELS:,} models")
        if self.keep_checkpoints and self.subsets * self.seeds > _MAX_CHECKPOINTS:
            raise ValueError(f"keep_checkpoints keeps at most {_MAX_CHECKPOINTS:,} models")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        plain = dump(self)
        return {key: plain[key] for key in plain if not self.truth or key in _NOT_ABOUT_RETRAINING}


@register_task
class LinearDatamodelingTask(StoredSubsets[_DatamodelingArgs]):
    name = TaskType.LINEAR_DATAMODELING
    label = "LDS"
    summary = (
        "The rank correlation, across random subsets of the training data, of summed attributions "
        "and the output of models retrained on those subsets."
    )
    args_type = _DatamodelingArgs

    def __init__(self, card: Card) -> None:
        if not card.objective:  # Such a card's fingerprint covers the name of its measurement.
            default = {"measurement": card_objective(card).measurement()}
            card = card.model_copy(update={"task_args": default | card.task_args})
        super().__init__(card)
        self.label = "LDS" if self.fresh_runs else "fixed LDS"
        self.seals = self.args.sealed_subsets > 0
        self.credit = self.args.truth.credit if self.args.truth else None

    def metric_args(self) -> dict[str, Any]:
        return {"correlation": self.args.correlation}

    def check(self, prepared: Prepared) -> None:
        super().check(prepared)
        if self.args.truth:
            self.args.truth.check(len(prepared.data.train), len(prepared.data.pool))

    def extend(self, build: Build) -> Additions:
        if self.args.truth:
            return self.args.truth.store(build, self.measurement(build.objective))
        return super().extend(build)

    def changed_files(self, bundle: Bundle) -> list[str]:
        return self.args.truth.changed_since(bundle) if self.args.truth else []

    def caveats(self, built: Built, queries: Queries) -> list[str]:
        imported = self.args.truth.caveats(built.bundle, built.objective) if self.args.truth else []
        return [*super().caveats(built, queries), *imported]

    def families(self, rows: int) -> list[Subsets]:
        if self.args.truth:
            return []
        args, seed, size = self.args, self.card.seed, self._subset_size(rows)
        keep = args.keep_checkpoints
        return [
            Subsets(rows, size, args.subsets, args.seeds, seed, PUBLIC, keep, self.main_seed),
            Subsets(rows, size, args.ensemble, 1, seed, _ENSEMBLE, keep_weights=True),
        ]

    def sealed_family(self, rows: int, secret: int) -> Subsets:
        changes: dict[str, Any] = {"seed": secret, "purpose": SEALED, "keep_weights": False}
        return replace(self.families(rows)[0], count=self.args.sealed_subsets, **changes)

    def keep_model(self, build: Build, model: nn.Module, family: Subsets, number: int) -> None:
        repeat, subset = divmod(number, family.count)
        name = f"{SUBSET_CHECKPOINTS}/subset_{subset:05}_seed_{repeat}"
        if family.purpose == _ENSEMBLE:
            name = f"{ENSEMBLE}/model_{subset:05}"
        # These are last checkpoints, so they have the rate of the main model's last.
        lr = stored_rate(max((build.folder / CHECKPOINTS).glob("*.safetensors")))
        assert lr is not None
        path = build.folder / f"{name}.safetensors"
        save_checkpoint(path, model, lr, frozen_once=build.architecture.frozen_once)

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
