import pytest
import torch
from torch.nn.functional import avg_pool2d, gelu

from tdahub import register_model
from tdahub.errors import ConfigError
from tdahub.models.calling import logits_of
from tdahub.models.registry import build_model


@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("linear", {"in_features": 64}, (1, 8, 8)),
        ("mlp", {"in_features": 64, "hidden": [8, 4], "dropout": 0.1}, (1, 8, 8)),
        ("lenet", {}, (1, 28, 28)),
        ("resnet9", {"width": 4}, (3, 32, 32)),
    ],
)
def test_architectures_give_logits_and_their_weights_follow_the_seed(name, args, shape):
    inputs = torch.rand(2, *shape)
    first, again, other = (
        build_model(name, {**args, "num_outputs": 7}, seed).eval()(inputs) for seed in (1, 1, 2)
    )
    assert first.shape == (2, 7)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_lenet_has_the_published_layers():
    shapes = {k: list(v.shape) for k, v in build_model("lenet", {}, 0).named_parameters()}
    assert {name: shape for name, shape in shapes.items() if name.endswith("weight")} == {
        "conv_1.weight": [6, 1, 5, 5],
        "conv_2.weight": [16, 6, 5, 5],
        "fc_1.weight": [120, 256],
        "fc_2.weight": [84, 120],
        "fc_3.weight": [10, 84],
    }


def test_activation_and_pooling_choose_the_layers():
    model = build_model("lenet", {"activation": "gelu", "pooling": "average"}, 0)
    hidden = inputs = torch.randn(2, 1, 28, 28)
    for convolution in (model.conv_1, model.conv_2):
        hidden = avg_pool2d(gelu(convolution(hidden)), 2)
    expected = model.fc_3(gelu(model.fc_2(gelu(model.fc_1(hidden.flatten(1))))))
    assert torch.equal(model(inputs), expected)
    args = {"in_features": 784, "hidden": [4], "num_outputs": 2, "activation": "gelu"}
    model = build_model("mlp", args, 0)
    assert list(dict(model.named_children())) == ["fc_1", "gelu_1", "dropout_1", "fc_2"]
    assert torch.equal(model(inputs), model.fc_2(gelu(model.fc_1(inputs.flatten(1)))))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"activation": "tanh"}, "activation must be 'relu' or 'gelu', not 'tanh'"),
        ({"pooling": ["max"]}, "pooling must be 'max' or 'average'"),
    ],
)
def test_an_unknown_activation_or_pooling_is_refused_with_the_choices(args, message):
    with pytest.raises(ConfigError, match=message):
        build_model("lenet", args, 0)


def test_arguments_in_quotes_get_the_types_of_a_built_in_model():
    model = build_model("linear", {"in_features": "3", "num_outputs": 2.0, "bias": "false"}, 0)
    assert (model.fc.weight.shape, model.fc.bias) == ((2, 3), None)
    with pytest.raises(ConfigError, match="in_features: .* not 'many'"):
        build_model("linear", {"in_features": "many", "num_outputs": 2}, 0)


def test_an_unknown_model_or_argument_is_named():
    with pytest.raises(ConfigError, match="'lenett' is not registered. Did you mean 'lenet'"):
        build_model("lenett", {}, 0)
    with pytest.raises(ConfigError, match="num_classes"):
        build_model("lenet", {"num_classes": 3}, 0)


def test_a_taken_name_cannot_be_registered_again():
    with pytest.raises(ConfigError, match="taken"):
        register_model("lenet")(torch.nn.Identity)


def test_a_dict_is_passed_by_keyword_or_whole_as_forward_takes_it():
    class ByKeyword(torch.nn.Module):
        def forward(self, a, b=0):
            return a - b

    class Whole(torch.nn.Module):
        def forward(self, batch):
            return batch["a"] - batch["b"]

    inputs = {"b": torch.tensor(1), "a": torch.tensor(3)}
    assert logits_of(ByKeyword(), inputs) == logits_of(Whole(), inputs) == 2
