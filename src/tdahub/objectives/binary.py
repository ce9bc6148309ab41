"""Answers of yes or no: one for each row, or one for each of several labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from tdahub.data.batches import Inputs
from tdahub.errors import ConfigError
from tdahub.models.calling import logits_of
from tdahub.objectives.base import FullObjective, register_objective, widened

_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone")


@register_objective("binary")
class Binary(FullObjective):
    """The logistic loss."""

    name = "binary"
    labels = "classes"
    measurements = ("margin", "log_prob")

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        logits = widened(outputs).flatten()
        margin = logits.where(targets.flatten() == 1, -logits)
        return margin if measurement == "margin" else F.logsigmoid(margin)

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        if outputs[0].numel() != 1 or targets[0].numel() != 1:
            raise ConfigError(
                "The objective binary needs one logit and one label for each row, but the outputs "
                f"are {list(outputs.shape)} and the {what} labels {list(targets.shape)}. Set "
                "num_outputs in model.args to 1, or use the objective classification."
            )
        if len(wrong := targets[(targets != 0) & (targets != 1)]):
            raise ConfigError(
                f"A model with one output has the objective binary unless another is named, and "
                f"its labels must be 0 or 1, but a {what} label is {wrong[0].item():g}. For "
                "numbers, set the objective to regression; for more classes, raise num_outputs."
            )

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        refuse_sigmoid(model, inputs)

    def classes(self, outputs: Tensor) -> Tensor:
        return (outputs.flatten() > 0).long()

    def num_outputs(self, targets: Tensor) -> int:
        return 1


@torch.inference_mode(False)
@torch.enable_grad()
def refuse_sigmoid(model: nn.Module, inputs: Inputs) -> None:
    # A number between 0 and 1 may well be a logit, so ask autograd how it was made.
    step: Any = logits_of(model, tree_map(Tensor.clone, inputs)).grad_fn
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    if step and step.name().startswith("Sigmoid"):
        raise ConfigError(
            "The model returns a probability, and losses and margins are taken of a logit. "
            "Remove its last sigmoid."
        )


@register_objective("multi_label")
class MultiLabel(FullObjective):
    """The logistic loss, summed over the classes."""

    name = "multi_label"
    labels = "sets"
    measurements = ("log_prob",)

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        logits = widened(outputs)
        return F.logsigmoid(logits.where(targets == 1, -logits)).flatten(1).sum(1)

    def check(self, outputs: Tensor, targets: Tensor, what: str = "training") -> None:
        if outputs.ndim < 2 or outputs.shape[1:] != targets.shape[1:]:
            raise ConfigError(
                "The objective multi_label needs logits [B, C] and labels [B, C], but the outputs "
                f"are {list(outputs.shape)} and the {what} labels {list(targets.shape)}. Give "
                "each row a 0 or 1 for every class, and the model as many outputs."
            )
        if len(wrong := targets[(targets != 0) & (targets != 1)]):
            raise ConfigError(
                f"The labels of multi_label must be 0 or 1, but a {what} label is "
                f"{wrong[0].item():g}. For numbers, set the objective to regression."
            )

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        refuse_sigmoid(model, inputs)

    def quality(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        predicted, true = outputs > 0, targets == 1
        hits, both = int((predicted & true).sum()), int(predicted.sum() + true.sum())
        return {"micro_f1": 2 * hits / max(both, 1)}
