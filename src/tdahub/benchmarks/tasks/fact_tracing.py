"""What the fact tracing tasks share: invented facts among real sentences, and queries for them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from tdahub._randomness import derive_seed, permutation
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Queries, Tensors, share
from tdahub.benchmarks.core.stages import Additions, Build, Built, Prepared
from tdahub.benchmarks.core.task import FilterArgs, Task
from tdahub.config.card import Card
from tdahub.config.strict import Strict
from tdahub.data.table import Table
from tdahub.data.text import facts
from tdahub.data.text.chat import holds_chat, readable
from tdahub.data.text.facts import RELATIONS
from tdahub.errors import ConfigError, IntegrityError
from tdahub.metrics import RelevanceTruth, TaskType
from tdahub.training.predict import correct

_NO_FACT = -1
_JOINT = "\t"  # between the prompt and the completion of an invented row


class FactArgs(FilterArgs):
    """The ``task_args`` that decide the data. Cards that agree in them can share a model."""

    subjects: int = Field(40, ge=2, le=facts.MAX_SUBJECTS, description="each has four facts")
    statements: int = Field(3, ge=1, le=facts.MAX_STATEMENTS, description="evidence for each fact")
    mentions: int = Field(3, ge=0, le=facts.MAX_MENTIONS, description="distractors for each fact")
    sentences: NonNegativeInt = Field(400, description="rows taken from train_dataset")
    max_words: int = Field(12, ge=4, description="of such a sentence")
    prompted: bool | None = Field(
        None, description="whether an invented row is learnt only from its answer on"
    )


class TopArgs(FactArgs):
    """Those of a task that scores the top `k` rows."""

    k: PositiveInt = 3

    @model_validator(mode="after")
    def _check_k(self) -> Self:
        rows = self.sentences + self.subjects * len(RELATIONS) * (self.statements + self.mentions)
        if self.k > rows:
            raise ValueError(f"k ({self.k}) is more than the {rows} training rows")
        return self


_Args = TypeVar("_Args", bound=FactArgs)
_TopArgs = TypeVar("_TopArgs", bound=TopArgs)


class FactTracing(Task[_Args]):
    """The pool has one query for each fact, so no fact is in both the tune and the test split.

    The truth holds ``spans [S, 3]`` (row, start and end of each real sentence), the text of the
    ``invented`` rows, ``prompts`` and ``answers``, ``relations [P]``, the ``order [N]`` of the rows
    (sentences count first), and ``states [N]``: the query whose fact a training row states, or −1.
    """

    args_type: ClassVar[type[Strict]] = FactArgs
    makes = ("eval_dataset", "tune_dataset")

    def __init__(self, card: Card) -> None:
        if card.model.head != "causal_lm":
            raise ConfigError(
                f"{self.name} needs model: {{name: transformers}} with head: causal_lm."
            )
        if card.train_dataset.blocks:
            raise ConfigError(f"{self.name} makes its own rows of sentences. Remove blocks.")
        super().__init__(card)

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        args, seed, texts = self.args, self.card.seed, _completions(tables["train"])
        spans = torch.tensor(facts.sentence_spans(texts, args.max_words), dtype=torch.long)
        if len(spans) < args.sentences:
            raise ConfigError(
                f"task_args.sentences is {args.sentences:,}, and {self.card.train_dataset} has "
                f"{len(spans):,} sentences of 4 to {args.max_words} words that start with a "
                "capital. Lower it, raise task_args.max_words, or give more text."
            )
        invented = facts.invent_facts(args.subjects, args.statements, args.mentions, seed, texts)
        states = [_NO_FACT] * args.sentences
        for index, fact in enumerate(invented):
            states += [index] * len(fact.statements) + [_NO_FACT] * len(fact.mentions)
        order = permutation(len(states), seed, "facts", "order")
        chosen = permutation(len(spans), seed, "facts", "sentences")[: args.sentences]
        joint = _JOINT if args.prompted else " "
        rows = [
            row.replace(f" {fact.answer} ", f"{joint}{fact.answer} ", 1)
            for fact in invented
            for row in fact.statements + fact.mentions
        ]
        return {
            "spans": spans.view(-1, 3)[chosen],
            "invented": _packed(rows),
            "prompts": _packed([fact.prompt for fact in invented]),
            "answers": _packed([fact.answer for fact in invented]),
            "relations": torch.tensor([fact.relation for fact in invented]),
            "order": order,
            "states": torch.tensor(states)[order],
            "planted": (order >= args.sentences).nonzero()[:, 0],
        }

    def plant(self, tables: dict[str, Table], truth: Tensors) -> None:
        texts = _completions(tables["train"])
        try:
            rows = [("", texts[row][start:end]) for row, start, end in truth["spans"].tolist()]
            parts = (row.rpartition(_JOINT) for row in _unpacked(truth["invented"]))
            rows += [(prompt, completion) for prompt, _, completion in parts]
            train = [rows[row] for row in truth["order"].tolist()]
            asked = list(zip(_unpacked(truth["prompts"]), _unpacked(truth["answers"]), strict=True))
        except (LookupError, TypeError, ValueError) as error:
            raise IntegrityError(
                f"The planted rows of {self.card.id} cannot be read: {error!r}. Build it again."
            ) from error
        tables["train"] = Table.of_texts(train, torch.zeros(len(train), dtype=torch.long))
        tables["eval"] = Table.of_texts(asked, truth["relations"])

    def extend(self, build: Build) -> Additions:
        base = build.architecture.fresh(derive_seed(self.card.seed, "model")).to(build.device)
        # Stored, as a loaded bundle does not have the pretrained weights.
        return Additions({"base_knows": correct(base, build.data.pool)})

    def is_query(self, built: Build, predictions: Tensor) -> Tensor:
        return correct(built.model, built.data.pool) & ~built.truth["base_knows"]

    def marked(self, built: Built, query: Queries) -> tuple[str, list[int]]:
        """Most rows are planted, and only a few of them state this query's fact."""
        return "evidence", (built.truth["states"] == query.ids).nonzero()[:, 0].tolist()

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        return RelevanceTruth(built.truth["states"] == queries.ids[:, None])

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        return {
            "tuned_fact_rate": share(correct(model, built.data.pool)),
            "base_fact_rate": share(built.truth["base_knows"]),
        }


class TopTracing(FactTracing[_TopArgs]):
    args_type: ClassVar[type[Strict]] = TopArgs

    def metric_args(self) -> dict[str, Any]:
        return {"k": self.args.k}


def _completions(table: Table) -> list[str]:
    assert table.texts is not None
    if holds_chat(table.texts, generation=True):
        return [readable(stored)[1] for (stored,) in table.texts]
    return table.texts[:, -1].tolist()


def _packed(lines: list[str]) -> Tensor:
    return torch.tensor(list("\n".join(lines).encode()), dtype=torch.uint8)


def _unpacked(packed: Tensor) -> list[str]:
    return packed.numpy().tobytes().decode().split("\n")


@register_task
class MRRTask(FactTracing[FactArgs]):
    name = TaskType.MRR
    label = "MRR"
    summary = "The mean reciprocal rank of the first training row that states the query's fact."


@register_task
class RecallAtKTask(TopTracing[TopArgs]):
    name = TaskType.RECALL_AT_K
    label = "recall"
    summary = "The share of queries with a row that states their fact among the top k."
