import pytest
import torch

from tdahub import Benchmark
from tdahub.models.registry import build_model
from tdahub.training import single
from tdahub.training.single import train_model
from tests.training.problems import MLP_ARGS, examples, recipe, weights


@pytest.fixture
def epochs(monkeypatch):
    """The epochs that begin. Every one is kept, and the first start of the fourth is Ctrl-C."""
    begun, order = [], single.epoch_batches

    def watched(rows, recipe, seeds, epoch, device):
        begun.append(epoch)
        if begun.count(4) == 1 and epoch == 4:
            raise KeyboardInterrupt
        return order(rows, recipe, seeds, epoch, device)

    monkeypatch.setattr(single, "MIN_SECONDS", 0)
    monkeypatch.setattr(single, "_PATIENCE", 0)
    monkeypatch.setattr(single, "epoch_batches", watched)
    return begun


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adam", "scheduler": "one_cycle"},
        {"optimizer": "sgd", "optimizer_kwargs": {"momentum": 0.9}, "scheduler": "cosine"},
        {"optimizer": "rmsprop", "scheduler": "reduce_on_plateau"},
        {"scheduler": "linear", "warmup": 0.6, "precision": "bfloat16", "micro_batch_size": 3},
    ],
)
def test_a_resumed_training_ends_on_the_bits_of_an_unbroken_one(epochs, tmp_path, settings):
    def run(path):
        model = build_model("mlp", MLP_ARGS | {"dropout": 0.3}, 0)
        history = train_model(model, examples(), recipe(epochs=6, **settings), 1, snapshot=path)
        return history, weights(model)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "kept")
    history, resumed = run(tmp_path / "kept")
    assert epochs == [1, 2, 3, 4, 4, 5, 6]
    expected, unbroken = run(None)
    assert history == expected
    assert torch.equal(resumed, unbroken)


def test_an_interrupted_build_keeps_its_epochs_and_gives_the_same_bundle(
    epochs, make_card, tmp_path
):
    with pytest.raises(KeyboardInterrupt):
        Benchmark.train(make_card())
    resumed = Benchmark.train(make_card())
    assert epochs == [1, 2, 3, 4, 4, 5, 6]
    assert not list(resumed.path.glob(".*"))
    assert resumed.fingerprint == Benchmark.train(make_card(bench_save_dir=tmp_path)).fingerprint


def test_epochs_of_another_recipe_are_not_resumed(epochs, make_card):
    with pytest.raises(KeyboardInterrupt):
        Benchmark.train(make_card())
    Benchmark.train(make_card(seed=1))
    assert epochs == [1, 2, 3, 4, 1, 2, 3, 4, 5, 6]
