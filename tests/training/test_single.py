import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from tdahub.config.training import Augmentation
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.models.registry import build_model
from tdahub.training.batches import augment
from tdahub.training.predict import predict
from tdahub.training.single import train_model
from tests.training.problems import DEVICES, MLP_ARGS, examples, recipe, weights


def linear():
    return build_model("linear", {"in_features": 16, "num_outputs": 3}, 0)


@pytest.mark.parametrize(
    ("name", "optimizer", "kwargs"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
        ("adamw", torch.optim.AdamW, {}),
        ("rmsprop", torch.optim.RMSprop, {"momentum": 0.5}),
    ],
)
def test_full_batches_take_the_steps_of_a_plain_torch_loop(name, optimizer, kwargs):
    data, ours, theirs = examples(), linear(), linear()
    settings = recipe(
        optimizer=name, optimizer_kwargs=kwargs, epochs=5, batch_size=99, max_grad_norm=0.5
    )
    train_model(ours, data, settings, 0)
    inputs, labels = data.take(torch.arange(40))
    steps = optimizer(theirs.parameters(), lr=0.01, **kwargs)
    for _ in range(5):
        steps.zero_grad()
        nn.functional.cross_entropy(theirs(inputs), labels).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        steps.step()
    torch.testing.assert_close(weights(ours), weights(theirs))


@pytest.mark.parametrize(
    ("scheduler", "kwargs", "factors"),
    [
        ("constant", {}, [1, 1, 1, 1]),
        ("constant", {"factor": 0.5, "total_iters": 3}, [0.5, 0.5, 0.5, 1]),
        ("step", {"step_size": 2, "gamma": 0.5}, [1, 1, 0.5, 0.5]),
        ("linear", {}, [1, 0.75, 0.5, 0.25]),
        ("linear", {"interval": "step"}, [0.9, 0.65, 0.4, 0.15]),
        ("cosine", {}, [(1 + math.cos(math.pi * epoch / 4)) / 2 for epoch in range(4)]),
        ("reduce_on_plateau", {"patience": 0, "threshold": 0.99}, [1, 1, 0.1, 0.01]),
    ],
)
def test_checkpoints_carry_the_rate_of_their_epoch(scheduler, kwargs, factors):
    seen = []
    settings = recipe(epochs=4, num_checkpoints=4, scheduler=scheduler, scheduler_kwargs=kwargs)
    train_model(linear(), examples(), settings, 0, on_checkpoint=lambda *call: seen.append(call))
    assert seen == [(epoch, pytest.approx(0.01 * f)) for epoch, f in enumerate(factors, 1)]


def test_one_cycle_rises_and_falls_over_the_whole_training():
    history = train_model(linear(), examples(), recipe(epochs=10, scheduler="one_cycle"), 0)
    rates = [record["lr"] for record in history]
    assert max(rates) == pytest.approx(0.01, rel=0.05)
    assert rates[0] < 0.002
    assert rates[-1] < 0.0002


@pytest.mark.parametrize("steps", [1, 2, 10])
def test_one_cycle_trains_however_few_the_steps(steps):
    settings = recipe(epochs=steps, batch_size=40, scheduler="one_cycle")
    assert len(train_model(linear(), examples(), settings, 0)) == steps


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_gives_the_same_bits_whatever_the_callers_threads_and_random_state(device):
    def trained(threads, seed):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        torch.manual_seed(threads)
        model = build_model("resnet9", {"num_outputs": 3, "width": 4}, 0)
        settings = recipe(augmentation={"shift": 2, "flip": True})
        train_model(model, examples(32, (3, 16, 16)), settings, seed, device=device)
        assert torch.get_num_threads() == threads
        torch.set_num_threads(before)
        return weights(model)

    assert torch.equal(trained(1, 0), trained(3, 0))
    assert not torch.equal(trained(1, 0), trained(1, 1))


@pytest.mark.parametrize("device", DEVICES)
def test_training_leaves_the_callers_random_state_and_settings(device):
    def draws():
        on_device = torch.rand(1, device=device).item()
        return random.random(), np.random.rand(), torch.rand(1).item(), on_device

    def reseed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    reseed()
    expected = draws()
    reseed()
    train_model(build_model("mlp", MLP_ARGS, 0), examples(), recipe(), 5, device=device)
    assert draws() == expected
    assert not torch.are_deterministic_algorithms_enabled()


def test_validation_is_reported_and_changes_no_weight():
    plain, watched, val = *(build_model("mlp", MLP_ARGS, 0) for _ in range(2)), examples(seed=1)
    train_model(plain, examples(), recipe(epochs=10), 0)
    with torch.no_grad():
        history = train_model(watched, examples(), recipe(epochs=10), 0, val=val)
    assert torch.equal(weights(plain), weights(watched))
    assert not watched.training
    right = predict(watched, val).argmax(1) == val.labels
    assert history[-1]["val_accuracy"] == right.sum().item() / 40 > 0.6


@pytest.mark.parametrize("lr", [1e4, 1e30])
def test_divergence_is_an_error_even_while_the_loss_is_finite(lr):
    with pytest.raises(ConfigError, match="diverged.*Lower training.lr"):
        train_model(build_model("mlp", MLP_ARGS, 0), examples(), recipe(optimizer="sgd", lr=lr), 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (examples(shape=(5,)), r"cannot read inputs of shape \[5\]"),
        (Examples(torch.zeros(2, 16), torch.tensor([0, 3])), "the model has 3 outputs"),
    ],
)
def test_data_that_does_not_fit_the_model_is_refused(data, message):
    with pytest.raises(ConfigError, match=message):
        train_model(linear(), data, recipe(), 0)


def test_a_last_batch_of_one_that_batch_norm_refuses_is_explained():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3))
    with pytest.raises(ConfigError, match="training.batch_size"):
        train_model(model, examples(41), recipe(), 0)


def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else():
    image = torch.arange(40.0).view(2, 4, 5)
    padded = np.pad(image.numpy(), ((0, 0), (1, 1), (1, 1)), mode="reflect")
    crops = [padded[:, y : y + 4, x : x + 5] for y in range(3) for x in range(3)]
    expected = {view.tobytes() for crop in crops for view in (crop, crop[..., ::-1])}
    changed = augment(
        image.repeat(400, 1, 1, 1), Augmentation(shift=1, flip=True), torch.Generator()
    )
    assert {one.numpy().tobytes() for one in changed} == expected
