"""A multilayer perceptron."""

from collections.abc import Sequence

from torch import Tensor, nn

from tdahub.models.choices import chosen
from tdahub.models.registry import register_model


@register_model("mlp")
class MLP(nn.Module):
    """``fc_i``, ``relu_i`` or ``gelu_i``, and ``dropout_i`` for each width, then a last ``fc``."""

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        num_outputs: int,
        dropout: float = 0.0,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        activate = chosen("activation", activation)
        for depth, width in enumerate(hidden, start=1):
            self.add_module(f"fc_{depth}", nn.Linear(in_features, width))
            self.add_module(f"{activation}_{depth}", activate())
            self.add_module(f"dropout_{depth}", nn.Dropout(dropout))
            in_features = width
        self.add_module(f"fc_{len(hidden) + 1}", nn.Linear(in_features, num_outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.flatten(1)
        for layer in self.children():
            hidden = layer(hidden)
        return hidden
