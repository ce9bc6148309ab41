"""The built-in architectures."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from tdahub.models.registry import register_model

_Layer = Callable[[], nn.Module]
_CHOICES: Mapping[str, Mapping[str, _Layer]] = {
    "activation": {"relu": nn.ReLU, "gelu": nn.GELU},
    "pooling": {"max": partial(nn.MaxPool2d, 2), "average": partial(nn.AvgPool2d, 2)},
}
# Max-pooled features are large; scaling the logits down lets high learning rates work.
_LOGIT_SCALE, _QUANDA_LOGIT_SCALE = 0.125, 0.2


def _chosen(argument: str, name: str) -> _Layer:
    """Return what makes the layer that `argument` calls `name`."""
    layers = _CHOICES[argument]
    if not isinstance(name, str) or name not in layers:
        raise ValueError(f"{argument} must be {' or '.join(map(repr, layers))}, not {name!r}.")
    return layers[name]


@register_model("linear")
class Linear(nn.Module):
    """One layer, ``fc``, on the flattened input."""

    def __init__(self, in_features: int, num_outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.fc = nn.Linear(in_features, num_outputs, bias=bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.fc(inputs.flatten(1))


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
        activate = _chosen("activation", activation)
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


@register_model("lenet")
class LeNet(nn.Module):
    """LeNet-5 for 1×28×28 images. Explainers' arguments refer to its layers by name."""

    def __init__(
        self, num_outputs: int = 10, activation: str = "relu", pooling: str = "max"
    ) -> None:
        super().__init__()
        activate, pool = _chosen("activation", activation), _chosen("pooling", pooling)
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


def _block(in_channels: int, out_channels: int, pool: bool = False) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(out_channels),
        relu=nn.ReLU(),
    )
    if pool:
        layers["pool"] = nn.MaxPool2d(2)
    return nn.Sequential(layers)


@register_model("resnet9")
class ResNet9(nn.Module):
    """Eight convolutions and ``fc``, for images of 8×8 or more."""

    def __init__(self, num_outputs: int = 10, in_channels: int = 3, width: int = 64) -> None:
        super().__init__()
        self.stem = _block(in_channels, width)
        self.down_1 = _block(width, 2 * width, pool=True)
        self.residual_1 = nn.Sequential(*(_block(2 * width, 2 * width) for _ in range(2)))
        self.down_2 = _block(2 * width, 4 * width, pool=True)
        self.down_3 = _block(4 * width, 8 * width, pool=True)
        self.residual_2 = nn.Sequential(*(_block(8 * width, 8 * width) for _ in range(2)))
        self.fc = nn.Linear(8 * width, num_outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.down_1(self.stem(inputs))
        hidden = self.down_3(self.down_2(hidden + self.residual_1(hidden)))
        hidden = hidden + self.residual_2(hidden)
        # Unlike adaptive pooling, amax has a deterministic gradient on a GPU.
        return self.fc(hidden.amax((2, 3))) * _LOGIT_SCALE


def _unit(channels: tuple[int, int], size: int = 3, stride: int = 1, padding: int = 1) -> nn.Module:
    convolution = nn.Conv2d(*channels, size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels[1]), nn.ReLU())


class _Skip(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.module = nn.Sequential(*(_unit((width, width)) for _ in range(2)))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.module(hidden)


class _SpatialMax(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.amax((2, 3), keepdim=True)


@register_model("quanda_resnet9")
class QuandaResNet9(nn.Module):
    """quanda's narrower ResNet-9, with its names of layers. ``model.9`` is the last."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.model = nn.Sequential(
            _unit((3, 64)),
            _unit((64, 128), size=5, stride=2, padding=2),
            _Skip(128),
            _unit((128, 256)),
            nn.MaxPool2d(2),
            _Skip(256),
            _unit((256, 128), padding=0),
            _SpatialMax(),
            nn.Flatten(),
            nn.Linear(128, num_classes, bias=False),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs) * _QUANDA_LOGIT_SCALE
