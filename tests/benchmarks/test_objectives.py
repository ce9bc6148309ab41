"""Benchmarks under each objective, from the card to the board."""

import json

import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional as F

from tdahub import Benchmark, BenchmarkResult, Explainer
from tdahub.errors import (
    CacheError,
    ConfigError,
    ExplainerError,
    IntegrityError,
    MetricError,
    TdahubError,
)
from tdahub.explainers import EKFAC, GradCos, GradDot, Influence, KernelTRAK, TracIn
from tdahub.leaderboard import Leaderboard
from tdahub.objectives import Objective

LDS = {"task": "linear_datamodeling", "task_args": {"subsets": 24}}
METHODS = {m.__name__: (m, {}) for m in (GradDot, GradCos, TracIn, Influence, EKFAC, KernelTRAK)}


class Huber(Objective):
    def __init__(self, delta=1.0):
        self.delta = delta

    def loss(self, outputs, targets):
        return F.huber_loss(outputs[:, 0], targets, reduction="none", delta=self.delta)

    def measure(self, outputs, targets):
        return -(outputs[:, 0] - targets).abs()


@pytest.fixture
def diabetes(make_card):
    rows = {"source": "builtin:diabetes"}
    card = LDS | {
        "model": {"name": "linear", "args": {"in_features": 10, "num_outputs": 1}},
        "training": {"optimizer": "adam", "lr": 0.05, "epochs": 30, "scheduler": "linear"},
        "train_dataset": rows | {"split": "train", "limit": 100},
        "eval_dataset": rows | {"split": "test", "limit": 40},
    }
    return lambda **changes: make_card(**card | changes)


@pytest.fixture
def photos(make_card):
    card = {
        "model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 1}},
        "train_dataset": {"source": "builtin:photos", "split": "train", "limit": 200},
        "eval_dataset": {"source": "builtin:photos", "split": "test", "limit": 60},
    }
    return lambda **changes: make_card(**card | changes)


def subset_outputs(bench, queries):
    return load_file(bench.path / "subsets.safetensors")["logits"][:, :, queries.ids, 0]


def test_every_gradient_method_beats_chance_on_the_built_in_regression_card(tmp_path):
    bench = Benchmark.load_pretrained("diabetes_linear_datamodeling")
    comparison = bench.compare(METHODS)
    assert all(comparison.difference(name, "random")[1] > 0 for name in METHODS)
    assert "class labels" in comparison.refusals["same_label"]
    inputs, labels = bench.eval_dataset.take(torch.arange(100))
    expected = r2_score(labels.numpy(), bench.model(inputs).detach().numpy())
    assert bench.sanity_check()["eval_r2"] == pytest.approx(expected, abs=1e-5)

    result = comparison.results["Influence"]
    result.to_json(tmp_path / "result.json")
    again = BenchmarkResult.from_json(tmp_path / "result.json")
    assert again.labels == bench.queries().labels.tolist()
    with pytest.raises(MetricError, match="no classes"):
        again.by("label")


@pytest.mark.parametrize(
    ("measurement", "expected"),
    [
        ({}, lambda outputs, y: -(outputs - y).abs()),
        ({"measurement": "neg_squared_error"}, lambda outputs, y: -((outputs - y) ** 2)),
        ({"measurement": "output"}, lambda outputs, y: outputs),
    ],
)
def test_the_truth_and_the_explainer_get_the_same_measurement(diabetes, measurement, expected):
    bench = Benchmark.train(
        diabetes(task_args={"subsets": 24} | measurement), objective="regression"
    )
    queries = bench.queries()
    outcomes = expected(subset_outputs(bench, queries), queries.labels)
    torch.testing.assert_close(bench.ground_truth(queries).outcomes, outcomes)
    assert bench.evaluate(Influence, {"damping": 0.01})["score"] > 0.5


@pytest.mark.parametrize("own_model", [False, True])
def test_one_logit_with_two_labels_is_binary_without_being_named(photos, own_model):
    model = (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 1))) if own_model else None
    path = Benchmark.train(photos(**LDS), model=model).path
    bench = Benchmark.load_pretrained(path, model=model, objective="binary")
    queries = bench.queries()
    margins = subset_outputs(bench, queries) * (2 * queries.labels - 1)
    torch.testing.assert_close(bench.ground_truth(queries).outcomes, margins)
    assert bench.evaluate(Influence).ci["score"][0] > 0


def test_tasks_about_classes_read_them_from_one_logit(photos):
    bench = Benchmark.train(photos(task="mislabeling_detection", objective="binary"))
    rows = torch.tensor(bench.train_dataset.transform_indices)
    inputs, labels = bench.train_dataset.take(rows)
    fitted = ((bench.model(inputs)[:, 0] > 0) == labels).double().mean()
    assert bench.sanity_check()["mislabeling_memorization"] == pytest.approx(fitted)
    # The gradients of the loss and the margin are multiples of (x, 1).
    inputs, labels = bench.train_dataset.take(torch.arange(200))
    misses = (-bench.model(inputs).detach()[:, 0] * (2 * labels - 1)).sigmoid()
    expected = bench.score(misses * (inputs.flatten(1).square().sum(1) + 1))["score"]
    assert bench.evaluate(GradDot)["score"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": None}, "objective: regression"),
        ({"task": "class_detection", "task_args": {}}, "needs a classifier.* regression has none"),
        ({"task_args": {"measurement": "log_prob"}}, "regression has no measurement 'log_prob'"),
        ({"objective": "regresion"}, "not registered.*regression"),
    ],
)
def test_what_does_not_apply_says_why(diabetes, changes, message):
    with pytest.raises(TdahubError, match=message):
        Benchmark.train(diabetes(**{"objective": "regression"} | changes))


def test_a_bundle_is_never_loaded_under_another_objective(diabetes, digits):
    path = Benchmark.train(diabetes(), objective=Huber(2.0)).path
    with pytest.raises(ConfigError, match="own objective, 'Huber'. Pass that as objective="):
        Benchmark.load_pretrained(path)
    for other in (Huber(2.5), "regression"):
        with pytest.raises(IntegrityError, match="does not give the losses"):
            Benchmark.load_pretrained(path, objective=other)
    with pytest.raises(ConfigError, match="built before .*objective.* changed"):
        Benchmark.train(diabetes(), objective=Huber(2.5))
    with pytest.raises(ConfigError, match="built with the objective classification"):
        Benchmark.load_pretrained(digits("class_detection").path, objective="regression")


def test_an_explainer_that_names_objective_gets_the_users_own(diabetes):
    objective, seen = Huber(), []

    class Mine(Explainer):
        def __init__(self, model, train_dataset, objective):
            seen.append(objective)

        def explain(self, test_data, targets):
            return torch.rand(len(targets), 100)

    Benchmark.train(diabetes(), objective=objective).evaluate(Mine)
    assert seen == [objective]


def test_a_group_shares_no_attributions_between_objectives(make_card, tmp_path):
    def train(**changes):
        def fit(model, dataset, seed):
            for inputs, label in dataset:
                model.fc.weight.data[label] += inputs.flatten() / 100

        return Benchmark.train(make_card(explanations_group="g", **changes), train_fn=fit)

    smoothed = {"name": "classification", "args": {"label_smoothing": 0.3}}
    plain, smooth = train(id="a"), train(id="b", objective=smoothed)
    assert torch.equal(plain.model.fc.weight, smooth.model.fc.weight)
    plain.evaluate(GradDot, cache_dir=tmp_path)
    with pytest.raises(CacheError, match="differ in the model"):
        smooth.evaluate(GradDot, cache_dir=tmp_path, use_cached_expl=True)


def test_a_board_scores_a_users_objective_without_its_code(diabetes, tmp_path):
    card = diabetes(task_args={"subsets": 24, "sealed_subsets": 24})
    bench = Benchmark.train(card, objective=Huber())
    queries = bench.queries()
    errors = (subset_outputs(bench, queries) - queries.labels).abs()
    torch.testing.assert_close(bench.ground_truth(queries).outcomes, -errors)

    board = Leaderboard.init(tmp_path / "board", [bench.path])
    board.submit("influence", Influence, objective=Huber())
    assert [verdict.status for verdict in board.review()] == ["accepted"]
    (row,) = board.show()["small"]
    assert row["public_score"] == pytest.approx(bench.evaluate(Influence)["score"])
    assert row["score"] > 0.5
    (folder,) = board.export(tmp_path / "export")
    assert json.loads((folder / "export.json").read_text())["objective"]["name"] == "Huber"


def test_a_model_that_ends_in_a_sigmoid_is_not_taken_for_a_logit(photos):
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 1), nn.Sigmoid(), nn.Flatten(0))

    with pytest.raises(ConfigError, match="Remove its last sigmoid"):
        Benchmark.train(photos(), model=model)
    data = torch.utils.data.TensorDataset(torch.rand(6, 64), torch.arange(6) % 2)
    with pytest.raises(ExplainerError, match="Remove its last sigmoid"):
        GradDot(model(), data)
    logits = model()[:2]
    by_module, plain = GradDot(logits, data, loss_fn=nn.BCEWithLogitsLoss()), GradDot(logits, data)
    torch.testing.assert_close(by_module.explain(*data.tensors), plain.explain(*data.tensors))


def test_generation_is_refused_for_rows_that_are_no_tokens(make_card):
    with pytest.raises(ConfigError, match="is for a language model"):
        Benchmark.train(make_card(task="linear_datamodeling", objective="generation"))
