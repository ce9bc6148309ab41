import pytest
import torch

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
