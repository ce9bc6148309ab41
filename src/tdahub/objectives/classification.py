"""One class of several: logits ``[B, C]`` and class numbers ``[B]``."""

from typing import Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from tdahub.config.strict import Strict
from tdahub.data.examples import are_classes
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective, register_objective, widened


class _ClassificationArgs(Strict):
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    class_weights: list[NonNegativeFloat] | None = None


@register_objective("classification")
class Classification(FullObjective):
    """Cross-entropy. With class weights too, a batch's loss is the plain mean over its rows."""

    name = "classification"
    labels = "classes"
    measurements = ("margin", "log_prob")

    def __init__(self, **args: Any) -> None:
        self._args = _ClassificationArgs.parse(args, "objective.args")
        self.args = self._args.model_dump(exclude_defaults=True)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.args:
            return -self.measured(outputs, targets, "log_prob")
        outputs, weights = widened(outputs), self._args.class_weights
        return F.cross_entropy(
            outputs,
            targets.long(),
            outputs.new_tensor(weights) if weights else None,
            reduction="none",
            label_smoothing=self._args.label_smoothing,
        )

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        margin = margins(outputs, targets)
        # log p = log sigmoid(margin), which keeps 1 − p where log_softmax would round it to 0.
        return margin if measurement == "margin" else F.logsigmoid(margin)

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        if outputs.ndim != 2 or outputs.shape[1] < 2 or not are_classes(targets):
            raise ConfigError(
                "The objective classification needs logits [B, C] of two or more classes and "
                f"whole-number labels [B], but the outputs are {list(outputs.shape)} and the "
                f"{what} labels {list(targets.shape)} of {targets.dtype}. Name another objective, "
                "such as regression or binary."
            )
        width, weights = outputs.shape[1], self._args.class_weights
        refuse_softmax(outputs)
        lowest, highest = (int(label) for label in targets.aminmax())
        if lowest < 0 or highest >= width:
            raise ConfigError(
                f"The {what} labels run from {lowest} to {highest}, but the model has {width} "
                "outputs. Set num_outputs in model.args to the number of classes."
            )
        if weights is not None and (len(weights) != width or not any(weights)):
            raise ConfigError(
                f"objective.args.class_weights needs {width} numbers, one for each class and not "
                f"all 0, but is {weights!r:.80}."
            )

    def mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.args:
            return super().mean_loss(outputs, targets)
        return F.cross_entropy(outputs, targets)

    def stacked_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.args:
            return super().stacked_losses(outputs, targets)
        # Classes go on the middle axis, where softmax is vectorised across examples.
        return -outputs.mT.log_softmax(1).gather(1, targets[:, None]).mean((1, 2))

    def classes(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)


def refuse_softmax(outputs: Tensor) -> None:
    """Refuse `outputs` ``[..., C]`` that are probabilities."""
    if outputs.min() >= 0 and (outputs.sum(-1) - 1).abs().max() < 4e-3:  # bfloat16's error
        raise ConfigError(
            "The model returns probabilities, and losses and margins are taken of logits. "
            "Remove its last softmax."
        )


def margins(logits: Tensor, targets: Tensor) -> Tensor:
    """Return ``log p − log(1 − p)``: finite, with exact gradients, however sure the model is."""
    logits = widened(logits)
    index = targets.long().expand(logits.shape[:-1]).unsqueeze(-1)
    others = logits.scatter(-1, index, -torch.inf).logsumexp(-1)
    return logits.gather(-1, index).squeeze(-1) - others
