"""What is measured on a causal language model: the log-probability of an answer.

Targets are ``[B, T]``, aligned with the inputs' tokens, and −100 outside the answer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.text.padding import IGNORE
from tdahub.errors import DataError
from tdahub.models.calling import logits_of


def answer_logits(model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    """Return the logits ``[A, V]`` that predict the answers' ``A`` tokens, row after row.

    A transformers model runs its head, which is most of its memory, on those positions alone.
    """
    tokens = inputs if isinstance(inputs, Tensor) else inputs["input_ids"]
    if targets.shape != tokens.shape:
        raise DataError(
            f"Targets for generation must be {list(tokens.shape)}, like the tokens, with −100 "
            f"outside the answer, not {list(targets.shape)}."
        )
    predicting = nn.functional.pad(targets[:, 1:] != IGNORE, (0, 1))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None:
        return logits_of(model, inputs)[predicting]
    selected = []

    def select(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        selected.append(True)
        return args[0][predicting][None], *args[1:]

    with head.register_forward_pre_hook(select, prepend=True):
        logits = logits_of(model, inputs)
    return logits[0] if selected else logits[predicting]


def answer_tokens(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row ``[A]`` and the token ``[A]`` that each of `answer_logits` predicts."""
    shifted = targets[:, 1:]
    answer = shifted != IGNORE
    return answer.nonzero()[:, 0], shifted[answer]


def summed_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Return ``[B]`` from the answers' `logits` ``[A, V]``."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = nn.functional.cross_entropy(logits, answer_tokens(targets)[1], reduction="none")
    answer = targets[:, 1:] != IGNORE
    return losses.new_zeros(answer.shape).masked_scatter(answer, -losses).sum(1)


def answer_log_probs(model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    """Return ``[B]``: the summed log-probability of each row's answer."""
    return summed_log_probs(answer_logits(model, inputs, targets), targets)
