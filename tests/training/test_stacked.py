import pytest
import torch

from tdahub._randomness import seeded
from tdahub.data.examples import Examples
from tdahub.models.registry import build_model
from tdahub.objectives.classification import Classification
from tdahub.training.single import train_model
from tdahub.training.stack import Stack, predict_each, stack_size, train_stack
from tests.training.problems import DEVICES, MLP_ARGS, examples, recipe, weights

MODELS = {
    "linear": ({"in_features": 16, "num_outputs": 3, "bias": False}, (1, 4, 4)),
    "mlp": (MLP_ARGS | {"hidden": [8, 6]}, (1, 4, 4)),
    "lenet": ({"num_outputs": 3}, (1, 28, 28)),
    "mlp gelu": (MLP_ARGS | {"activation": "gelu"}, (1, 4, 4)),
    "lenet gelu average": ({"activation": "gelu", "pooling": "average"}, (1, 28, 28)),
    "lenet gelu": ({"activation": "gelu"}, (1, 28, 28)),
    "lenet 29×31": ({}, (1, 29, 31)),
}
RECIPES = [
    recipe(optimizer="sgd", lr=0.05, optimizer_kwargs={"momentum": 0.9, "weight_decay": 0.01}),
    # A larger eps keeps these from blowing the rounding of a vanishing gradient up to a full step.
    recipe(optimizer="adamw", optimizer_kwargs={"eps": 1e-2}, scheduler="one_cycle"),
    recipe(optimizer="rmsprop", lr=1e-3, optimizer_kwargs={"eps": 1e-2}, scheduler="cosine"),
]
SEEDS = (3, 1, 4, 5)
ROWS = torch.arange(80).view(20, 4).T


def members(name, **changes):
    return [build_model(name.split()[0], MODELS[name][0] | changes, seed) for seed in SEEDS]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", RECIPES, ids=lambda settings: settings.optimizer)
@pytest.mark.parametrize("name", MODELS)
def test_a_stack_takes_the_steps_of_training_one_by_one(name, settings, device):
    # A GPU's own dropout draws its masks in another order.
    changes = {"dropout": 0} if "mlp" in name and device == "cuda" else {}
    data, stacked = examples(80, MODELS[name][1]), members(name, **changes)
    assert train_stack(stacked, data, ROWS, settings, SEEDS, device=device) == [True] * 4
    for ours, alone, rows, seed in zip(stacked, members(name, **changes), ROWS, SEEDS, strict=True):
        start = weights(alone)
        train_model(alone, Examples(*data.take(rows)), settings, seed, device=device)
        moved = (weights(alone) - start).norm()
        assert (weights(ours) - weights(alone)).norm() < 1e-4 * moved


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("poison", [7.0, torch.nan])
def test_nothing_of_one_member_reaches_another(name, poison, device):
    data = examples(80, MODELS[name][1])
    inputs, labels = data.take(torch.arange(80))
    inputs[ROWS[1]] += poison
    clean, changed = members(name), members(name)
    train_stack(clean, data, ROWS, recipe(), SEEDS, device=device)
    converged = train_stack(changed, Examples(inputs, labels), ROWS, recipe(), SEEDS, device=device)
    same = [torch.equal(weights(a), weights(b)) for a, b in zip(clean, changed, strict=True)]
    assert same == [True, False, True, True]
    assert converged == [True, poison == 7, True, True]


@pytest.mark.parametrize("name", MODELS)
def test_on_a_shared_batch_a_stack_steps_like_each_model_under_one_dropout_mask(name):
    inputs, _ = examples(10, MODELS[name][1]).take(torch.arange(10))
    flat = inputs.shape[-1] * 2 // 3
    inputs[..., :flat, :flat] = -1  # On a flat background, the values that are pooled are tied.
    stacked = members(name)
    stack = Stack(stacked, [])
    state = {
        key: weight.detach().clone().requires_grad_() for key, weight in stack.named_parameters()
    }
    for weight in stack.parameters():
        weight.detach().fill_(torch.nan)
    with seeded(0):
        logits = torch.func.functional_call(stack, state, inputs[None])
    slopes = torch.autograd.grad(logits.sin().sum(), list(state.values()))
    stack.load_state_dict(
        {key: state[key] - slope for key, slope in zip(state, slopes, strict=True)}
    )
    stack.write_back()
    for ours, alone, our_logits in zip(stacked, members(name), logits, strict=True):
        with seeded(0):
            expected = alone(inputs)
        expected.sin().sum().backward()
        torch.optim.SGD(alone.parameters(), lr=1).step()
        torch.testing.assert_close(our_logits, expected)
        torch.testing.assert_close(weights(ours), weights(alone))


@pytest.mark.parametrize("name", MODELS)
def test_on_a_shared_batch_a_diverged_member_leaves_the_others_their_bits(name):
    inputs, _ = examples(7, MODELS[name][1]).take(torch.arange(7))
    clean, changed = members(name), members(name)
    next(changed[1].parameters()).detach().fill_(torch.nan)
    for stack in (Stack(clean, []), Stack(changed, [])):
        with seeded(0):
            stack(inputs[None]).square().sum().backward()
        torch.optim.SGD(stack.parameters(), lr=1).step()
        stack.write_back()
    same = [torch.equal(weights(a), weights(b)) for a, b in zip(clean, changed, strict=True)]
    assert same == [True, False, True, True]


@pytest.mark.parametrize("name", ["mlp", "lenet", "lenet gelu average"])
def test_predicting_together_gives_each_models_logits(name):
    data, models = examples(65, MODELS[name][1]), members(name)
    expected = torch.stack([model.eval()(data.take(torch.arange(65))[0]) for model in models])
    torch.testing.assert_close(predict_each(models, data, Classification()), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"max_grad_norm": 1},
        {"scheduler": "reduce_on_plateau"},
        {"augmentation": {"flip": True}},
        {"micro_batch_size": 2},
    ],
)
def test_recipes_that_would_couple_the_members_or_that_save_memory_are_not_stacked(changes):
    model, cpu = members("mlp")[0], torch.device("cpu")
    assert stack_size(model, recipe(), (16,), cpu) > 1
    assert stack_size(model, recipe(**changes), (16,), cpu) == 1
