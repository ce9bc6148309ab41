import pytest
import torch
from sklearn.metrics import r2_score, root_mean_squared_error
from torch.nn import functional as F

from tdahub.config.card import load_card
from tdahub.errors import ConfigError
from tdahub.objectives import Objective, register_objective
from tdahub.objectives.resolving import card_objective, resolve_objective
from tests.objectives.cases import CASES, Huber

register_objective("test_huber")(Huber)


def card(**keys):
    model = {"name": "linear", "args": {"in_features": 2, "num_outputs": 2}}
    plain = {"id": "a", "task": "b", "model": model, "train_dataset": {"source": "digits"}}
    return load_card(plain | keys)


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_stored_measurements_are_those_of_torchs_functions(name):
    case, random = CASES[name], torch.Generator().manual_seed(0)
    objective = resolve_objective(case.objective)
    outputs, targets = torch.randn(2, 5, 5, case.outputs, generator=random), case.targets(5, random)
    first = outputs[0, 0]
    torch.testing.assert_close(objective.loss(first, targets), case.loss(first, targets))
    assert objective.measurements == tuple(case.measures)
    assert objective.measurement("margin") == objective.measurements[0]
    for measurement, measure in case.measures.items():
        expected = torch.stack([measure(one, targets) for one in outputs.flatten(0, 1)])
        found = objective.outcomes(outputs, targets, measurement)
        torch.testing.assert_close(found, expected.view(2, 5, 5))


@pytest.mark.parametrize("name", ["regression", "binary"])
@pytest.mark.parametrize("output_shape", [(4,), (4, 1)])
@pytest.mark.parametrize("target_shape", [(4,), (4, 1)])
def test_a_single_output_and_its_target_never_broadcast(name, output_shape, target_shape):
    outputs, targets = torch.tensor([-1.0, 2, 3, -4]), torch.tensor([0.0, 1, 0, 1])
    loss = F.mse_loss if name == "regression" else F.binary_cross_entropy_with_logits
    found = resolve_objective(name).loss(outputs.view(output_shape), targets.view(target_shape))
    torch.testing.assert_close(found, loss(outputs, targets, reduction="none"))


def test_the_margin_of_a_saturated_prediction_is_finite():
    logits, labels = torch.tensor([[500.0, -500.0]]), torch.tensor([0])
    assert resolve_objective("classification").measure(logits, labels) == 1000


def test_generation_sums_the_cross_entropy_of_the_answer():
    logits = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([[-100, -100, 3, 1], [-100, 2, -100, -100]])
    expected = F.cross_entropy(logits[:, :-1].mT, targets[:, 1:], reduction="none").sum(1)
    torch.testing.assert_close(resolve_objective("generation").loss(logits, targets), expected)


def test_regressions_figures_are_scikit_learns():
    outputs, targets = torch.randn(2, 20, 3, generator=torch.Generator().manual_seed(0))
    figures = resolve_objective("regression").quality(outputs, targets)
    assert figures["r2"] == pytest.approx(
        r2_score(targets.numpy(), outputs.numpy(), multioutput="variance_weighted"), rel=1e-5
    )
    rmse = root_mean_squared_error(targets.flatten(), outputs.flatten())
    assert figures["rmse"] == pytest.approx(rmse, rel=1e-5)


def test_a_card_stores_its_objective_only_if_it_has_one():
    assert "objective" not in card().to_dict()
    assert card(objective="binary") == card(objective={"name": "binary", "args": None})
    own = card(objective={"name": "test_huber", "args": {"delta": 2}})
    assert card_objective(load_card(own.to_dict())).given.delta == 2


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ({"name": "mlp", "args": {"num_outputs": 2}}, "classification"),
        ({"name": "mlp", "args": {"num_outputs": 1}}, "binary"),
        ({"name": "transformers", "args": {"head": "causal_lm"}}, "generation"),
    ],
)
def test_without_an_objective_the_model_decides(model, name):
    assert card_objective(card(model=model)).name == name


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("regresion", "not registered. Did you mean 'regression'"),
        ("os.system", "not registered"),
        ({"name": "regression", "args": {"delta": 1}}, "do not fit 'regression'"),
        ({"name": "classification", "args": {"label_smoothing": 1}}, "label_smoothing"),
        ({"name": "classification", "args": {"class_weights": [-1, 1]}}, "class_weights"),
    ],
)
def test_a_card_with_a_wrong_objective_is_refused(objective, message):
    with pytest.raises(ConfigError, match=message):
        card_objective(card(objective=objective))


@pytest.mark.parametrize("given", [Huber, F.mse_loss, 3])
def test_an_objective_must_be_a_name_or_an_instance(given):
    with pytest.raises(ConfigError, match="an instance of a subclass"):
        resolve_objective(given)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda z, y: (z[:, 0] - y).square().mean(), r"each example, \[3\], but gave \[\]"),
        (lambda z, y: (z - y).square(), r"gave \[3, 3\] for outputs \[3, 1\] and targets \[3\]"),
        (lambda z, y: (z - y).square().mean(1), "depends on the rest of its batch"),
        (lambda z, y: (z[:, 0] - y) / y.sum(), "depends on the rest of its batch"),
    ],
)
def test_a_loss_that_is_not_of_each_example_alone_is_refused(loss, message):
    mine = type("Mine", (Objective,), dict.fromkeys(["loss", "measure"], staticmethod(loss)))
    with pytest.raises(ConfigError, match=message):
        resolve_objective(mine()).check(torch.ones(3, 1), torch.tensor([1.0, 2, 4]))
