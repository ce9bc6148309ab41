"""What a task decides. Building, storing, loading and scoring are the same for all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from tdahub._randomness import permutation
from tdahub.benchmarks.core.architecture import Architecture
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.user_objects import Own
from tdahub.config.card import Card, Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.config.strict import Strict
from tdahub.data.examples import Examples, PlantedExamples
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.metrics.truth import RelevanceTruth, Truth
from tdahub.store.bundle import Bundle

Tensors = dict[str, Tensor]
TUNE_SHARE = 5  # one row in five


class NoArgs(Strict):
    """The ``task_args`` of a task that has none."""


class FilterArgs(Strict):
    """The ``task_args`` of every task that keeps only some evaluation rows as queries."""

    min_queries: PositiveInt = 10


@dataclass(frozen=True)
class TaskData:
    """A benchmark's data, with the task's changes in place.

    `pool` holds every possible query: `eval`, then the card's ``tune_dataset`` if it has one.
    `held_out` is the evaluation data as accuracy is measured on it, with nothing planted.
    `classes` are the labels as read, for ``"train"`` and ``"pool"``.
    """

    train: PlantedExamples
    eval: PlantedExamples
    pool: Examples
    held_out: Examples
    val: Examples | None
    classes: Tensors


@dataclass(frozen=True)
class Build:
    """A build in progress, as a task sees it once `model` is trained.

    Files written under `folder` join the bundle, and ``.safetensors`` ones its fingerprint.
    `destination` is where the finished bundle will be. `options` say how to do the work, and
    never change its result. What a task adds to `notes` is kept in evidence.json.
    """

    folder: Path
    destination: Path
    data: TaskData
    truth: Tensors
    device: torch.device
    options: Mapping[str, Any]
    architecture: Architecture
    model: nn.Module
    own: Own
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Built:
    """A verified bundle with its data and its truth.safetensors.

    `truth` holds what `Task.choose` returned, and ``logits [P, C]`` and ``targets [P]`` of the
    pool, ``test_ids`` and ``tune_ids``. For generation the logits are the answers' measurement.
    """

    bundle: Bundle
    data: TaskData
    truth: Tensors
    architecture: Architecture


_Args = TypeVar("_Args", bound=Strict)


class Task(Generic[_Args]):
    """The rules of one task, for one card. The defaults plant nothing and keep every query."""

    name: ClassVar[str]
    summary: ClassVar[str]
    args_type: ClassVar[type[Strict]] = NoArgs
    passes: ClassVar[Literal["queries", "self_influence", "randomized"]] = "queries"
    ranked: ClassVar[bool] = True
    takes_tune_dataset: ClassVar[bool] = True
    needs_eval_dataset: ClassVar[bool] = True
    kinds: ClassVar[tuple[Kind, ...]] = ("tensors", "text")
    trains: ClassVar[bool] = True
    example_explainer: ClassVar[str] = "GradDot"
    args: _Args

    def __init__(self, card: Card) -> None:
        args: Any = self.args_type.parse(card.task_args, f"task_args of {card.id} ({self.name})")
        self.args = args
        normalised = args.model_dump(mode="json", exclude_none=True)
        self.card = card.model_copy(update={"task_args": normalised})
        if card.tune_dataset and not self.takes_tune_dataset:
            raise ConfigError(f"{self.name} makes its own tune split. Remove tune_dataset.")
        if self.needs_eval_dataset and not card.eval_dataset:
            raise ConfigError(f"The card {card.id} needs eval_dataset: the rows to query.")
        if self.trains and card.kind not in self.kinds:
            needed = "model: {name: transformers} with head: causal_lm"
            needed = needed if card.kind != "generation" else "a classifier, not head: causal_lm"
            raise ConfigError(f"{self.name} needs {needed}.")

    @property
    def kind(self) -> Kind:
        return self.card.kind

    @property
    def measurement(self) -> str:
        return "log_prob" if self.kind == "generation" else "margin"

    def tokenizer(self) -> Any:
        """Return the tokenizer of a task that `trains` nothing, and so has no model to ask."""
        raise NotImplementedError

    def metric_args(self) -> dict[str, Any]:
        """Return keyword arguments for the official metric."""
        return {}

    def datasets(self) -> dict[str, DatasetSpec]:
        """Return the data to read, by role."""
        specs = {
            role: getattr(self.card, f"{role}_dataset") for role in ("train", "eval", "val", "tune")
        }
        return {role: spec for role, spec in specs.items() if spec}

    def choose(self, tables: dict[str, Table]) -> Tensors:
        """Make the task's random choices, once. ``planted`` lists the changed training rows."""
        return {}

    def plant(self, tables: dict[str, Table], truth: Tensors) -> Tensor | None:
        """Apply the choices to `tables` in place, and return the changed evaluation rows.

        A task that changes evaluation inputs keeps the clean ones as ``tables["held_out"]``.
        """
        return None

    def targets(self, labels: Tensor, predictions: Tensor) -> Tensor:
        """Return the ``[P]`` classes to attribute."""
        return labels

    def is_query(self, labels: Tensor, predictions: Tensor) -> Tensor:
        """Return which ``[P]`` rows of the pool may be queries."""
        return torch.ones_like(labels, dtype=torch.bool)

    def keeps(self, build: Build) -> Tensor | None:
        """Return which ``[P]`` rows may be queries, where that takes more than predictions."""
        return None

    def extend(self, build: Build) -> None:
        """Add the task's own files to the bundle. This runs again when a build is resumed."""

    def ground_truth(self, built: Built, queries: Queries) -> Truth:
        return None

    def offered(self, built: Built) -> dict[str, Any]:
        """Return further arguments for explainers whose constructors name them."""
        return {}

    def evidence(self, model: nn.Module, data: TaskData, truth: Tensors) -> dict[str, float]:
        """Return figures that show whether `model` learnt what was planted."""
        return {}

    def _draw(self, rows: Tensor, fraction: float, what: str) -> Tensor:
        """Return a random `fraction` of `rows`, in order."""
        count = round(fraction * len(rows))
        if not count:
            raise ConfigError(
                f"task_args.fraction {fraction} of {len(rows):,} {what} is no row. Raise it."
            )
        return rows[permutation(len(rows), self.card.seed, self.name)[:count]].sort().values


def share(flags: Tensor) -> float:
    """Return the share of `flags` that are true."""
    return int(flags.sum()) / max(len(flags), 1)


def planted_truth(built: Built, queries: Queries) -> RelevanceTruth:
    """Return the truth in which the planted rows are relevant to every query."""
    relevant = torch.zeros(len(built.data.train), dtype=torch.bool)
    relevant[built.truth["planted"]] = True
    return RelevanceTruth(relevant.repeat(len(queries), 1))
