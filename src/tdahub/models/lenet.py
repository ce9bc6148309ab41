"""LeNet-5 for 1×28×28 images."""

from torch import Tensor, nn

from tdahub.models.choices import chosen
from tdahub.models.registry import register_model


@register_model("lenet")
class LeNet(nn.Module):
    """Its layer names are public: explainers' arguments refer to them."""

    def __init__(
        self, num_outputs: int = 10, activation: str = "relu", pooling: str = "max"
    ) -> None:
        super().__init__()
        activate, pool = chosen("activation", activation), chosen("pooling", pooling)
        self.conv_1 = nn.Conv2d(1, 6, 5)
        self.add_module(f"{activation}_1", activate())
        self.pool_1 = pool()
        self.conv_2 = nn.Conv2d(6, 16, 5)
        self.add_module(f"{activation}_2", activate())
        self.pool_2 = pool()
        self.fc_1 = nn.Linear(256, 120)
        self.add_module(f"{activation}_3", activate())
        self.fc_2 = nn.Linear(120, 84)
        self.add_module(f"{activation}_4", activate())
        self.fc_3 = nn.Linear(84, num_outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs
        for layer in self.children():
            hidden = layer(hidden.flatten(1) if layer is self.fc_1 else hidden)
        return hidden
