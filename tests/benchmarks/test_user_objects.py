import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tdahub import Benchmark, register_model
from tdahub.benchmarks.ground_truth import LinearDatamodeling
from tdahub.errors import ConfigError, DataError, IntegrityError
from tdahub.explainers import EKFAC, GradDot, TracIn
from tdahub.store.tensors import load_checkpoint
from tests.benchmarks.wine import EVAL, LDS, RAW, TRAIN, WineNet, X, Y, fit


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tdahub.training.workers.usable_cores", lambda: 1)

    def build(card=(), **objects):
        card = {"id": "wine", "task": "class_detection", "bench_save_dir": tmp_path, **dict(card)}
        own = {"model": WineNet, "train_dataset": TRAIN, "eval_dataset": EVAL, "train_fn": fit}
        return Benchmark.train(card, **own | objects)

    return build


@pytest.mark.parametrize(
    "card",
    [
        {},
        {"task": "mislabeling_detection"},
        {"task": "subclass_detection"},
        {"task": "model_randomization"},
        {"task": "top_k_cardinality"},
        LDS,
    ],
)
def test_any_task_builds_from_objects_and_reloads_with_model(train, card):
    built = train(card)
    loaded = Benchmark.load_pretrained(built.path, model=WineNet)
    assert loaded.sanity_check()["eval_accuracy"] > 0.8
    for explainer in (TracIn, EKFAC):
        assert loaded.evaluate(explainer)["score"] == built.evaluate(explainer)["score"]


def test_a_patch_is_planted_in_a_copy_of_ones_own_images(train):
    images = torch.rand(120, 1, 8, 8, generator=torch.Generator().manual_seed(0)) / 2
    kept, data = images.clone(), TensorDataset(images, torch.arange(120) % 2)
    bench = train(
        {"task": "shortcut_detection", "task_args": {"size": 3, "fraction": 1}},
        model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 2)),
        train_dataset=data,
        eval_dataset=data,
    )
    assert [i for i, (x, _) in enumerate(bench.train_dataset) if x.max() == 1] == [
        *range(0, 120, 2)
    ]
    assert torch.equal(images, kept)


def test_each_subset_model_is_what_train_fn_makes_of_that_subset(train):
    seen = []

    def recording(model, dataset, seed):
        fit(model, dataset, seed)
        seen.append((torch.stack([inputs for inputs, _ in dataset]), model, seed))
        assert not hasattr(dataset, "transform_indices")

    bench = train(LDS, train_fn=recording)
    assert isinstance(bench, LinearDatamodeling)
    queries = bench.queries()
    truth = bench.ground_truth(queries)
    calls, subsets = len(seen), [call for call in seen if call[2] != bench.config.seed]
    assert len({seed for *_, seed in subsets}) == 3
    for mask, outcomes, (rows, model, _) in zip(
        truth.masks, truth.outcomes[0], subsets, strict=True
    ):
        assert torch.equal(rows, TRAIN.tensors[0][mask])
        p = model(queries.inputs).double().softmax(1).gather(1, queries.targets[:, None])[:, 0]
        torch.testing.assert_close(outcomes, p.logit().float(), atol=1e-4, rtol=1e-4)
    assert train(LDS, train_fn=recording).fingerprint == bench.fingerprint
    assert [len(rows) for rows, *_ in seen[calls:]] == [32] * 4 + [len(TRAIN)]  # no subset


def test_subsets_of_another_train_fn_are_not_taken_from_the_cache(train):
    slow, fast = (
        train(LDS | {"id": f"wine_{lr}"}, train_fn=partial(fit, lr=lr)) for lr in (0.001, 0.05)
    )
    outcomes = [bench.ground_truth(bench.queries()).outcomes.mean() for bench in (slow, fast)]
    assert outcomes[1] > outcomes[0] + 1


def test_nor_are_those_of_a_function_whose_change_no_hash_can_see(train, monkeypatch):
    def by_the_environment(model, dataset, seed):
        fit(model, dataset, seed, float(os.getenv("RATE")))

    outcomes = []
    for rate in ("0.001", "0.05"):
        monkeypatch.setenv("RATE", rate)
        bench = train(LDS | {"id": f"wine_{rate}"}, train_fn=by_the_environment)
        outcomes.append(bench.ground_truth(bench.queries()).outcomes.mean())
    assert outcomes[1] > outcomes[0] + 1


def test_an_interrupted_build_trains_no_finished_model_again(train):
    seeds = []

    def stopped_once(model, dataset, seed):
        seeds.extend([seed] * (seed != 42))  # of subsets
        if len(seeds) == 2 and seed != 42:
            raise KeyboardInterrupt
        fit(model, dataset, seed)

    with pytest.raises(KeyboardInterrupt):
        train(LDS, train_fn=stopped_once)
    train(LDS, train_fn=stopped_once)
    assert len(seeds) == 4 == len(set(seeds)) + 1


def test_a_model_that_starts_from_trained_weights_is_really_randomized(train):
    start = WineNet()
    bench = train({"task": "model_randomization"}, model=lambda: copy.deepcopy(start))
    for random, pretrained in zip(
        bench._loaded.model(bench.path / "random/model.safetensors").parameters(),
        start.parameters(),
        strict=True,
    ):
        assert not torch.equal(random, pretrained)


def test_a_loaded_model_is_frozen_as_it_was_built(train):
    def half_frozen():
        model = WineNet()
        model.layers[0].requires_grad_(False)
        return model

    built = train(model=half_frozen)
    loaded = Benchmark.load_pretrained(built.path, model=WineNet)
    assert [weight.requires_grad for weight in loaded.model.parameters()] == [0, 0, 1, 1]


def test_a_data_set_is_not_mixed_with_a_file_whose_columns_are_coded(train, tmp_path):
    rows = [",".join(map(str, [*x.tolist(), int(y)])) for x, y in zip(RAW, Y, strict=True)]
    (tmp_path / "wine.csv").write_text("\n".join([",".join([*"abcdefghijklm", "label"]), *rows]))
    with pytest.raises(ConfigError, match="would not agree"):
        train({"train_dataset": {"source": str(tmp_path / "wine.csv")}}, train_dataset=None)


def test_the_cards_recipe_trains_ones_own_model_as_it_would_a_registered_one(train):
    register_model("wine_net")(WineNet)
    card = {"training": {"epochs": 3, "lr": 0.05}}
    own = train(card, train_fn=None)
    named = train(card | {"id": "named", "model": {"name": "wine_net"}}, model=None, train_fn=None)
    assert own.checkpoints[-1].read_bytes() == named.checkpoints[-1].read_bytes()


def test_an_unregistered_architecture_is_named_and_loads_with_model(train):
    built = train()
    with pytest.raises(ConfigError, match="'WineNet' is not registered.*model="):
        Benchmark.load_pretrained(built.path)
    instance = WineNet()
    before = instance.layers[0].weight.clone()
    loaded = Benchmark.load_pretrained(built.path, model=instance)
    assert loaded.evaluate(GradDot)["score"] == built.evaluate(GradDot)["score"]
    assert torch.equal(instance.layers[0].weight, before)
    assert "model=" in (built.path / "README.md").read_text()


def test_another_model_than_was_trained_is_refused(train):
    path, other = train().path, WineNet()
    other.layers[1] = nn.ReLU()
    with pytest.raises(IntegrityError, match="does not give the logits"):
        Benchmark.load_pretrained(path, model=other)
    with pytest.raises(IntegrityError, match="does not fit"):
        Benchmark.load_pretrained(path, model=lambda: WineNet(9))


def test_objects_replace_the_cards_parts_and_the_stored_card_says_so(train, make_card):
    card = train(make_card()).config
    assert (card.model.name, card.model.args, card.training) == ("WineNet", {}, None)
    assert card.train_dataset.source == "local:train_dataset"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda: WineNet(9)}, "the model's code"),
        ({"train_fn": partial(fit, lr=0.01)}, "train_fn"),
        ({"train_fn": partial(fit, kind=torch.optim.SGD)}, "train_fn"),
        ({"train_dataset": EVAL}, "the rows of its train data"),
    ],
)
def test_the_same_card_with_other_objects_never_gets_the_old_bundle(train, changes, message):
    train()
    with pytest.raises(ConfigError, match=f"was built before {message} changed"):
        train(**changes)


def test_train_fn_may_return_a_new_model(train):
    def anew(model, dataset, seed):
        fit(other := WineNet(), dataset, seed)
        return other

    bench, stored = train(train_fn=anew), WineNet()
    load_checkpoint(stored, bench.checkpoints[-1])
    assert (stored(X).argmax(1) == Y).float().mean() > 0.9


def test_inputs_reach_the_model_in_their_own_type(train):
    tokens = [(np.array([row % 5, row % 3]), np.int64(row % 3)) for row in range(60)]
    bench = train(
        model=lambda: nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Linear(8, 3)),
        train_dataset=tokens,
        eval_dataset=tokens,
    )
    assert bench.queries().inputs.dtype == torch.int64
    assert bench.train_dataset[4][0].tolist() == [4, 1]


class AlwaysDropping(WineNet):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.layers[2].weight)

    def forward(self, inputs):
        return self.layers(nn.functional.dropout(inputs))


@pytest.mark.parametrize(
    "model",
    [
        AlwaysDropping,
        lambda: nn.Sequential(nn.BatchNorm1d(13, track_running_stats=False), WineNet()),
    ],
)
def test_a_model_with_no_fixed_output_is_refused_before_the_training(train, model):
    with pytest.raises(ConfigError, match="is random or depends on the rest of its batch"):
        train(model=model, train_fn=lambda *_: pytest.fail("it was trained"))


class Noisy(TensorDataset):
    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs + torch.randn(13), label


def with_row(row):
    return [*list(TRAIN)[:7], row]


@pytest.mark.parametrize(
    ("objects", "error", "message"),
    [
        ({"model": WineNet()}, ConfigError, "must make a new, untrained module"),
        ({"model": partial(next, iter([WineNet()] * 99))}, ConfigError, "the same module"),
        ({"model": nn.Linear}, ConfigError, "without arguments"),
        ({"model": lambda: nn.Linear(13, 2)}, ConfigError, "has 2 outputs"),
        ({"train_fn": lambda model, dataset, seed: None}, ConfigError, "left the model's weights"),
        ({"train_fn": lambda model, dataset: None}, ConfigError, r"\(model, dataset, seed\)"),
        ({"model": lambda: nn.Sequential(WineNet(), nn.Softmax(1))}, ConfigError, "last softmax"),
        ({"train_fn": None}, ConfigError, "needs a training section"),
        ({"evaluator": lambda *_: 0.0}, ConfigError, "for in-context tasks"),
        ({"train_dataset": DataLoader(TRAIN, sampler=[0])}, DataError, "Pass its .dataset"),
        ({"train_dataset": []}, DataError, "is empty"),
        ({"train_dataset": Noisy(*TRAIN.tensors)}, DataError, "differs from one read to the next"),
        ({"train_dataset": with_row((X[0] / 0, 1))}, DataError, r"\[7\] has NaN"),
        ({"train_dataset": with_row((X[0, :3], 1))}, DataError, r"\[7\] is \(\[3\]"),
        ({"train_dataset": with_row((X[0], "red"))}, DataError, r"\[7\] must be a class number"),
        ({"train_dataset": with_row((X[0], 0.5))}, DataError, r"\[7\] must be a class number"),
        ({"eval_dataset": [("some text", 0)]}, DataError, "transformers"),
        ({"eval_dataset": [(X[0].byte(), 0)]}, DataError, "as the model reads it"),
    ],
)
def test_objects_that_cannot_work_are_refused_by_cause(train, objects, error, message):
    with pytest.raises(error, match=message):
        train(**objects)
