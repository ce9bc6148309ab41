"""Code that reads its settings from a file changes under the same hash."""

import itertools
import json
from pathlib import Path

import pytest
import torch

from tdahub import Benchmark
from tdahub.errors import ConfigError
from tdahub.explainers import GradDot
from tests.benchmarks.wine import EVAL, LDS, TRAIN, WineNet, fit

KEEP = torch.arange(len(TRAIN)) > torch.arange(3)[:, None]


def configure(**settings):
    Path("settings.json").write_text(json.dumps({"lr": 0.05, "base": 0} | settings))


def configured_fit(model, dataset, seed):
    fit(model, dataset, seed, json.loads(Path("settings.json").read_text())["lr"])


def configured_base():
    torch.manual_seed(json.loads(Path("settings.json").read_text())["base"])
    return WineNet()


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    configure()

    def build(card=(), **objects):
        card = {"id": "wine", "task": "class_detection", "bench_save_dir": "out", **dict(card)}
        own = {"model": WineNet, "train_fn": configured_fit} | objects
        return Benchmark.train(card, train_dataset=TRAIN, eval_dataset=EVAL, workers=1, **own)

    return build


def test_a_bundle_is_not_returned_for_a_function_that_now_trains_otherwise(train):
    assert train().fingerprint == train().fingerprint
    configure(lr=0.051)
    with pytest.raises(ConfigError, match="train_fn does not reproduce .* own seed and arithmetic"):
        train()


def test_nor_for_a_model_that_now_starts_from_other_weights(train):
    own = {"model": configured_base, "train_fn": None}
    card = {"training": {"epochs": 2}}
    assert train(card, **own).fingerprint == train(card, **own).fingerprint
    configure(base=1)
    with pytest.raises(ConfigError, match="training does not reproduce"):
        train(card, **own)


def test_a_function_that_does_not_repeat_itself_retrains_nothing(train):
    def unseeded(model, dataset, seed):
        fit(model, dataset, seed, 0.05 + next(calls) / 1e4)

    calls = itertools.count()
    with pytest.raises(ConfigError, match="seed any generator of your own"):
        train(LDS, train_fn=unseeded)


def test_an_edit_while_the_benchmark_is_loaded_is_refused_before_it_reaches_the_cache(train):
    bench = train()
    first = bench.retrain(KEEP[:1], bench.queries())
    configure(lr=0.002)
    with pytest.raises(ConfigError, match="train_fn does not reproduce the model"):
        bench.retrain(KEEP, bench.queries())
    configure()
    assert torch.equal(bench.retrain(KEEP, bench.queries())[:, :1], first)


def test_elsewhere_a_small_edit_passes_but_shares_no_model_with_the_original(train, monkeypatch):
    path = train().path
    monkeypatch.setattr("tdahub.training.reproduction.processor", lambda *_: "arm 1")

    def retrained(lr):
        configure(lr=lr)
        bench = Benchmark.load_pretrained(path, model=WineNet, train_fn=configured_fit, workers=1)
        return bench.retrain(KEEP, bench.queries())

    assert not torch.allclose(retrained(0.051), retrained(0.05), atol=1e-3)
    with pytest.raises(ConfigError, match="outside the spread between six seeds"):
        retrained(0.01)


def test_subset_models_of_other_settings_are_trained_again(train):
    def outcomes(lr):
        configure(lr=lr)
        bench = train(LDS | {"id": f"at_{lr}"})
        return bench.ground_truth(bench.queries()).outcomes

    assert outcomes(0.05).mean() > 2 * outcomes(0.005).mean()


def test_another_base_model_is_refused_for_retraining_and_serves_to_explain(train):
    recipe = {"training": {"epochs": 2, "lr": 0.01, "batch_size": 16}}
    built = train(recipe, model=configured_base, train_fn=None)
    configure(base=1)
    bench = Benchmark.load_pretrained(built.path, model=configured_base, workers=1)
    assert bench.evaluate(GradDot)["score"] == built.evaluate(GradDot)["score"]
    with pytest.raises(ConfigError, match="training does not reproduce .*untrained model="):
        bench.retrain(KEEP, bench.queries())
