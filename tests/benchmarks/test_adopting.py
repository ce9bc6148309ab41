import copy

import pandas as pd
import pytest
import torch

from tdahub import Benchmark
from tdahub.errors import ConfigError
from tdahub.explainers import GradDot, TracIn
from tests.benchmarks.wine import EVAL, LDS, TRAIN, WineNet, fit

RECIPE = {"training": {"epochs": 5, "lr": 0.05, "batch_size": 32}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A trained model, and the files that its training left."""
    folder, model = tmp_path_factory.mktemp("run"), WineNet()
    for epoch, lr in enumerate([0.05, 0.01]):
        fit(model, TRAIN, 0, lr)
        torch.save({"state_dict": model.state_dict(), "lr": lr}, folder / f"epoch{epoch}.pt")
    return model, sorted(folder.iterdir())


@pytest.fixture
def adopt(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))

    def build(card=(), **objects):
        card = {"id": "wine", "task": "class_detection", "bench_save_dir": tmp_path, **dict(card)}
        own = {"model": WineNet, "train_dataset": TRAIN, "eval_dataset": EVAL}
        return Benchmark.train(card, workers=1, **own | {"checkpoints": run[1]} | objects)

    return build


@pytest.mark.parametrize("task", ["class_detection", "model_randomization", "top_k_cardinality"])
def test_the_benchmarks_model_is_the_last_checkpoint(adopt, run, task):
    built = adopt({"task": task}, model=WineNet())
    loaded = Benchmark.load_pretrained(built.path, model=WineNet)
    torch.testing.assert_close(loaded.model.state_dict(), run[0].state_dict())
    assert loaded.evaluate(GradDot)["score"] == built.evaluate(GradDot)["score"]


def test_tracin_on_the_benchmark_is_tracin_on_the_files(adopt, run):
    bench = adopt()
    queries = bench.queries()
    scores = TracIn(WineNet(), TRAIN, run[1]).explain(queries.inputs, queries.targets)
    found = TracIn(WineNet(), TRAIN, bench.checkpoints).explain(queries.inputs, queries.targets)
    torch.testing.assert_close(found, scores)
    assert bench.evaluate(TracIn)["score"] == pytest.approx(bench.score(scores)["score"])


@pytest.mark.parametrize(("card", "objects"), [(RECIPE, {}), ({}, {"train_fn": fit})])
def test_subsets_are_trained_as_they_would_be_without_checkpoints(adopt, run, card, objects):
    adopted = adopt(LDS | card, **objects)
    trained = adopt(LDS | card | {"id": "trained"}, checkpoints=None, **objects)
    found, expected = (bench.ground_truth(bench.queries()) for bench in (adopted, trained))
    assert torch.equal(found.outcomes, expected.outcomes)
    torch.testing.assert_close(adopted.model.state_dict(), run[0].state_dict())


def test_the_same_files_find_their_bundle_and_others_never_do(adopt, run):
    assert adopt(model=WineNet()).fingerprint == adopt(model=WineNet()).fingerprint
    adopt(RECIPE | {"id": "other"})
    for checkpoints in (run[1][:1], None):
        with pytest.raises(ConfigError, match="before checkpoints= changed"):
            adopt(RECIPE | {"id": "other"}, checkpoints=checkpoints)


@pytest.mark.parametrize(
    ("card", "objects", "message"),
    [
        ({"task": "mislabeling_detection"}, {}, "never saw those changes"),
        ({"task": "subclass_detection"}, {}, "never saw those changes"),
        (LDS, {}, "retrains.*training section.*train_fn"),
        ({"task": "counterfactual_removal", "task_args": {"k": 2}}, {}, "retrains.*train_fn"),
        (RECIPE | {"task": "leave_one_out", "task_args": {"rows": 3}}, {}, "trained elsewhere"),
        (LDS | RECIPE, {"model": WineNet()}, "must make a new, untrained module"),
        ({}, {"model": WineNet().requires_grad_(False)}, "Every weight of the model is frozen"),
        ({}, {"checkpoints": []}, "is empty"),
        ({}, {"checkpoints": "missing.pt"}, "neither a file nor a folder"),
    ],
)
def test_what_a_trained_model_cannot_serve_is_refused(adopt, card, objects, message):
    with pytest.raises(ConfigError, match=message):
        adopt(card, **objects)


def test_no_retraining_starts_from_the_trained_weights(adopt, run):
    with pytest.raises(ConfigError, match="has seen every row"):
        adopt(LDS | RECIPE, model=lambda: copy.deepcopy(run[0]))


@pytest.mark.parametrize("card", [LDS, {"task": "counterfactual_removal", "task_args": {"k": 2}}])
def test_a_recipe_that_did_not_make_the_checkpoints_is_refused(adopt, card):
    with pytest.raises(ConfigError, match="does not reproduce the model from checkpoints="):
        adopt(card | {"training": {"epochs": 1, "lr": 1e-3}})


def test_checkpoints_that_end_worse_than_they_begin_are_refused(adopt, run, tmp_path):
    torch.save(WineNet().state_dict(), tmp_path / "start.pt")
    with pytest.raises(ConfigError, match="oldest first, but the training loss rises"):
        adopt(checkpoints=[run[1][-1], tmp_path / "start.pt"])


def test_classes_in_another_order_than_the_models_are_refused(adopt):
    inputs, labels = TRAIN.tensors
    with pytest.raises(ConfigError, match="classes in another order"):
        adopt(train_dataset=(inputs, torch.tensor([0, 2, 1])[labels]))


def test_every_score_of_a_model_at_chance_has_a_caveat(adopt):
    inputs, labels = TRAIN.tensors
    assert adopt().evaluate(GradDot).caveats == []
    bench = adopt({"id": "shuffled"}, train_dataset=(inputs, torch.arange(len(labels)) % 2))
    assert "scaled and labelled as in training" in bench.evaluate(GradDot).caveats[0]


def test_a_file_is_not_coded_for_a_trained_model_unawares(adopt, tmp_path):
    inputs, labels = TRAIN.tensors
    frame = pd.DataFrame(inputs.numpy()).add_prefix("x").assign(label=["abc"[k] for k in labels])
    frame.to_csv(path := tmp_path / "rows.csv", index=False)

    def from_file(**keys):
        card = {"train_dataset": {"source": str(path), "part": {"stop": 0.8}, **keys}}
        card["eval_dataset"] = {"source": str(path), "part": {"start": 0.8}}
        return adopt(card, train_dataset=None, eval_dataset=None)

    with pytest.raises(ConfigError, match="Set train_dataset.standardize"):
        from_file()
    bench = from_file(standardize=False)
    assert torch.isclose(bench.train_dataset[0][0], inputs).all(1).any()
