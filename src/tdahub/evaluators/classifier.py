"""A classifier's probability of the right label."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import nn

from tdahub.data.batches import Inputs, to_device
from tdahub.errors import EvaluatorError
from tdahub.evaluators.base import accepted, evaluating
from tdahub.models.calling import logits_of


class ClassifierEvaluator:
    """``evaluator(input, labels)`` is the probability of a label, or the sum over several.

    Parameters
    ----------
    model : nn.Module
        Returns logits. An input is one example without a batch axis: a tensor or a dict of them.
    tokenizer : optional
        With it, an input may be a text or a pair of texts. None is truncated.
    labels : list of str, optional
        The classes' names, so that a label may be a name. A transformers model has its own.
    """

    def __init__(
        self, model: nn.Module, tokenizer: Any = None, *, labels: Sequence[str] | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise EvaluatorError(f"model must be a torch module, not a {type(model).__name__}.")
        self._model, self._tokenizer = model, tokenizer
        names = getattr(getattr(model, "config", None), "id2label", None) or {}
        pairs = names.items() if labels is None else enumerate(labels)
        self._classes = {name: int(index) for index, name in pairs}

    def __call__(self, input: Any, expected_outputs: Any) -> float:
        with evaluating(self._model) as device:
            logits = logits_of(self._model, to_device(self._batch(input), device))
        if logits.ndim != 2 or len(logits) != 1 or logits.shape[1] < 2:
            raise EvaluatorError(
                "For one input the model must give logits [1, C] of at least two classes, not "
                f"{list(logits.shape)}. Give the input without a batch axis."
            )
        if not logits.logsumexp(1).isfinite():
            raise EvaluatorError("The model's logits are NaN or infinite for this input.")
        classes = {self._index(label, logits.shape[1]) for label in accepted(expected_outputs)}
        return min(1.0, float(logits[0].cpu().double().softmax(0)[sorted(classes)].sum()))

    def _batch(self, input: Any) -> Inputs:
        if isinstance(input, Mapping):
            return {name: torch.as_tensor(value)[None] for name, value in input.items()}
        texts = input if isinstance(input, tuple | list) else [input]
        if not all(isinstance(text, str) for text in texts):
            return torch.as_tensor(input)[None]
        if self._tokenizer is None or len(texts) not in (1, 2):
            raise EvaluatorError(
                "One text or a pair is an input only for ClassifierEvaluator(model, tokenizer)."
            )
        tokens = self._tokenizer(*texts, split_special_tokens=True, verbose=False)
        if (length := len(tokens["input_ids"])) > self._tokenizer.model_max_length:
            raise EvaluatorError(
                f"The text has {length:,} tokens, and the model reads "
                f"{self._tokenizer.model_max_length:,}. Shorten it."
            )
        return self._batch(tokens)

    def _index(self, label: Any, count: int) -> int:
        index = self._classes.get(label) if isinstance(label, str) else label
        if not isinstance(index, Integral) or not 0 <= int(index) < count:
            names = f", or one of {list(self._classes)!r:.200}" if self._classes else ""
            raise EvaluatorError(
                f"The label {label!r} is no class. Give a number from 0 to {count - 1}{names}."
            )
        return int(index)
