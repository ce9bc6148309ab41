"""What an evaluator is, how any of them is run on many inputs, and summaries of its scores."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from tdahub.errors import EvaluatorError, whole_number

Case = tuple[Any, Any]  # an input and its expected outputs


@runtime_checkable
class ModelEvaluator(Protocol):
    """Any callable that says how well a model does on one input. Higher is better."""

    def __call__(self, input: Any, expected_outputs: Any, /) -> float: ...


class BatchEvaluator(ABC):
    """An evaluator that gains from seeing many cases at once."""

    def __call__(self, input: Any, expected_outputs: Any) -> float:
        return next(self._scores([(input, expected_outputs)]))

    @abstractmethod
    def _scores(self, cases: Sequence[Case]) -> Iterator[float]: ...

    @abstractmethod
    def _announce(self, cases: Iterable[Case]) -> None:
        """Say what a run of `cases` will cost, or refuse it."""

    @abstractmethod
    def _identity(self) -> Any:
        """Return what decides the scores, as JSON. It holds no secret."""


def score_all(
    evaluator: ModelEvaluator, inputs: Iterable[Any], expected_outputs: Iterable[Any]
) -> list[float]:
    """Return the score of each input, with its entry of `expected_outputs`.

    Prompts that begin alike share that work. Requests to an API are counted before the first is
    sent, and run side by side.
    """
    if isinstance(inputs, str) or isinstance(expected_outputs, str):
        raise EvaluatorError("Give lists of inputs and of their expected outputs, not one string.")
    inputs, expected = list(inputs), list(expected_outputs)
    if len(inputs) != len(expected):
        raise EvaluatorError(
            f"There are {len(inputs):,} inputs and {len(expected):,} entries of expected outputs. "
            "Give one entry an input."
        )
    cases = list(zip(inputs, expected, strict=True))
    announce(evaluator, cases)
    return list(scores(evaluator, cases))


def announce(evaluator: ModelEvaluator, cases: Iterable[Case]) -> None:
    if isinstance(evaluator, BatchEvaluator):
        evaluator._announce(cases)


def scores(evaluator: ModelEvaluator, cases: Sequence[Case]) -> Iterator[float]:
    """Yield a finite number for each case, as soon as it is known."""
    if isinstance(evaluator, BatchEvaluator):
        given = evaluator._scores(cases)
    else:
        given = (evaluator(*case) for case in cases)
    for (input, _), score in zip(cases, given, strict=True):
        try:
            number = math.nan if isinstance(score, str | bytes) else float(score)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            raise EvaluatorError(
                f"The evaluator must return one finite number, and gave {score!r:.60} for the "
                f"input that ends in {repr(input)[-80:]}."
            )
        yield number


def accepted(expected_outputs: Any) -> list[Any]:
    """Return the distinct accepted outputs, of which one may be given on its own."""
    if hasattr(expected_outputs, "tolist"):
        expected_outputs = expected_outputs.tolist()
    if isinstance(expected_outputs, str | bytes) or not isinstance(expected_outputs, Iterable):
        return [expected_outputs]
    given = list(expected_outputs)
    if not given:
        raise EvaluatorError("expected_outputs is empty. Give at least one accepted output.")
    return [output for index, output in enumerate(given) if output not in given[:index]]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[torch.device]:
    """Yield the model's device, in eval mode and without gradients, then restore its modes."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield next(model.parameters(), torch.empty(0)).device
    finally:
        for module, training in modes:
            module.training = training


def mean_score(scores: Iterable[float]) -> float:
    """Return the mean. No scores, or one that is not finite, is an error."""
    return fmean(_checked(scores))


def mean_by_group(scores: Iterable[float], groups: Iterable[Any]) -> dict[Any, float]:
    """Return the mean of each group, in order of appearance. `groups` has one entry a score."""
    values = _checked(scores)
    # Tensors hash by identity, which would make every score a group of its own.
    names = [group.item() if hasattr(group, "item") else group for group in groups]
    if len(names) != len(values):
        raise EvaluatorError(
            f"There are {len(values):,} scores and {len(names):,} groups. Give each score's group."
        )
    members = defaultdict(list)
    for name, value in zip(names, values, strict=True):
        members[name].append(value)
    return {name: fmean(group) for name, group in members.items()}


def worst_cases(scores: Iterable[float], k: int = 5) -> list[tuple[int, float]]:
    """Return ``(index, score)`` of the `k` lowest scores, the lowest first."""
    k = whole_number("k", k, 1, EvaluatorError)
    return sorted(enumerate(_checked(scores)), key=lambda case: case[1])[:k]


def _checked(scores: Iterable[float]) -> list[float]:
    values = [float(score) for score in scores]
    if not values:
        raise EvaluatorError("There are no scores to summarise.")
    for index, value in enumerate(values):
        if not math.isfinite(value):
            raise EvaluatorError(f"Score {index} is {value}. Scores must be finite.")
    return values
