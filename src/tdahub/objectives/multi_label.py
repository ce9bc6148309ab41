"""Any number of classes at once: logits ``[B, C]``, and as many targets of 0 or 1."""

from torch import Tensor, nn
from torch.nn import functional as F

from tdahub.data.batches import Inputs
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective, widened
from tdahub.objectives.binary import refuse_sigmoid
from tdahub.objectives.registry import register_objective


@register_objective("multi_label")
class MultiLabel(FullObjective):
    """The logistic loss, summed over the classes."""

    name = "multi_label"
    labels = "sets"
    measurements = ("log_prob",)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -self.measure(outputs, targets)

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
