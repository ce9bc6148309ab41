"""What a task decides. Building, storing, loading and scoring are the same for all."""

from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tdahub._randomness import permutation
from tdahub.benchmarks.core.architecture import Architecture, architecture_for
from tdahub.benchmarks.core.model_checks import model_figures, stored_objective
from tdahub.benchmarks.core.passes import Pass
from tdahub.benchmarks.core.rows import Draw, Queries, Tensors
from tdahub.benchmarks.core.stages import Additions, Build, BuildOptions, Built, Prepared
from tdahub.benchmarks.core.user_objects import HASHED, UserObjects
from tdahub.config.card import Card
from tdahub.config.dataset import DatasetSpec
from tdahub.config.strict import Strict
from tdahub.data.table import Table
from tdahub.errors import ConfigError, IntegrityError, MetricError
from tdahub.metrics.truth import RelevanceTruth, Truth
from tdahub.models.registry import is_registered
from tdahub.objectives.base import OBJECTIVES, FullObjective
from tdahub.objectives.resolving import card_objective
from tdahub.store.bundle import EVIDENCE, MODEL, Bundle
from tdahub.store.code_hash import hash_code
from tdahub.store.manifest import hash_json
from tdahub.training.retraining import Run
from tdahub.training.subsets import Subsets

TUNE_SHARE = 5  # one row in five
TRUTH_SUMS, _SUMMED_QUERIES = "truth_sums", 8


class TaskArgs(Strict):
    """The ``task_args`` of a card, as a pydantic model that refuses unknown keys."""


class FilterArgs(TaskArgs):
    """The ``task_args`` of every task that keeps only some evaluation rows as queries."""

    min_queries: PositiveInt = 10


_Args = TypeVar("_Args", bound=Strict)


class Task(Generic[_Args]):
    """The rules of one task, for one card. The defaults plant nothing and keep every query.

    A task of your own sets `name` and `summary`, and may set `args_type` and `ranked`. It may
    define `choose`, `plant`, `is_query`, `targets`, `ground_truth`, `metric_args` and
    `sanity_check`. The other members serve the built-in tasks, and may change.

    Attributes
    ----------
    name, summary
        What cards call the task, and one sentence that says what its score is.
    args_type, args
        A subclass of `TaskArgs`, and the card's ``task_args`` as an instance of it.
    ranked
        False for a diagnostic, on which no score is the best.
    card
        The card, with the defaults of `args` filled in.
    """

    name: ClassVar[str]
    summary: str
    args_type: ClassVar[type[Strict]] = TaskArgs
    ranked: ClassVar[bool] = True
    args: _Args
    card: Card

    # A column's heading, short enough for eight tasks in 100 characters. By default, the name.
    label: str = ""
    passes: tuple[Pass, ...] = (Pass(),)
    # Data sets that a card must not name, since the task makes them.
    makes: ClassVar[tuple[str, ...]] = ()
    # Whether the build retrains, and so can be spread over machines and can seal its truth.
    retrains: ClassVar[bool] = False
    # Whether nothing in the bundle gives away which rows score well.
    hides_truth: ClassVar[bool] = False
    relabels: ClassVar[bool] = False
    example_explainer: ClassVar[str] = "GradDot"
    # Whether the truth comes from runs with other initial weights than the main one's.
    fresh_runs: bool = False
    # Whether the build keeps a part of the truth outside the bundle.
    seals: bool = False
    # Whether the main model generates the queries, in place of the evaluation rows.
    generates_queries: bool = False
    # Who computed the truth, if the build did not.
    credit: str | None = None

    def __init__(self, card: Card) -> None:
        args: Any = self.args_type.parse(card.task_args, f"task_args of {card.id} ({self.name})")
        self.args, self.kind = args, card.kind
        normalised = args.model_dump(mode="json", exclude_none=True)
        self.card = card.model_copy(update={"task_args": normalised})
        for key in self.makes:
            if getattr(card, key):
                split = key.removesuffix("_dataset")
                raise ConfigError(f"{self.name} makes its own {split} split. Remove {key}.")
        if not card.eval_dataset and "eval_dataset" not in self.makes:
            raise ConfigError(f"The card {card.id} needs eval_dataset: the rows to query.")

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        """Make the task's random choices, once, as tensors that the bundle stores.

        `tables` are by role: ``"train"``, ``"eval"`` and, if the card has them, ``"val"`` and
        ``"tune"``. List the training rows that `plant` changes under the key ``"planted"``.
        """
        return {}

    def plant(self, tables: dict[str, Table], truth: Tensors) -> Tensor | None:
        """Apply the choices in `truth` to `tables` in place, and return the changed eval rows.

        This runs at the build and at every load, so it must draw nothing at random. A task that
        changes evaluation inputs keeps the clean ones as ``tables["held_out"]``.
        """
        return None

    def is_query(self, built: Build, predictions: Tensor) -> Tensor:
        """Return which ``[P]`` evaluation rows may be queries.

        `predictions` are classes or, where the objective has none, the model's outputs.
        """
        return torch.ones(len(predictions), dtype=torch.bool)

    def targets(self, built: Build, predictions: Tensor) -> Tensor:
        """Return the ``[P]`` targets whose measurement is attributed."""
        return built.data.pool.labels

    def ground_truth(self, built: Built, queries: Queries) -> Truth:
        """Return what the metrics score the attributions of `queries` against."""
        return None

    def metric_args(self) -> dict[str, Any]:
        """Return keyword arguments for the official metric."""
        return {}

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        """Return figures that show whether `model` learnt what was planted."""
        return {}

    # The data and the model.

    def objective(self, user: UserObjects, truth: Tensors | None = None) -> FullObjective:
        """Return the objective of a build or, given its `truth`, of a loaded benchmark."""
        if truth is None:
            return card_objective(self.card, user.objective)
        return stored_objective(self.card, user.objective, truth)

    def measurement(self, objective: FullObjective) -> str:
        return objective.measurement()

    def summary_for(self, objective: FullObjective) -> str:
        """Return the `summary` with what is particular to this card, for tables and boards."""
        return self.summary

    def datasets(self) -> dict[str, DatasetSpec]:
        """Return the data to read, by role."""
        specs = {
            role: getattr(self.card, f"{role}_dataset") for role in ("train", "eval", "val", "tune")
        }
        return {role: spec for role, spec in specs.items() if spec}

    def architecture(self, user: UserObjects, bundle: Bundle | None = None) -> Architecture:
        """Return what makes the models of a build or, given its `bundle`, of a loaded benchmark."""
        card = self.card
        if user.evaluator is not None:
            raise ConfigError(
                f"{card.id} has a model of its own. evaluator= is for in-context tasks."
            )
        if not (bundle or user.gives_weights(card)):
            raise ConfigError(
                f"The card {card.id} needs a training section, such as {{epochs: 5}}. For a "
                "model that is trained already, pass checkpoints= to Benchmark.train."
            )
        return architecture_for(card.model, user.model, bundle)

    def needed_of(self, user: UserObjects, bundle: Bundle) -> UserObjects:
        """Return those of the objects given for a whole board that this benchmark needs."""
        is_own = "model" in bundle.read_json(EVIDENCE).get("origin", {})
        model = user.model if is_own or not is_registered(self.card.model.name) else None
        named = self.card.objective
        objective = user.objective if named and named.name not in OBJECTIVES else None
        return UserObjects(model, objective=objective)

    def figures(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        own = {key: float(value) for key, value in self.sanity_check(built, model).items()}
        return model_figures(model, built.objective, built.data) | own

    # Building.

    def check(self, prepared: Prepared) -> None:
        """Refuse what could not be finished, before anything is trained."""

    def runs(self, prepared: Prepared, options: BuildOptions, *, dry: bool = False) -> list[Run]:
        """Return all the retraining that the card asks for. A `dry` call writes nothing."""
        return []

    def extend(self, build: Build) -> Additions:
        """Do the task's part, once the model is trained. A resumed build calls this again."""
        return Additions()

    def changed_files(self, bundle: Bundle) -> list[str]:
        """Name the task's own local files that have changed since `bundle` was built."""
        return []

    def check_reuse(self, built: Built) -> None:
        """Refuse a bundle that `Benchmark.train` found, unless it is what this call would build."""

    def truth_sums(self, built: Built) -> Tensor:
        """Return checksums ``[K, 2]`` of the truth for a few queries, and of `metric_args`."""
        truth: Any = self.ground_truth(built, self.queries(built, Draw(_SUMMED_QUERIES)))
        leaves = tree_leaves([getattr(truth, "__dict__", truth), self.metric_args()])
        numbers = [x.flatten().nan_to_num(0, 0, 0) for x in map(_as_numbers, leaves)]
        # Weighted by place, so that moving a value counts too. The norm allows for rounding.
        sums = [[x @ torch.arange(1, len(x) + 1).double().cos(), x.norm()] for x in numbers]
        return torch.tensor(sums, dtype=torch.float64).view(-1, 2)

    def check_truth(self, built: Built) -> None:
        """Refuse a task whose code gives another truth than at the build."""
        if (then := built.truth.get(TRUTH_SUMS)) is None:  # tdahub's own, or an older bundle
            return
        now = self.truth_sums(built)
        if now.shape != then.shape or ((now - then).abs() > 1e-4 * then[:, 1:]).any():
            raise IntegrityError(
                f"The code of the task {self.name} gives another ground_truth or metric_args than "
                f"{self.card.id} was built with. Install the version that built it, or build under "
                "another id. Its ground_truth must draw nothing at random."
            )

    def caveats(self, built: Built, queries: Queries) -> list[str]:
        """Return the reasons to doubt any method's score on these `queries`."""
        evidence = built.bundle.read_json(EVIDENCE)
        found = [f"on {self.card.id}, {caveat}" for caveat in evidence.get("caveats", [])]
        then = evidence.get("origin", {}).get("task")
        if then and TRUTH_SUMS not in built.truth and then != f"{HASHED}{hash_code(type(self))}":
            found.append(
                f"the code of the task {self.name} may have changed since {self.card.id} was built"
            )
        return found

    # Explaining and scoring.

    def queries(self, built: Built, draw: Draw) -> Queries:
        """Return the first queries of the split, in the order that the seed of `draw` gives."""
        pool = built.data.pool
        order = permutation(len(pool), draw.eval_seed, "queries")
        ids = order[torch.isin(order, built.truth[f"{draw.split}_ids"])][: draw.max_eval_n]
        if not len(ids):
            raise MetricError(
                f"The {draw.split} split of {self.card.id} has no queries. Give it more evaluation "
                "rows."
            )
        inputs, answers = pool.take(ids)
        targets = answers if pool.per_token else built.truth["targets"][ids]
        return Queries(ids, inputs, targets, pool.labels[ids], draw)

    def scoring_plan(self, built: Built, queries: Queries) -> list[Subsets]:
        """Return subsets as many and as large as those that one method's score retrains on."""
        return []

    def model(self, built: Built, checkpoints: list[Path]) -> nn.Module:
        """Return a new model for an explainer, as of the last of `checkpoints`."""
        return built.model(checkpoints[-1])

    def model_hash(self, built: Built, kind: Pass) -> str:
        bundle = built.bundle
        weights = bundle.hash_of(kind.folder)
        weights += bundle.hash_of(MODEL) if bundle.files_in(MODEL) else ""
        return weights + hash_json(built.objective.identity()) if self.card.objective else weights

    def offered(self, built: Built) -> dict[str, Any]:
        """Return further arguments for explainers whose constructors name them."""
        return {}

    def marked(self, built: Built, query: Queries) -> tuple[str, list[int]]:
        """Return a word, and the training rows that a gallery marks with it for one `query`."""
        return "planted", built.data.train.transform_indices


class ClassifierTask(Task[_Args]):
    """A task that is about classes."""

    def objective(self, user: UserObjects, truth: Tensors | None = None) -> FullObjective:
        objective = super().objective(user, truth)
        if truth is None and objective.labels != "classes":
            raise ConfigError(
                f"{self.name} needs a classifier, since its truth is about classes, and the "
                f"objective {objective.name} has none. linear_datamodeling takes any objective. "
                'One of your own can say that its targets are classes: labels = "classes".'
            )
        return objective


def _as_numbers(value: Any) -> Tensor:
    """Return a tensor, an array, a number or a text as float64, and nothing for anything else."""
    if isinstance(value, Tensor):
        return value.detach().to_dense().cpu().double()
    if isinstance(value, str):
        value = np.array(list(value.encode()))
    is_numeric = isinstance(value, np.ndarray | Real) and np.asarray(value).dtype.kind in "biuf"
    return torch.from_numpy(np.array(value if is_numeric else [], np.float64))


def tune_rows(built: Prepared) -> Tensor:
    """Return which ``[P]`` rows of the pool belong to the tune split."""
    rows = len(built.data.pool)
    is_tune = torch.arange(rows) >= len(built.data.eval)
    if not built.card.tune_dataset:
        is_tune[permutation(rows, built.card.seed, "tune")[: rows // TUNE_SHARE]] = True
    return is_tune


def random_share(task: Task[Any], rows: Tensor, key: str, what: str) -> Tensor:
    """Return, in order, a random share of `rows`: the one that the task's argument `key` gives."""
    fraction = getattr(task.args, key)
    if not (count := round(fraction * len(rows))):
        raise ConfigError(
            f"task_args.{key} {fraction} of {len(rows):,} {what} is no row. Raise it."
        )
    return rows[permutation(len(rows), task.card.seed, task.name)[:count]].sort().values


def planted_truth(built: Built, queries: Queries) -> RelevanceTruth:
    """Return the truth in which the planted rows are relevant to every query."""
    relevant = torch.zeros(len(built.data.train), dtype=torch.bool)
    relevant[built.truth["planted"]] = True
    return RelevanceTruth(relevant.repeat(len(queries), 1))
