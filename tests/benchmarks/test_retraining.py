"""`Benchmark.retrain`, and the `trainer` that explainers get."""

import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tdahub import Benchmark, BenchmarkResult, Explainer
from tdahub._randomness import derive_seed, permutation, seeded
from tdahub.errors import ConfigError
from tdahub.models.architectures import MLP
from tdahub.store.tensors import load_tensors
from tdahub.training.batches import noise_seed
from tdahub.training.retraining import Retraining
from tdahub.training.workers import Workers
from tests.tiny_models import reviews, tiny_bert, tiny_gpt2

ROWS = 40
MODEL = {"in_features": 64, "hidden": [8], "num_outputs": 10, "activation": "gelu", "dropout": 0.2}
TINY = {
    "model": {"name": "mlp", "args": MODEL},
    "training": {"optimizer": "sgd", "lr": 0.3, "epochs": 4, "batch_size": 16},
    "train_dataset": {"source": "builtin:digits", "split": "train", "limit": ROWS},
    "eval_dataset": {"source": "builtin:digits", "split": "test", "limit": 30},
}


def plain_logits(bench, keep, seed=None):
    """Train TINY's model by hand, under `seed` or else as a fixed run, and return its logits."""
    inputs, labels = bench.train_dataset.take(torch.arange(ROWS))
    weights = keep.float()
    if seed is not None:
        inputs, labels, weights = inputs[keep], labels[keep], weights[keep]
    seed = 42 if seed is None else derive_seed(42, "retrain", seed)
    with seeded(derive_seed(seed, "model")):
        model = MLP(**MODEL)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    with seeded(noise_seed(seed)):
        for epoch in range(1, 5):
            for rows in permutation(len(labels), seed, "order", epoch).split(16):
                optimizer.zero_grad()
                losses = F.cross_entropy(model(inputs[rows]), labels[rows], reduction="none")
                (losses * weights[rows]).mean().backward()
                optimizer.step()
    return model.eval()(bench.eval_dataset.take(torch.arange(30))[0]).detach()


def plain_margins(bench, keep, queries, seed=None):
    p = plain_logits(bench, keep, seed).double().softmax(1)[queries.ids, queries.targets]
    return (p / (1 - p)).log().float()


def masks(count, seed=0, rows=ROWS):
    return torch.rand(count, rows, generator=torch.Generator().manual_seed(seed)) < 0.8


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def train(make_card, home):
    return lambda changes=(), **more: Benchmark.train(make_card(**TINY | dict(changes)), **more)


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that this process runs."""
    seen, run = [], Retraining.run

    def noted(self, job):
        seen.extend([job] if job[0].cache else [])  # and not the short trials
        return run(self, job)

    monkeypatch.setattr(Retraining, "run", noted)
    return seen


@pytest.mark.parametrize("stack", [1, 4, 20])
def test_retraining_equals_a_plain_loop_in_both_runs_whatever_the_stack(train, monkeypatch, stack):
    monkeypatch.setattr(Retraining, "stack_size", lambda self: stack)
    bench, keep = train(), masks(5)
    queries = bench.queries(6)
    fresh = [[plain_margins(bench, mask, queries, seed) for mask in keep] for seed in range(2)]
    expected = torch.stack([torch.stack(each) for each in fresh])
    torch.testing.assert_close(bench.retrain(keep, queries, seeds=2), expected, atol=1e-4, rtol=0)
    expected = torch.stack([plain_margins(bench, mask, queries) for mask in keep])[None]
    found = bench.retrain(keep.numpy(), queries, run="fixed")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("run", ["fresh", "fixed"])
def test_a_result_does_not_depend_on_the_order_or_on_the_other_masks(train, home, run):
    bench, keep = train(), masks(6)
    together = bench.retrain(keep, bench.queries(), run=run)
    shutil.rmtree(home / "subsets")
    torch.testing.assert_close(
        bench.retrain(keep[[4, 1]], bench.queries(), run=run), together[:, [4, 1]]
    )


def test_rows_that_were_retrained_on_cost_nothing_again_for_any_queries(train, jobs):
    bench, keep = train(), masks(3)
    first = bench.retrain(keep, bench.queries(), run="fixed")
    assert len(jobs) == 1
    again = Benchmark.load_pretrained(bench.path)
    found = again.retrain(keep[[2, 0, 2]], again.queries(4), run="fixed")
    assert torch.equal(found, first[:, [2, 0, 2], :4])
    assert len(jobs) == 1
    assert not torch.allclose(again.retrain(keep, again.queries()), first, atol=0.01)


def test_an_interruption_loses_only_the_stack_in_hand(train, jobs, monkeypatch):
    bench, keep, run = train(workers=1), masks(50), Retraining.run

    def stopping(self, job):
        if len(jobs) == 2:
            raise KeyboardInterrupt
        return run(self, job)

    with monkeypatch.context() as patch:
        patch.setattr(Retraining, "run", stopping)
        with pytest.raises(KeyboardInterrupt):
            bench.retrain(keep, bench.queries(), run="fixed")
    bench.retrain(keep, bench.queries(), run="fixed")
    assert len(jobs) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": masks(2, rows=39)}, r"\[K, 40\].* not torch.bool of shape \[2, 39\]"),
        ({"keep": masks(1)[0]}, r"shape \[40\]"),
        ({"keep": masks(0)}, r"shape \[0, 40\]"),
        ({"keep": masks(2).long()}, "must be a bool tensor.* not torch.int64"),
        ({"keep": [[True], []]}, "must be a bool tensor"),
        ({"keep": masks(3) & torch.tensor([[True], [False], [True]])}, r"keep\[1\] keeps no"),
        ({"run": "fix"}, "Unknown run 'fix'.*fixed"),
        ({"seeds": 0}, "seeds must be a whole number"),
        ({"seeds": 2, "run": "fixed"}, "seeds must be 1"),
        ({"queries": torch.zeros(2, 64)}, "queries must be one or more of those"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(train, jobs, arguments, message):
    bench = train()
    with pytest.raises(ConfigError, match=message):
        bench.retrain(**{"keep": masks(2), "queries": bench.queries(3)} | arguments)
    assert not jobs


def test_queries_that_were_changed_are_not_measured_as_the_originals(train):
    bench = train()
    queries = bench.queries(3)
    with pytest.raises(ConfigError, match="queries must be"):
        bench.retrain(masks(1), replace(queries, inputs=queries.inputs + 1))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def fit(model, dataset, seed):
    inputs, labels = dataset.take(torch.arange(len(dataset)))
    F.cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), 1).step()


def test_a_bundle_that_was_built_with_a_train_fn_needs_it_to_retrain(train):
    built, keep = train(model=linear, train_fn=fit), masks(2)
    queries = built.queries()

    def retrain(run="fresh", **objects):
        return Benchmark.load_pretrained(built.path, **objects).retrain(keep, queries, run=run)

    assert torch.equal(retrain(model=linear, train_fn=fit), built.retrain(keep, queries))
    with pytest.raises(ConfigError, match="cannot retrain.* pass that to load_pretrained"):
        retrain(model=linear)
    with pytest.raises(ConfigError, match="no fixed run.* train_fn cannot be replayed"):
        retrain("fixed", model=linear, train_fn=fit)
    with pytest.raises(ConfigError, match="must make a new, untrained module"):
        retrain(model=built.model, train_fn=fit)
    with pytest.raises(ConfigError, match="train_fn does not reproduce the model"):
        retrain(model=linear, train_fn=lambda *given: [fit(*given) for _ in range(20)])


def test_a_regression_keeps_its_measurement_when_it_retrains(train):
    rows = {"source": "builtin:diabetes", "limit": ROWS}
    bench = train(
        {
            "task": "top_k_cardinality",
            "objective": "regression",
            "model": {"name": "linear", "args": {"in_features": 10, "num_outputs": 1}},
            "training": TINY["training"] | {"lr": 0.05},
            "train_dataset": rows | {"split": "train"},
            "eval_dataset": rows | {"split": "test"},
        }
    )
    queries = bench.queries()
    found = bench.retrain(torch.ones(1, ROWS, dtype=torch.bool), queries, run="fixed")
    torch.testing.assert_close(
        found[0, 0], -(bench.model(queries.inputs)[:, 0] - queries.labels).abs()
    )


@pytest.mark.parametrize("head", ["classification", "causal_lm"])
def test_a_fixed_run_on_text_replays_its_dropout_and_ignores_a_dropped_row(
    make_card, home, tmp_path, head
):
    make = tiny_bert if head == "classification" else tiny_gpt2
    args = {"pretrained": str(make(tmp_path / "model")), "head": head, "freeze": 1}

    def build(name, rows):
        card = make_card(
            id=name,
            task="top_k_cardinality",
            model={"name": "transformers", "args": args},
            training={"optimizer": "adamw", "lr": 0.01, "epochs": 2, "batch_size": 5},
        )
        data = [(text, label if head == "classification" else "qz"[label]) for text, label in rows]
        return Benchmark.train(card, train_dataset=data[:12], eval_dataset=data[12:])

    rows = reviews(18)
    bench, keep = build("first", rows), torch.arange(12) != torch.tensor([[-1], [3]])
    queries = bench.queries()
    whole, without = bench.retrain(keep, queries, run="fixed")[0]
    outputs = bench._loaded.truth["logits"][None, None, queries.ids]
    main = bench._loaded.objective.outcomes(outputs, queries.targets)[0, 0]
    torch.testing.assert_close(whole, main, atol=1e-3, rtol=0)
    assert (whole - without).abs().max() > 10 * (whole - main).abs().max()

    rows[3] = (rows[3][0], 1 - rows[3][1])
    other = build("second", rows)
    torch.testing.assert_close(other.retrain(keep[1:], other.queries(), run="fixed")[0, 0], without)
    with pytest.raises(ConfigError, match="began with a local pretrained model"):
        Benchmark.load_pretrained(bench.path).retrain(keep, queries)


class Trains(Explainer):
    def __init__(self, model, train_dataset, trainer, seen):
        seen["steps"] = list(trainer.replay())
        seen["last"] = trainer.step(*seen["steps"][-1])
        seen["fixed"] = trainer.train(masks(1), run="fixed")
        seen["fresh"] = trainer.train(masks(1).repeat(2, 1), seed=3)

    def explain(self, test_data, targets):
        return torch.rand(len(targets), ROWS)


def test_an_explainer_can_replay_the_main_run_and_train_more(train):
    bench, seen = train(), {}
    result = bench.evaluate(Trains, {"seen": seen})
    assert BenchmarkResult.from_dict(result.to_dict()).models_trained == 5  # with the lone step
    assert [(state.steps, batch.lr) for state, batch in seen["steps"]] == [
        (n, 0.3) for n in range(12)
    ]
    assert torch.equal(seen["steps"][0][1].rows, permutation(ROWS, 42, "order", 1)[:16])
    torch.testing.assert_close(dict(seen["last"].weights), dict(bench.model.state_dict()))
    inputs = bench.eval_dataset.take(torch.arange(30))[0]
    torch.testing.assert_close(seen["fixed"][0](inputs), plain_logits(bench, masks(1)[0]))
    first, second = (model.fc_1.weight for model in seen["fresh"])
    assert not torch.allclose(first, second, atol=0.01)


def test_where_no_run_can_be_replayed_only_that_explainer_is_refused(train):
    methods = {"trains": (Trains, {"seen": {}})}
    random = train({"id": "random", "task": "model_randomization"}).compare(methods)
    assert "never trained" in random.refusals["trains"]
    by_function = train(model=linear, train_fn=fit).compare(methods)
    assert "train_fn cannot be replayed" in by_function.refusals["trains"]
    assert by_function.results["random"].models_trained == 0


def test_a_model_that_one_query_needs_keeps_no_other_and_one_that_many_do_keeps_all(train, home):
    bench, keep = train(), masks(2)
    queries = bench.queries()
    one = bench.retrain(keep[:1], queries[:1])
    (file,) = home.glob("subsets/*/*")
    assert len(load_tensors(file)["outputs"]) == 1
    whole = bench.retrain(keep, queries)
    torch.testing.assert_close(one, whole[:, :1, :1])
    assert torch.equal(bench.retrain(keep[1:], queries[3:4]), whole[:, 1:, 3:4])
    assert len([*home.glob("subsets/*/*")]) == 3


def test_steps_count_as_the_runs_that_they_make(train):
    class Stepping(Trains):
        def __init__(self, model, train_dataset, trainer):
            steps = list(trainer.replay())
            for state, batch in 3 * steps:
                trainer.step(state, batch)

    assert train().evaluate(Stepping).models_trained == 1 + 3


def test_a_step_on_a_transformer_is_differentiable_in_the_row_weights(make_card, home, tmp_path):
    class Differentiating(Explainer):
        def __init__(self, model, train_dataset, trainer):
            state, batch = next(trainer.replay())

            def moved(row_weights):
                after = trainer.step(state, batch, row_weights).weights
                return sum((after[name] - w).sum() for name, w in state.weights.items())

            ones = torch.ones(6, requires_grad=True)
            (self.found,) = torch.autograd.grad(moved(ones), ones)
            # A step of SGD is linear in the row weights.
            expected = torch.stack([moved(row) for row in torch.eye(6)])
            torch.testing.assert_close(self.found, expected, atol=1e-3, rtol=1e-2)

        def explain(self, test_data, targets):
            return self.found.expand(len(targets), -1)

    args = {"pretrained": str(tiny_gpt2(tmp_path / "model")), "head": "causal_lm", "dropout": 0.0}
    card = make_card(
        task="top_k_cardinality",
        model={"name": "transformers", "args": args},
        training={"optimizer": "sgd", "lr": 0.1, "epochs": 1},
    )
    rows = [(text, "qz"[label]) for text, label in reviews(12)]
    bench = Benchmark.train(card, train_dataset=rows[:6], eval_dataset=rows[6:])
    assert bench.evaluate(Differentiating).models_trained == 1 + 7  # of one step each


def test_the_first_build_of_a_built_in_benchmark_has_the_given_workers(home, monkeypatch):
    def stop(workers, *_):
        raise KeyboardInterrupt(workers)

    monkeypatch.setattr(Workers, "run", stop)
    with pytest.raises(KeyboardInterrupt) as stopped:
        Benchmark.load_pretrained("diabetes_linear_datamodeling", workers=7)
    assert stopped.value.args == (Workers(7),)
