"""The pure step against PyTorch's own optimizers, and against finite differences."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tdahub._randomness import seeded
from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.models.lenet import LeNet
from tdahub.models.mlp import MLP
from tdahub.objectives.classification import Classification
from tdahub.training.fixed_run import FixedRun, require_replayable, train_fixed
from tdahub.training.optimization import Optimization
from tdahub.training.replay_checks import metasmoothness
from tdahub.training.single import epoch_order, noise_seed, train_model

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
            for rows in epoch_order(len(data), SEED, epoch).split(recipe.batch_size):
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


@pytest.mark.parametrize(
    ("model", "recipe", "message"),
    [
        (nn.Sequential(nn.BatchNorm1d(3)), Training(epochs=1), "batch normalisation"),
        (nn.Linear(1, 1), Training(epochs=1, scheduler="reduce_on_plateau"), "rates depend on"),
        (nn.Linear(1, 1), None, "train_fn cannot be replayed"),
    ],
)
def test_a_run_in_which_a_dropped_row_would_count_is_refused(model, recipe, message):
    with pytest.raises(ConfigError, match=message):
        require_replayable(model, recipe, CPU)
