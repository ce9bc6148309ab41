"""A model that learns from the examples in its prompt, as explainers see it."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NoReturn, Self

import torch
from pydantic import ConfigDict, Field, field_validator, model_validator
from torch import Tensor, nn

from tdahub.config.strict import Strict
from tdahub.data.text.padding import IGNORE
from tdahub.errors import EvaluatorError, ExplainerError
from tdahub.evaluators.base import Case, ModelEvaluator, announce, scores

Batch = tuple[Any, Tensor]  # inputs whose tokens are bytes, and their targets
_NO_WEIGHTS = (
    "This model learns in context: it has no gradients, activations or logits to explain. "
    "Use LeaveOneOut, BM25, or a method that calls model.outcomes."
)


Row = tuple[Sequence[str], str]  # an example's texts, and its answer
_Text = Annotated[str, Field(max_length=20_000)]
_PLACE = re.compile(r"\{(text|text_pair|answer)\}")


class Template(Strict):
    """Only the three names in braces are filled in, and never within an example's own text."""

    model_config = ConfigDict(str_strip_whitespace=False)

    instruction: _Text = ""
    template: _Text = "Input: {text}\nOutput: {answer}"
    separator: _Text = "\n\n"
    labels: list[_Text] | None = Field(None, min_length=2)

    @field_validator("labels", mode="before")
    @classmethod
    def _are_words(cls, labels: Any) -> Any:
        if isinstance(labels, list) and any(isinstance(label, bool) for label in labels):
            raise ValueError("YAML reads yes, no, true and false as booleans. Put them in quotes")
        return labels

    @model_validator(mode="after")
    def _has_its_places(self) -> Self:
        places = _PLACE.findall(self.template)
        if "text" not in places or places.count("answer") != 1 or places[-1] != "answer":
            raise ValueError("template needs {text}, and after it {answer} once")
        if unknown := re.search(r"\{\w+\}", _PLACE.sub("", self.template)):
            raise ValueError(
                f"template has {unknown[0]}, and takes only {{text}}, {{text_pair}} and {{answer}}"
            )
        if any("\\n" in text for text in (self.template, self.separator)):
            raise ValueError(r"\n is a line break only within double quotes in YAML. Use those")
        words = [label.strip() for label in self.labels or ()]
        if not all(words) or len(set(words)) < len(words):
            raise ValueError("labels must differ from each other, and not be empty")
        return self

    @property
    def columns(self) -> int:
        return 2 if "{text_pair}" in self.template else 1

    def opening(self, examples: Sequence[Row]) -> str:
        """Return what comes before the query."""
        parts = [_filled(self.template, *example) for example in examples]
        return "".join(part + self.separator for part in (self.instruction, *parts) if part)

    def question(self, texts: Sequence[str], answer: str) -> tuple[str, str]:
        """Return the query up to its answer, and the answer, with the spaces before it."""
        before = self.template.partition("{answer}")[0]
        stem = before.rstrip(" ")
        return _filled(stem, texts, ""), before[len(stem) :] + answer


def _filled(template: str, texts: Sequence[str], answer: str) -> str:
    values = dict(zip(("text", "text_pair"), texts, strict=False), answer=answer)
    return _PLACE.sub(lambda place: values[place[1]], template)


class Prompts:
    """A prompt for each of `masks` ``[M, N]`` over the `examples`, and each of ``Q`` queries."""

    def __init__(self, template: Template, examples: Batch, queries: Batch, masks: Tensor) -> None:
        self._template, self._examples = template, _rows(template, *examples)
        self._questions = [template.question(*row) for row in _rows(template, *queries)]
        self._masks = masks = torch.as_tensor(masks)
        if masks.dtype != torch.bool or masks.shape[1:] != (len(self._examples),):
            raise ExplainerError(
                f"masks must be bool [M, N] with N = {len(self._examples)}, not {masks.dtype} "
                f"{list(masks.shape)}."
            )
        self.shape = len(masks), len(self._questions)

    def cases(self, mask: int, queries: Iterable[int]) -> list[Case]:
        members = self._masks[mask].nonzero()[:, 0].tolist()
        opening = self._template.opening([self._examples[member] for member in members])
        asked = (self._questions[query] for query in queries)
        return [(opening + text, [output]) for text, output in asked]

    def case(self, mask: int, query: int) -> Case:
        return self.cases(mask, [query])[0]


class InContextModel(nn.Module):
    """It has no weights and no `forward`: all it shows is what a prompt does to a query.

    `evaluator` returns the evaluator, and is called only when an outcome is asked for.
    """

    def __init__(
        self,
        evaluator: Callable[[], ModelEvaluator],
        template: Template,
        examples: Batch,
        measurement: str,
    ) -> None:
        super().__init__()
        self._evaluator, self._template = evaluator, template
        self._examples, self._measurement = examples, measurement

    def __deepcopy__(self, memo: Any) -> Self:
        """Nothing in it changes, and an evaluator may be large."""
        return self

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ExplainerError(_NO_WEIGHTS)

    def outcomes(self, masks: Tensor, test_data: Any, targets: Tensor) -> Tensor:
        """Return the measurements ``[M, B]`` of ``B`` queries, under ``M`` prompts.

        `masks`, bool ``[M, N]``, say which training examples each prompt has, in their order.
        """
        prompts = Prompts(self._template, self._examples, (test_data, targets), masks)
        evaluator, (rows, queries) = self._evaluator(), map(range, prompts.shape)
        announce(evaluator, (case for row in rows for case in prompts.cases(row, queries)))
        values = [list(scores(evaluator, prompts.cases(row, queries))) for row in rows]
        table = torch.tensor(values, dtype=torch.float64).view(prompts.shape)
        return measured(table, self._measurement)


def refuse_in_context(model: nn.Module) -> None:
    """For methods that need weights, before they find fault with anything less to the point."""
    if isinstance(model, InContextModel):
        raise ExplainerError(_NO_WEIGHTS)


def measured(values: Tensor, measurement: str) -> Tensor:
    """Return the measurement of an evaluator's scores."""
    if measurement == "score":
        return values
    outcomes = values.log() if measurement == "log_prob" else values.logit()
    if len(faulty := values[~outcomes.isfinite() | (values > 1)]):
        raise EvaluatorError(
            f"The evaluator gave {float(faulty[0])}, which is no probability with a finite "
            f"{measurement}. Set task_args.measurement to score, which takes any number as it is."
        )
    return outcomes


def _rows(template: Template, inputs: Any, targets: Tensor) -> list[Row]:
    """Read the strings back from a batch of bytes."""
    rows: list[Row] = []
    for index, target in enumerate(targets):
        real = inputs["attention_mask"][index].bool()
        ids = inputs["input_ids"][index][real]
        if template.labels:
            texts = _split(ids, inputs["token_type_ids"][index][real].bool())
            rows.append((texts[: template.columns], template.labels[int(target)].strip()))
        else:
            text, answer = _split(ids, target[real] != IGNORE)
            rows.append(([text], answer))
    return rows


def _split(ids: Tensor, second: Tensor) -> list[str]:
    return [bytes(part.tolist()).decode().strip() for part in (ids[~second], ids[second])]
