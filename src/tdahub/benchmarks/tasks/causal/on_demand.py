"""Removal and selection: what does training without, or only on, the top rows do?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.benchmarks.core.passes import TokenPass
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Draw, Queries, Tensors
from tdahub.benchmarks.core.stages import Build, Built, Prepared
from tdahub.benchmarks.core.task import TUNE_SHARE
from tdahub.benchmarks.tasks.causal.base import OnDemandArgs, OnDemandTask, listed
from tdahub.benchmarks.tasks.mislabeling_detection import flipped_labels
from tdahub.config.card import Card
from tdahub.data.examples import are_classes
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.metrics import TaskType
from tdahub.metrics.builtin.retraining import RANDOM_REMOVALS, RANDOM_SELECTIONS, SPLITS
from tdahub.metrics.truth import RetrainingTruth
from tdahub.objectives.base import FullObjective
from tdahub.training.subsets import Subsets

_Share = Annotated[float, Field(gt=0, lt=1)]
_QUERIES = 1000


class _RemovalArgs(OnDemandArgs):
    k: Annotated[list[PositiveInt], Field(min_length=1, max_length=20), listed]
    unit: Literal["row", "token"] | None = Field(None, description="what k counts; by default, row")


@register_task
class CounterfactualRemovalTask(OnDemandTask[_RemovalArgs]):
    name = TaskType.COUNTERFACTUAL_REMOVAL
    label = "removal"
    summary = "The mean fall in a query's measurement after retraining without its top k rows."
    args_type = _RemovalArgs
    hides_truth = True

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        if self.args.unit == "token":
            self.by_token, self.passes, self.label = True, (TokenPass(),), "token removal"
            self.summary = self.summary.replace("rows", "tokens")

    def metric_args(self) -> dict[str, Any]:
        return {"k": self.args.k, "seed": self.card.seed}

    def check(self, prepared: Prepared) -> None:
        train, units = prepared.data.train, f"{self.args.unit or 'row'}s"
        is_causal = isinstance(train, TextExamples) and train.generates and train.is_one_sequence
        if self.by_token and not (is_causal and prepared.objective.name == "generation"):
            raise ConfigError(
                "task_args.unit: token removes terms of a causal language model's loss. It needs "
                "head: causal_lm, and the objective generation."
            )
        if (most := max(self.args.k)) >= (count := self.passes[0].width(prepared)):
            raise ConfigError(
                f"task_args.k {most:,} would remove all {count:,} training {units}. Methods differ "
                f"most at 1 % of the {units} or less."
            )
        super().check(prepared)

    def scoring_plan(self, built: Built, queries: Queries) -> list[Subsets]:
        rows, args = len(built.data.train), self.args
        count = (len(queries) + RANDOM_REMOVALS) * len(args.k) + 1
        size, seed = rows - 1, self.main_seed
        return [Subsets(rows, size, count, args.seeds, 0, self.name, main_seed=seed)]


class SelectionArgs(OnDemandArgs):
    keep: Annotated[list[_Share], Field(min_length=1, max_length=20), listed]
    label_noise: float = Field(0, ge=0, lt=1, description="the share of labels that are flipped")
    flip_to: Literal["random", "next"] | None = Field(
        None, description="by default a random class; with the next one, a row's loss cannot tell"
    )
    queries: PositiveInt | None = Field(
        None, description=f"how many queries choose the rows; by default up to {_QUERIES:,}"
    )


@register_task
class DataSelectionTask(OnDemandTask[SelectionArgs]):
    """Half of the evaluation rows are no queries. They judge the models, each for one split."""

    name = TaskType.DATA_SELECTION
    label = "selection"
    summary = (
        "The accuracy on held-out rows, or else their measurement, after training on the rows with "
        "the highest summed attributions."
    )
    args_type = SelectionArgs
    makes = ("tune_dataset",)
    relabels = True

    def metric_args(self) -> dict[str, Any]:
        return {"keep": self.args.keep, "seed": self.card.seed}

    def summary_for(self, objective: FullObjective) -> str:
        quality = "accuracy" if objective.labels == "classes" else self.measurement(objective)
        return (
            f"The mean {quality} on held-out rows after training on the rows with the highest "
            f"summed attributions ({self.run_kind})."
        )

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        train, rows = tables["train"], len(tables["eval"])
        for share in self.args.keep:
            if not 0 < (size := round(share * len(train))) < len(train):
                raise ConfigError(
                    f"task_args.keep {share} of {len(train):,} training rows is {size:,} rows. It "
                    "must keep some and not all."
                )
        if rows < 4 * TUNE_SHARE:
            raise ConfigError(
                f"{self.name} needs {4 * TUNE_SHARE} evaluation rows, and has {rows}."
            )
        held = permutation(rows, self.card.seed, "held out")[: rows // 2]
        tune = len(held) // TUNE_SHARE
        truth = {"tune_held_out": held[:tune].clone(), "test_held_out": held[tune:].clone()}
        truth["query_count"] = torch.tensor([self.args.queries or _QUERIES])
        if not self.args.label_noise:
            return truth
        if self.kind == "generation" or not are_classes(train.labels):
            raise ConfigError("task_args.label_noise flips classes, and these targets are none.")
        to_next = self.args.flip_to == "next"
        return truth | flipped_labels(self, train.labels, "label_noise", to_next=to_next)

    def check(self, prepared: Prepared) -> None:
        if self.args.generated:
            raise ConfigError(f"{self.name} judges on held-out rows. Remove task_args.generated.")
        if self.args.label_noise and prepared.objective.labels == "unused":
            raise ConfigError("task_args.label_noise flips labels, which diffusion never reads.")
        super().check(prepared)

    def plant(self, tables: dict[str, Table], truth: Tensors) -> None:
        if self.args.label_noise:
            tables["train"].labels[truth["planted"]] = truth["new_labels"]

    def is_query(self, built: Build, predictions: Tensor) -> Tensor:
        held = torch.cat([built.truth["tune_held_out"], built.truth["test_held_out"]])
        return ~torch.isin(torch.arange(len(predictions)), held)

    def queries(self, built: Built, draw: Draw) -> Queries:
        """More queries choose better rows, so the bundle fixes them, whatever a run asks for."""
        if "query_count" not in built.truth:  # Release 0.1.0 left them to the run.
            return super().queries(built, draw)
        fixed = Draw(int(built.truth["query_count"]), split=draw.split)
        return replace(super().queries(built, fixed), draw=draw)

    def caveats(self, built: Built, queries: Queries) -> list[str]:
        available = len(built.truth[f"{queries.split}_ids"])
        if "query_count" in built.truth or len(queries) >= min(available, _QUERIES):
            return super().caveats(built, queries)
        return [
            *super().caveats(built, queries),
            f"only {len(queries):,} of {available:,} queries chose the rows, and more choose "
            "better ones. Build the benchmark again, and it fixes its queries",
        ]

    def ground_truth(self, built: Built, queries: Queries) -> RetrainingTruth:
        held_out = built.truth[f"{queries.split}_held_out"].clone()
        return replace(super().ground_truth(built, queries), held_out=held_out)

    def scoring_plan(self, built: Built, queries: Queries) -> list[Subsets]:
        rows, args = len(built.data.train), self.args
        halves = -(-2 * len(SPLITS) // args.seeds)  # as they are trained under one seed
        counts = {round(share * rows): 1 + RANDOM_SELECTIONS + halves for share in args.keep}
        counts[rows] = 1
        return [
            Subsets(rows, size, count, args.seeds, 0, f"{size} rows", main_seed=self.main_seed)
            for size, count in counts.items()
        ]
