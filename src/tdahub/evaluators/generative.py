"""A language model's probability of going on with an accepted output."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from tdahub.errors import EvaluatorError
from tdahub.evaluators.base import BatchEvaluator, Case, accepted
from tdahub.evaluators.generative_model import Continuation, GenerativeModel, Tokens
from tdahub.evaluators.local import LocalModel

_CHUNK = 256


class GenerativeEvaluator(BatchEvaluator):
    """``evaluator(prompt, outputs)`` is the probability that one of `outputs` comes next.

    An output is appended to the prompt as it is, so a word needs its space: ``" yes"``. Spaces
    that end the prompt count as the start of the output. An output that repeats another, or whose
    tokens begin with another's, adds nothing.

    Parameters
    ----------
    model
        A transformers causal language model, or what `api_to_generative_model` returns.
    tokenizer : optional
        A local model's fast tokenizer.
    add_bos : bool, optional
        Whether a local model reads its start token first. By default, if its tokenizer adds it.
    """

    def __init__(self, model: Any, tokenizer: Any = None, *, add_bos: bool | None = None) -> None:
        if isinstance(model, nn.Module):
            model = LocalModel(model, tokenizer, add_bos)
        elif not isinstance(model, GenerativeModel):
            raise EvaluatorError(
                "model must be a causal language model or come from api_to_generative_model, "
                f"not a {type(model).__name__}."
            )
        elif tokenizer is not None or add_bos is not None:
            raise EvaluatorError("A server does its own tokenising: drop tokenizer and add_bos.")
        self._model: GenerativeModel = model

    def __repr__(self) -> str:
        return f"GenerativeEvaluator({self._model!r})"

    def log_prob(self, input: str, expected_outputs: str | Iterable[str]) -> float:
        """Return the log of the probability, which stays exact where that would round to 0."""
        return next(self._log_probs([(input, expected_outputs)]))

    def _scores(self, cases: Sequence[Case]) -> Iterator[float]:
        return map(math.exp, self._log_probs(cases))

    def _announce(self, cases: Iterable[Case]) -> None:
        self._model._announce(each for case in cases for each in _continuations(*case))

    def _identity(self) -> Any:
        return self._model._identity()

    def _log_probs(self, cases: Sequence[Case]) -> Iterator[float]:
        for start in range(0, len(cases), _CHUNK):
            groups = [_continuations(*case) for case in cases[start : start + _CHUNK]]
            distinct = list(dict.fromkeys(each for group in groups for each in group))
            tokens = dict(zip(distinct, self._model._tokens(distinct), strict=True))
            for group in groups:
                yield _union([tokens[each] for each in group])


def _continuations(prompt: Any, expected_outputs: Any) -> list[Continuation]:
    outputs = accepted(expected_outputs)
    if not isinstance(prompt, str):
        raise EvaluatorError(f"A prompt must be a string, not a {type(prompt).__name__}.")
    if not all(isinstance(output, str) and output for output in outputs):
        raise EvaluatorError(f"Outputs must be strings, and not empty: {outputs!r:.80}.")
    # Tokenisers give a space to the word after it.
    stem = prompt.rstrip(" ")
    return [Continuation(stem, prompt[len(stem) :] + output) for output in outputs]


def _union(outputs: list[Tokens]) -> float:
    """Return the log-probability of any of `outputs`, by summing those that exclude each other."""
    sums: dict[tuple[Any, ...], float] = {}
    for tokens in sorted(outputs, key=len):
        path, log_probs = zip(*tokens, strict=True)
        if not any(path[: len(shorter)] == shorter for shorter in sums):
            sums[path] = math.fsum(log_probs)
    return min(float(np.logaddexp.reduce(sorted(sums.values()))), 0.0)
