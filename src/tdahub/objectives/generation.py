"""The answer of a causal or an encoder-decoder language model: see `tdahub.models.generation`."""

import math

from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.text.padding import IGNORE
from tdahub.models.generation import (
    after_start,
    answer_log_probs,
    answer_logits,
    answer_tokens,
    summed_log_probs,
    token_log_probs,
)
from tdahub.objectives.base import FullObjective, register_objective


@register_objective("generation")
class Generation(FullObjective):
    """The cross-entropy of the answer's tokens, summed.

    No vocabulary could be stored, so `forward` gives the answer's log-probability, ``[B, 1]``.
    """

    name = "generation"
    measurements = ("log_prob",)
    summarises = True

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        return summed_log_probs(outputs[:, :-1][targets[:, 1:] != IGNORE], targets)

    def forward(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
        return answer_log_probs(model, inputs, targets)[:, None]

    def mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -outputs.mean()

    def correct(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
        rows, tokens = answer_tokens(after_start(model, targets))
        missed = answer_logits(model, inputs, targets).argmax(1) != tokens
        return rows[missed].bincount(minlength=len(targets)) == 0

    def quality(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        tokens = int((targets != IGNORE).sum())
        return {"perplexity": math.exp(min(-outputs.double().sum().item() / tokens, 700))}


class GenerationByToken(Generation):
    """The same loss, with an output for each target, ``[B, T]``, so that each can have a weight."""

    def forward(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
        terms = token_log_probs(model, inputs, targets)
        return nn.functional.pad(terms, (targets.shape[1] - terms.shape[1], 0))

    def mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -outputs.sum(1).mean()
