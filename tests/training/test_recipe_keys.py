"""precision, warmup and micro_batch_size, against plain loops and transformers' schedules."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tdahub._randomness import permutation, seeded
from tdahub.config.training import Training
from tdahub.errors import ConfigError
from tdahub.models.registry import build_model
from tdahub.objectives.classification import Classification
from tdahub.training import products
from tdahub.training.fixed_run import train_fixed
from tdahub.training.optimization import schedule
from tdahub.training.precision import processor
from tdahub.training.single import train_model
from tdahub.training.stack import train_stack
from tests.training.problems import MLP_ARGS, examples, recipe, weights

SEED, ROWS, CPU = 3, 44, torch.device("cpu")
ALL_ROWS = torch.ones(2, ROWS)
WAYS = {
    "alone": lambda models, data, r: train_model(models[0], data, r, SEED),
    "stack": lambda models, data, r: train_stack(
        models, data, torch.arange(ROWS).expand(2, -1), r, [SEED, 0]
    ),
    "fixed": lambda models, data, r: train_fixed(
        models[:1], ALL_ROWS, data, r, SEED, Classification()
    ),
    "fixed stack": lambda models, data, r: train_fixed(
        models, ALL_ROWS, data, r, SEED, Classification()
    ),
}


def mlp():
    return build_model("mlp", MLP_ARGS | {"dropout": 0, "activation": "gelu"}, 0)


def plain_loop(model, data, bfloat16=False, warmup_steps=0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = transformers.get_constant_schedule_with_warmup(optimizer, warmup_steps)
    for epoch in (1, 2):
        for rows in permutation(len(data), SEED, "order", epoch).split(8):
            inputs, labels = data.take(rows)
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                outputs = model(inputs)
            optimizer.zero_grad()
            F.cross_entropy(outputs.float(), labels).backward()
            optimizer.step()
            scheduler.step()
    return weights(model)


def trained(way, model, **changes):
    models = [copy.deepcopy(model) for _ in range(2)]
    WAYS[way](models, examples(ROWS), recipe(optimizer="sgd", lr=0.1, **changes))
    return weights(models[0])


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_train_warms_up(way):
    expected = plain_loop(mlp(), examples(ROWS), warmup_steps=3)
    torch.testing.assert_close(trained(way, mlp(), warmup=0.25), expected)


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_train_rounds_to_bfloat16_and_keeps_float32_weights(way):
    found, exact = trained(way, mlp(), precision="bfloat16"), plain_loop(mlp(), examples(ROWS))
    assert 1e-4 < (found - exact).norm() / (exact - weights(mlp())).norm() < 0.02
    assert found.dtype == torch.float32
    assert (found != found.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("way", ["alone", "fixed"])
def test_bfloat16_is_autocast_and_leaves_frozen_weights_their_bits(way):
    model = mlp()
    model.fc_1.requires_grad_(False)
    found = trained(way, model, precision="bfloat16")
    exact = plain_loop(copy.deepcopy(model), examples(ROWS))
    expected = plain_loop(copy.deepcopy(model), examples(ROWS), bfloat16=True)
    assert (found - expected).norm() < 0.2 * (exact - expected).norm()
    assert torch.equal(found[: len(weights(model.fc_1))], weights(model.fc_1))


class Counting(nn.Linear):
    sizes = set()

    def forward(self, inputs):
        if self.training:
            self.sizes.add(len(inputs))
        return super().forward(inputs.flatten(1))


@pytest.mark.parametrize("way", ["alone", "fixed"])
def test_micro_batches_bound_a_pass_and_add_up_to_their_batch(way):
    with seeded(0):
        model = Counting(16, 3)
    Counting.sizes.clear()
    found = trained(way, model, micro_batch_size=3)
    assert Counting.sizes == {3, 2, 1}  # of batches of 8, and a last one of 4
    torch.testing.assert_close(found, plain_loop(model, examples(ROWS)))


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_schedule_follows_its_warmup_as_in_transformers(name):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01)
    theirs, expected = transformers.get_scheduler(name, optimizer, 4, 18), []
    for _ in range(18):
        expected += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    ours = recipe(epochs=3, warmup=0.2, scheduler=name, scheduler_kwargs={"interval": "step"})
    assert [step["lr"] for step in schedule(ours, ROWS)] == pytest.approx(expected)


def test_a_schedule_by_epochs_starts_in_the_epoch_in_which_the_warmup_ends():
    steps = schedule(recipe(epochs=3, lr=1, warmup=0.5, scheduler="linear"), 16)
    assert [step["lr"] for step in steps] == pytest.approx([0, 1 / 3, 2 / 3, 1, 0.5, 0.5])


def test_defaults_stay_out_of_what_is_hashed_whether_or_not_they_are_written():
    written = recipe(precision="Float32", warmup=0, micro_batch_size=None)
    assert written == recipe()
    assert not {"precision", "warmup", "micro_batch_size"} & {*written.model_dump(), *dict(written)}
    used = recipe(precision="bfloat16", warmup=0.1, micro_batch_size=2)
    assert Training(**used.model_dump()) == Training(**dict(used)) == used


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"precision": "fp16"}, "precision: .*'float32' or 'bfloat16'"),
        ({"warmup": 100}, "warmup: .*a share of the steps"),
        ({"warmup": 0.1, "scheduler": "one_cycle"}, "Remove warmup"),
        ({"micro_batch_size": 0}, "micro_batch_size: .*greater than or equal to 1"),
    ],
)
def test_a_value_that_cannot_be_meant_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        Training.parse({"epochs": 1, **changes}, "training")


def test_a_processor_is_told_by_the_route_of_its_products(monkeypatch):
    def name(onednn, bfloat16=False):
        monkeypatch.setattr(products, "prefers_onednn", lambda: onednn)
        return processor.__wrapped__(CPU, bfloat16)

    def product(onednn):
        monkeypatch.setattr(products, "prefers_onednn", lambda: onednn)
        with seeded(0), products.fast_products(layer := nn.Linear(512, 512)):
            return layer(torch.randn(512, 512))

    assert name(False) == name(False) != name(False, bfloat16=True)
    assert (name(True) == name(False)) == torch.equal(product(True), product(False))
