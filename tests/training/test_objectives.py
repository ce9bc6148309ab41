from dataclasses import replace

import cloudpickle
import pytest
import torch

from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.models.architectures import Linear
from tdahub.models.registry import build_model
from tdahub.objectives.resolving import resolve_objective
from tdahub.training.predict import accuracy, check_fit, predict
from tdahub.training.retraining import Retraining, Run
from tdahub.training.single import train_model
from tests.objectives.cases import CASES, Huber
from tests.training.problems import recipe, weights


def data_for(case, rows=24):
    random = torch.Generator().manual_seed(0)
    return Examples(torch.randn(rows, 4, generator=random), case.targets(rows, random))


def linear(outputs):
    return build_model("linear", {"in_features": 4, "num_outputs": outputs}, 0)


def retraining_for(case):
    args, data = {"in_features": 4, "num_outputs": case.outputs}, data_for(case)
    settings, objective = recipe(optimizer="sgd"), resolve_objective(case.objective)
    return Retraining(Linear, args, settings, data, data, torch.device("cpu"), objective=objective)


@pytest.mark.parametrize("name", CASES)
def test_a_step_goes_down_the_gradient_of_the_mean_loss(name):
    case = CASES[name]
    data, ours, theirs = data_for(case), linear(case.outputs), linear(case.outputs)
    settings = recipe(optimizer="sgd", lr=0.1, epochs=1, batch_size=24)
    train_model(ours, data, settings, 0, objective=resolve_objective(case.objective))
    inputs, targets = data.take(torch.arange(24))
    case.loss(theirs(inputs), targets).mean().backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    torch.testing.assert_close(weights(ours), weights(theirs))


@pytest.mark.parametrize("name", CASES)
def test_a_stack_that_was_pickled_for_a_worker_equals_training_one_by_one(name):
    retraining, masks = (
        retraining_for(CASES[name]),
        torch.arange(24) % 3 != torch.arange(3)[:, None],
    )
    assert retraining.stack_size() > 1
    runs = tuple(Run(mask, seed, keep_logits=True) for seed, mask in enumerate(masks))
    stacked = cloudpickle.loads(cloudpickle.dumps(retraining)).run(runs)
    for run, outcome in zip(runs, stacked, strict=True):
        assert outcome.converged
        torch.testing.assert_close(outcome.outputs, retraining.run((run,))[0].outputs)


def test_the_objective_and_its_arguments_are_part_of_a_retrainings_identity():
    retraining = retraining_for(CASES["classification"])
    others = [CASES["smoothed"].objective, "regression", Huber(1), Huber(2)]
    found = [replace(retraining, objective=resolve_objective(o)).identity() for o in others]
    assert len({retraining.identity(), *found}) == 5
    assert replace(retraining, objective=resolve_objective(Huber(2))).identity() == found[-1]


def test_one_logit_with_labels_of_0_and_1_is_binary():
    data, model = data_for(CASES["binary"]), linear(1)
    assert check_fit(model, data).name == "binary"
    right = (predict(model, data)[:, 0] > 0) == data.labels
    assert accuracy(model, data) == right.sum().item() / 24


@pytest.mark.parametrize(
    ("name", "outputs", "objective", "message"),
    [
        ("regression", 1, None, "set the objective to regression"),
        ("regression of three", 3, None, "Name another objective"),
        ("regression", 3, "regression", "Set num_outputs in model.args to 1"),
        ("binary", 2, "binary", "needs one logit"),
        ("binary", 2, CASES["weighted"].objective, "class_weights needs 2 numbers"),
    ],
)
def test_an_objective_that_does_not_fit_is_refused(name, outputs, objective, message):
    objective = objective and resolve_objective(objective)
    with pytest.raises(ConfigError, match=message):
        check_fit(linear(outputs), data_for(CASES[name]), objective=objective)
