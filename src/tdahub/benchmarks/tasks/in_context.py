"""In-context datamodeling: do summed attributions predict what a shorter prompt does?"""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from pydantic import Field
from torch import Tensor, nn

from tdahub._progress import notice
from tdahub.benchmarks.core.architecture import Architecture
from tdahub.benchmarks.core.passes import Pass
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Queries, TaskData, Tensors
from tdahub.benchmarks.core.stages import Additions, Build, BuildOptions, Built, Prepared
from tdahub.benchmarks.core.task import Task
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.tasks import prompt_outcomes as evaluators
from tdahub.benchmarks.tasks.prompt_outcomes import all_scores
from tdahub.config.card import Card
from tdahub.data.table import Table
from tdahub.data.text.chat import holds_chat
from tdahub.errors import ConfigError, DataError, ExplainerError, IntegrityError
from tdahub.evaluators import ModelEvaluator, mean_by_group, mean_score, worst_cases
from tdahub.evaluators.in_context import InContextModel, Prompts, Template, measured
from tdahub.metrics import SubsetTruth, TaskType
from tdahub.models.readers import byte_tokenizer
from tdahub.objectives.base import FullObjective
from tdahub.objectives.classification import Classification
from tdahub.store.bundle import Bundle
from tdahub.store.manifest import hash_json
from tdahub.training.subsets import Subsets

# The first two prompts have all examples and none. The subsets follow.
_ALL, _NONE, _SUBSETS = 0, 1, slice(2, None)
_MAX_OUTCOMES = 10_000_000
_MAX_EXAMPLES = 10_000
# Of a query's standard deviation over subsets: room for a server that rounds differently each time.
_SLACK = 0.2


class _InContextArgs(Template):
    subsets: int = Field(100, ge=2, le=10_000)
    alpha: float = Field(0.5, gt=0, lt=1)
    measurement: Literal["score", "log_prob", "margin"] = "score"
    correlation: Literal["spearman", "kendall"] = "spearman"


class _Prompted(Architecture):
    """No module: the model is behind an evaluator, and text is kept as its bytes."""

    @cached_property
    def tokenizer(self) -> Any:
        return byte_tokenizer()

    def fitted(
        self, card: Card, data: TaskData, objective: FullObjective
    ) -> tuple[Architecture, FullObjective]:
        return self, objective

    def fresh(self, seed: int) -> nn.Module:
        return nn.Module()


@register_task
class InContextDatamodelingTask(Task[_InContextArgs]):
    """The truth holds ``masks [2 + M, N]`` and the evaluator's ``scores [2 + M, P]``."""

    name = TaskType.IN_CONTEXT_DATAMODELING
    label = "context LDS"
    summary = (
        "The rank correlation, across random subsets of a prompt's examples, of summed "
        "attributions and the model's output when prompted with those subsets."
    )
    args_type = _InContextArgs
    example_explainer = "BM25"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        for key in ("training", "val_dataset", "objective"):
            if getattr(card, key):
                raise ConfigError(f"{self.name} trains nothing. Remove {key} from {card.id}.")
        self.kind = "text" if self.args.labels else "generation"

    def objective(self, user: UserObjects, truth: Tensors | None = None) -> FullObjective:
        """The evaluator says what is measured, so this only says how labels are read."""
        if user.objective is not None:
            raise ConfigError(f"{self.name} trains nothing, and so takes no objective=.")
        return Classification()

    def measurement(self, objective: FullObjective) -> str:
        return self.args.measurement

    def architecture(self, user: UserObjects, bundle: Bundle | None = None) -> Architecture:
        if not bundle and (user.model or user.train_fn or user.checkpoints):
            raise ConfigError(f"{self.name} trains nothing. Give its model as evaluator=.")
        _given(user)  # refused at once if it is no evaluator
        return _Prompted(self.card.model)

    def needed_of(self, user: UserObjects, bundle: Bundle) -> UserObjects:
        return UserObjects(evaluator=user.evaluator)

    def metric_args(self) -> dict[str, Any]:
        return {"correlation": self.args.correlation}

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        args, rows = self.args, len(tables["train"])
        for role, table in tables.items():
            self._check_rows(role, table)
        if args.labels and (coding := tables["train"].coding) and coding.classes:
            _check_order(args.labels, coding.classes)
        size, queries = round(args.alpha * rows), sum(map(len, tables.values())) - rows
        if not 0 < size < rows <= _MAX_EXAMPLES:
            raise ConfigError(
                f"task_args.alpha {args.alpha} of {rows:,} examples is {size:,}. A subset needs "
                f"some and not all, and a prompt holds up to {_MAX_EXAMPLES:,}. Change alpha or "
                "train_dataset.limit."
            )
        if args.subsets * queries > _MAX_OUTCOMES:
            raise ConfigError(
                f"{args.subsets:,} subsets of {queries:,} queries are over the limit of "
                f"{_MAX_OUTCOMES:,} outcomes. Lower task_args.subsets or eval_dataset.limit."
            )
        subsets = Subsets(rows, size, args.subsets, 1, self.card.seed, "subset")
        ends = torch.tensor([[True], [False]]).expand(2, rows)
        return {"masks": torch.cat([ends, subsets.masks()])}

    def runs(self, prepared: Prepared, options: BuildOptions, *, dry: bool = False) -> NoReturn:
        raise ConfigError(f"{self.card.id} trains no model, so there is no training to estimate.")

    def extend(self, build: Build) -> Additions:
        if (given := _given(build.user)) is not None:
            evaluator = given
        elif evaluators.names_a_model(self.card):
            evaluator = evaluators.card_evaluator(self.card, build.device)
        else:
            raise ConfigError(
                f"{self.card.id} needs model: {{name: transformers}} with head: causal_lm, or else "
                "your own model, as Benchmark.train(card, evaluator=...)."
            )
        prompts = self.prompts(build.data, build.truth)
        scores = all_scores(evaluator, prompts, build.folder, self.args.measurement)
        return Additions({"scores": scores, "own_evaluator": torch.tensor(given is not None)})

    def check_reuse(self, built: Built) -> None:
        if built.user.evaluator is not None or built.written.model.folder:
            built.once(self.evaluator)
        elif built.truth["own_evaluator"] and evaluators.names_a_model(built.written):
            raise ConfigError(
                f"{built.bundle.path} was built with an evaluator, and not with the card's model. "
                "Give that evaluator, change id, or load the folder with load_pretrained."
            )

    def evaluator(self, built: Built) -> ModelEvaluator:
        """Return the one that was given, else the card's model, if it gives the stored outcomes."""
        card, truth = built.written, built.truth
        if (evaluator := _given(built.user)) is None:
            if truth["own_evaluator"] or not evaluators.names_a_model(card):
                raise ExplainerError(
                    f"{card.id} holds the outcomes of a model that it does not name. Give that "
                    "model: Benchmark.load_pretrained(..., evaluator=...)."
                )
            evaluator = evaluators.card_evaluator(card, built.device, offline=built.offline)
        prompts = self.prompts(built.data, truth)
        rows, queries = (evaluators.spread(count) for count in prompts.shape)
        queries = [queries[index % len(queries)] for index in range(len(rows))]
        cases = [prompts.case(*place) for place in zip(rows, queries, strict=True)]
        scores, scale = truth["scores"], self.args.measurement
        slack = _SLACK * measured(scores[_SUBSETS, queries], scale).std(0)
        if fault := evaluators.disagreement(evaluator, cases, scores[rows, queries], slack, scale):
            raise IntegrityError(
                f"The evaluator is not the one that {card.id} was built with: {fault}. Give that "
                "one, or build the card with this one under another id."
            )
        return evaluator

    def model(self, built: Built, checkpoints: list[Path]) -> nn.Module:
        examples = built.data.train.take(torch.arange(len(built.data.train)))
        evaluator = partial(built.once, self.evaluator)
        return InContextModel(evaluator, self.args, examples, self.args.measurement)

    def model_hash(self, built: Built, kind: Pass) -> str:
        given = _given(built.user)
        identity = None if given is None else evaluators.identity(given)
        return hash_json([built.bundle.fingerprint, identity])

    def prompts(self, data: TaskData, truth: Tensors) -> Prompts:
        examples, queries = (rows.take(torch.arange(len(rows))) for rows in (data.train, data.pool))
        return Prompts(self.args, examples, queries, truth["masks"])

    def ground_truth(self, built: Built, queries: Queries) -> SubsetTruth:
        outcomes = measured(built.truth["scores"][_SUBSETS, queries.ids], self.args.measurement)
        return SubsetTruth(built.truth["masks"][_SUBSETS].clone(), outcomes[None])

    def figures(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        scores: Tensor = built.truth["scores"][:, : len(built.data.eval)]
        full = scores[_ALL].tolist()
        by_label = mean_by_group(full, built.data.eval.labels) if self.args.labels else {}
        return {
            "mean_score": mean_score(full),
            "mean_score_of_subsets": mean_score(scores[_SUBSETS].mean(0)),
            "mean_score_without_examples": mean_score(scores[_NONE]),
            **{f"mean_score_of_label_{label}": by_label[label] for label in sorted(by_label)},
            "worst_score": worst_cases(full, 1)[0][1],
            "spread_over_subsets": mean_score(scores[_SUBSETS].std(0)),
        }

    def _check_rows(self, role: str, table: Table) -> None:
        labels, texts, where = self.args.labels, table.texts, f"{role}_dataset"
        if texts is None:
            raise DataError(f"The rows of {where} must be text, to go in a prompt.")
        if holds_chat(texts, not labels):
            raise DataError(f"The rows of {where} are conversations. Give prompts and completions.")
        columns = texts.shape[1] if labels else 1
        if columns != self.args.columns:
            advice = "Add {text_pair}." if columns > 1 else "Remove {text_pair}."
            raise ConfigError(
                f"{where} has {columns} input column{'s' * (columns > 1)}, and task_args.template "
                f"has {self.args.columns}. {advice}"
            )
        if labels and (label := int(table.labels.max())) >= len(labels):
            raise ConfigError(
                f"{where} has the class {label}, and task_args.labels has {len(labels)} words. "
                "Give one for each class, in order."
            )
        if not labels and not all(prompt for prompt, _ in texts):
            raise DataError(
                f"Row {list(texts[:, 0]).index('')} of {where} has no prompt. Name the columns of "
                "prompt and completion or, for labelled text, give task_args.labels."
            )


def _check_order(words: list[str], classes: list[str]) -> None:
    """Classes are numbered by their names, which need not be the order that a user has in mind."""
    names = [name.casefold() for name in classes]
    for word, name in zip(words, classes, strict=False):
        if (spelt := word.strip().casefold()) in names and spelt != name.casefold():
            raise ConfigError(
                f"task_args.labels would write the class {name!r} as {word!r}. Give the words in "
                f"the order of the classes: {classes!r:.200}."
            )
    if classes not in (words, [str(index) for index in range(len(classes))]):
        notice(f"Prompts write the classes {classes!r:.200} as {words!r:.200}.")


def _given(user: UserObjects) -> ModelEvaluator | None:
    return None if user.evaluator is None else evaluators.as_evaluator(user.evaluator)
