"""The pure step against PyTorch's own optimizers, and against finite differences."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tdahub._randomness import permutation, seeded
from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.models.architectures import MLP, LeNet
from tdahub.objectives.classification import Classification
from tdahub.training.batches import noise_seed
from tdahub.training.fixed_run import FixedRun, train_fixed
from tdahub.training.optimization import Optimization
from tdahub.training.reproduction import metasmoothness, require_replayable
from tdahub.training.retraining import Retraining
from tdahub.training.single import train_model

ROWS, SEED, CPU = 22, 7, torch.device("cpu")
RECIPES = [
    {"optimizer": "sgd"},
    {"optimizer": "sgd", "optimizer_kwargs": {"momentum": 0.9, "dampening": 0.2}},
    {
        "optimizer": "sgd",
        "optimizer_kwargs": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
        "max_grad_norm": 0.2,
    },
    {"optimizer": "sgd", "scheduler": "one_cycle"},
    {"optimizer": "adam", "scheduler": "one_cycle", "optimizer_kwargs": {"weight_decay": 0.1}},
    {"optimizer": "adam", "scheduler": "cosine", "optimizer_kwargs": {"amsgrad": True}},
    {"optimizer": "adamw", "scheduler": "linear", "optimizer_kwargs": {"eps_root": 1e-4}},
    {"optimizer": "adamw", "scheduler": "step", "scheduler_kwargs": {"step_size": 1}},
    {"optimizer": "rmsprop", "optimizer_kwargs": {"centered": True, "momentum": 0.5}},
]
each_recipe = pytest.mark.parametrize("changes", RECIPES, ids=lambda c: c["optimizer"])


def problem(changes=(), dtype=torch.float64, shape=(5,), make=None):
    with seeded(0):
        data = Examples(torch.randn(ROWS, *shape, dtype=dtype), torch.arange(ROWS) % 3)
        model = make() if make else MLP(5, [6], 3, dropout=0.3, activation="gelu")
    return (
        model.to(dtype),
        data,
        Training(**{"lr": 0.02, "epochs": 3, "batch_size": 8} | dict(changes)),
    )


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def plain_loop(model, data, recipe, weights):
    model, optimization = model.train(), Optimization(model.parameters(), recipe, len(data))
    with seeded(noise_seed(SEED)):
        for epoch in range(1, recipe.epochs + 1):
            for rows in permutation(len(data), SEED, "order", epoch).split(recipe.batch_size):
                inputs, labels = data.take(rows)
                losses = F.cross_entropy(model(inputs), labels, reduction="none")
                optimization.step((losses * weights[rows]).sum() / len(rows))
            optimization.end_epoch()
    return flat(model)


@each_recipe
@pytest.mark.parametrize("members", [1, 3])
def test_a_fixed_run_equals_a_plain_loop_with_weighted_rows(changes, members):
    model, data, recipe = problem(changes)
    members = 1 if recipe.max_grad_norm else members  # which is never stacked
    weights = torch.randint(3, (members, ROWS), generator=torch.Generator().manual_seed(1)) / 2
    models = [copy.deepcopy(model) for _ in weights]
    assert all(train_fixed(models, weights, data, recipe, SEED, Classification()))
    for trained, row in zip(models, weights, strict=True):
        expected = plain_loop(copy.deepcopy(model), data, recipe, row)
        torch.testing.assert_close(flat(trained), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("members", "changes"), [(2, {}), (1, {"augmentation": {"shift": 2}})])
def test_keeping_all_rows_gives_the_main_model(members, changes):
    def make():
        return LeNet(3, activation="gelu", pooling="average")

    main, data, recipe = problem({"optimizer": "sgd", **changes}, torch.float32, (1, 28, 28), make)
    models, start = [copy.deepcopy(main) for _ in range(members)], flat(main)
    train_model(main, data, recipe, SEED)
    train_fixed(models, torch.ones(members, ROWS), data, recipe, SEED, Classification())
    assert (flat(models[-1]) - flat(main)).norm() < 1e-3 * (flat(main) - start).norm()


def test_eps_root_goes_inside_the_square_root():
    weight = torch.tensor([1.0], requires_grad=True)
    recipe = Training(optimizer="adam", lr=0.1, epochs=1, optimizer_kwargs={"eps_root": 16})
    Optimization([weight], recipe, 1).step(3 * weight.sum())
    assert weight.item() == pytest.approx(1 - 0.1 * 3 / (9 + 16) ** 0.5)


@pytest.mark.parametrize("changes", [RECIPES[2], RECIPES[6]], ids=["sgd", "adamw"])
def test_the_steps_are_differentiable_in_the_row_weights(changes):
    run = FixedRun(*problem(changes), SEED, Classification())

    def size(weights):
        state = run.start()
        for batch in run.batches():
            state = run.step(state, batch, weights)
        return sum(weight.sin().sum() for weight in state.weights.values())

    weights = torch.linspace(0.5, 1.5, ROWS, dtype=torch.float64)
    (slopes,) = torch.autograd.grad(size(leaf := weights.clone().requires_grad_()), leaf)
    for row in (0, 11):
        step = 1e-5 * (torch.arange(ROWS) == row).double()
        expected = (size(weights + step) - size(weights - step)) / 2e-5
        assert slopes[row] == pytest.approx(expected.item(), rel=1e-5)


def test_a_step_changes_nothing_and_so_can_be_taken_again():
    run = FixedRun(*problem(RECIPES[1]), SEED, Classification())
    first, second, *_ = run.batches()
    state, callers = run.step(run.start(), first, torch.ones(ROWS)), torch.get_rng_state()
    once, again = (run.step(state, second, torch.ones(ROWS)) for _ in range(2))
    torch.testing.assert_close(once.weights, again.weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), callers)


def test_metasmoothness_weighs_each_parameter_by_how_far_it_moves():
    runs = torch.tensor([[0, 0, 0], [1, 2, 0], [3, 1, 0]]).double()
    assert metasmoothness(*runs) == 3 / 4


class Then(nn.Module):
    """A layer, then a function of its output, then another layer that `around` calls."""

    def __init__(self, function=torch.tanh, around=lambda layer, hidden: layer(hidden)):
        super().__init__()
        self.first, self.last = (
            nn.Linear(5, 5),
            nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3)),
        )
        self.function, self.around = function, around

    def forward(self, inputs):
        return self.around(self.last, self.function(self.first(inputs)))


def used_twice():
    layer = nn.Linear(5, 5)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(5, 3))


@pytest.mark.parametrize(
    "make", [used_twice, lambda: Then(around=lambda *call: checkpoint(*call, use_reentrant=False))]
)
def test_a_layer_that_is_used_twice_or_recomputed_takes_the_steps_of_a_plain_loop(make):
    model, data, recipe = problem(make=make)
    expected = plain_loop(copy.deepcopy(model), data, recipe, weights := torch.arange(ROWS) % 2)
    train_fixed([model], weights[None], data, recipe, SEED, Classification())
    torch.testing.assert_close(flat(model), expected)


def test_the_loss_of_dropped_rows_is_no_divergence_and_an_unused_input_no_nan():
    model, data, recipe = problem({"lr": 0.5, "epochs": 20}, make=lambda: nn.Linear(5, 3))
    inputs, labels = data.take(torch.arange(ROWS))
    data = Examples(inputs * torch.tensor([0, 9, 9, 9, 9]), labels)
    run, weights = (
        FixedRun(model, data, recipe, SEED, Classification()),
        torch.ones(ROWS).requires_grad_(),
    )
    state = run.step(run.start(), next(run.batches()), weights)
    assert torch.autograd.grad(state.weights["weight"].sum(), weights)[0].isfinite().all()
    assert train_fixed([model], (labels == 0)[None], data, recipe, SEED, Classification()) == [True]
    assert F.cross_entropy(model(data.take(torch.arange(ROWS))[0]), labels) > 10


def mixing_under_a_head_of_zeros():
    model = nn.Sequential(Then(lambda hidden: hidden - hidden.mean(0)), nn.Linear(3, 3))
    nn.init.zeros_(model[1].weight)
    return model


def mixing_gradients(hidden):
    return hidden + hidden.mean(0) - hidden.mean(0).detach()


class Routed(nn.Module):
    """In some batches no row reaches the second expert."""

    def __init__(self):
        super().__init__()
        self.common, self.rare = nn.Linear(5, 3), nn.Linear(5, 3)

    def forward(self, inputs):
        chosen = inputs[:, :1] > 1
        return self.common(inputs) + (chosen * self.rare(inputs) if chosen.any() else 0)


@pytest.mark.parametrize("options", [{}, {"eps_root": 1e-30}])
def test_adam_counts_the_steps_of_each_weight_as_pytorch_does(options):
    model, data, recipe = problem({"optimizer": "adam", "batch_size": 2}, make=Routed)
    expected, alone = (copy.deepcopy(model) for _ in range(2))
    train_model(expected, data, recipe, SEED)
    recipe = recipe.model_copy(update={"optimizer_kwargs": options})
    train_model(alone, data, recipe, SEED)
    state = FixedRun(model, data, recipe, SEED, Classification()).end(torch.ones(ROWS))
    assert 0 < state.updates["rare.weight"] < state.updates["common.weight"] == state.steps
    torch.testing.assert_close(dict(state.weights), dict(expected.named_parameters()))
    torch.testing.assert_close(flat(alone), flat(expected))


@pytest.mark.parametrize(
    ("make", "recipe", "message"),
    [
        (lambda: Then(nn.BatchNorm1d(5)), {}, "buffers change.* batch normalisation"),
        (lambda: Then(lambda hidden: hidden - hidden.mean(0)), {}, "mixes a batch's rows"),
        (mixing_under_a_head_of_zeros, {}, "mixes a batch's rows"),
        (lambda: Then(mixing_gradients), {}, "mixes a batch's rows"),
        (lambda: Then(lambda hidden: hidden * random.random()), {}, "another generator"),
        (Then, {"scheduler": "reduce_on_plateau"}, "rates depend on"),
    ],
)
def test_a_run_that_is_not_pure_or_would_count_a_dropped_row_is_refused(make, recipe, message):
    _, data, recipe = problem(recipe, torch.float32)
    with pytest.raises(ConfigError, match=message):
        require_replayable(Retraining(make, {}, recipe, data, data, CPU))
