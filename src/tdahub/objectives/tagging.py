"""A class for each token or pixel. A target of −100 is skipped.

Logits are ``[B, T, C]`` for targets ``[B, T]``, and ``[B, C, H, W]`` for targets ``[B, H, W]``.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdahub.data.batches import Inputs
from tdahub.data.text.padding import IGNORE
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective, register_objective
from tdahub.objectives.classification import margins, refuse_softmax


@register_objective("tagging")
class Tagging(FullObjective):
    """The cross-entropy, summed over a row's positions.

    `forward` gives ``[B, 2]``: the log-probability of a row's tags, and how many are predicted.
    """

    name = "tagging"
    measurements = ("log_prob",)
    summarises = True

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        log_probs = F.logsigmoid(margins(classes_last(outputs), targets.clamp_min(0)))
        return log_probs.where(targets != IGNORE, 0).flatten(1).sum(1)

    def forward(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
        outputs = super().forward(model, inputs, targets)
        self.check(outputs, targets, "given")
        hits = (classes_last(outputs).argmax(-1) == targets).flatten(1).sum(1)
        return torch.stack([self.measure(outputs, targets), hits], 1)

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        logits = classes_last(outputs.detach())
        if (
            outputs.ndim < 3
            or logits.shape[1:-1] != targets.shape[1:]
            or logits.shape[-1] < 2
            or targets.is_floating_point()
        ):
            raise ConfigError(
                "The objective tagging needs logits [B, T, C] and whole-number labels [B, T], or "
                "logits [B, C, H, W] and labels [B, H, W], of two or more classes. The outputs "
                f"are {list(outputs.shape)} and the {what} labels {list(targets.shape)} of "
                f"{targets.dtype}. Transpose or resize the logits in the model."
            )
        refuse_softmax(logits)
        width = logits.shape[-1]
        if len(wrong := targets[(targets != IGNORE) & ((targets < 0) | (targets >= width))]):
            raise ConfigError(
                f"A {what} label is {int(wrong[0])}, but the model's classes are 0 to {width - 1}. "
                "A position that is to be skipped has the label −100."
            )

    def mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Other libraries' training code passes the model's own logits.
        losses = self.row_losses if outputs.ndim == 2 else self.loss
        return losses(outputs, targets).mean()

    def quality(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        tags = max(int((targets != IGNORE).sum()), 1)
        return {"tag_accuracy": outputs[:, 1].double().sum().item() / tags}

    def num_outputs(self, targets: Tensor) -> int:
        return max(2, int(targets.max()) + 1)


def classes_last(outputs: Tensor) -> Tensor:
    """Return the logits with their classes on the last axis, and so aligned with the targets."""
    return outputs.movedim(1, -1) if outputs.ndim > 3 else outputs
