"""`Unrolled` against finite differences of real retraining."""

import warnings
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tdahub import Benchmark
from tdahub._randomness import seeded
from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ExplainerError
from tdahub.explainers import SOURCE, Unrolled
from tdahub.gradients.unrolling.reverse_pass import backwards
from tdahub.models.architectures import LeNet
from tdahub.objectives import Objective
from tdahub.objectives.resolving import resolve_objective
from tdahub.testing import check_explainer
from tdahub.testing.problems import default_problem
from tdahub.training.trainer import Trainer
from tdahub.training.workers import Workers
from tests.explainers.runs import ROWS, run_of, smooth_mlp, text_run, trained
from tests.explainers.test_model_kinds import bart
from tests.training.test_fixed_run import RECIPES, Then, used_twice


def measured(run, row_weights, queries, measurement="margin"):
    outputs = run.objective.forward(trained(run, row_weights), *queries)
    return run.objective.outcomes(outputs[None, None], queries[1], measurement)[0, 0].detach()


def differences(run, direction, queries, measurement="margin"):
    up, down = (measured(run, 1 + h * direction, queries, measurement) for h in (1e-5, -1e-5))
    return (up - down) / 2e-5


def assert_is_the_derivative(run, measurement="margin", **kwargs):
    """A random direction in the row weights has a part of every row in it."""
    queries = run.queries()
    scores = run.explainer(Unrolled, measurement=measurement, **kwargs).explain(*queries)
    with seeded(1):
        direction = torch.randn(ROWS, dtype=torch.float64)
    expected = differences(run.trainer.main_run, direction, queries, measurement)
    assert expected.abs().min() > 1e-5
    torch.testing.assert_close(scores @ direction, expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("changes", RECIPES, ids=lambda c: c["optimizer"])
@pytest.mark.filterwarnings("ignore:.*too rough")
def test_the_scores_are_the_derivative_under_each_optimizer(changes):
    assert_is_the_derivative(run_of(**{"lr": 0.02} | changes))


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)  # of what frozen layers keep
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("kind", "frozen"), [("text", 0), ("text", 1), ("generation", 0)])
def test_the_scores_are_the_derivative_on_bert_and_gpt2(kind, frozen, request):
    default_problem(kind)  # which other tests share, in float32
    request.getfixturevalue("float64")
    options = {"optimizer_kwargs": {"eps_root": 1e-4}, "max_grad_norm": 1}
    assert_is_the_derivative(text_run(kind, frozen, optimizer="adamw", lr=0.002, **options))


def test_the_scores_are_the_derivative_on_an_encoder_decoder_with_lora():
    def make():
        adapter = peft.LoraConfig(r=2, target_modules=["v_proj", "fc1"], init_lora_weights=False)
        return peft.get_peft_model(bart(), adapter)

    with seeded(0):
        lengths, zeros = 2 + torch.arange(ROWS) % 4, torch.zeros(ROWS).long()
        fields = {"input_ids": torch.randint(3, 11, (int(lengths.sum()),))}
        texts, answers = np.full((ROWS, 2), "", object), torch.randint(3, 11, (ROWS, 3))
    data = TextExamples(fields, lengths, zeros, zeros.bool(), texts, 0, answers)
    assert_is_the_derivative(run_of(make, data, "generation", epochs=1, lr=2))


class Huber(Objective):
    def loss(self, outputs, targets):
        return ((outputs - targets) ** 2 + 1).sqrt().sum(1)

    def measure(self, outputs, targets):
        return outputs[:, 0].sin()


@pytest.mark.parametrize(
    ("objective", "outputs", "measurement"),
    [
        ({"name": "classification", "args": {"label_smoothing": 0.1}}, 3, "log_prob"),
        ("binary", 1, "log_prob"),
        ("regression", 2, "neg_squared_error"),
        (Huber(), 2, "margin"),
    ],
)
def test_the_scores_are_the_derivative_under_each_objective(objective, outputs, measurement):
    with seeded(0):
        inputs, numbers = torch.randn(ROWS, 7, dtype=torch.float64).split(5, 1)
    data = Examples(inputs, numbers if outputs == 2 else torch.arange(ROWS) % 2)
    assert_is_the_derivative(run_of(lambda: smooth_mlp(outputs), data, objective), measurement)


def test_the_scores_are_the_derivative_under_tagging():
    with seeded(0):
        data = Examples(torch.randn(ROWS, 4, 5).double(), torch.randint(3, (ROWS, 4)))
    assert_is_the_derivative(run_of(Then, data, "tagging"))


class Skipping(nn.Sequential):
    def forward(self, inputs):
        return self[2](inputs + self[1](self[0](inputs)))


def skipping():
    return Skipping(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3))


def recomputing():
    return Then(around=lambda *call: checkpoint(*call, use_reentrant=False))


@pytest.mark.parametrize("make", [used_twice, skipping, recomputing])
def test_the_scores_are_the_derivative_of_a_model_that_reuses_skips_or_recomputes(make):
    assert_is_the_derivative(run_of(make))


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return 2 * inputs

    @staticmethod
    def backward(context, grad):
        return 2 * grad.detach()


def test_a_layer_without_a_second_derivative_is_refused():
    with pytest.raises(ExplainerError, match="second derivative.* Use SOURCE"):
        run_of(lambda: Then(Opaque.apply)).explainer(Unrolled)


@pytest.mark.parametrize("args", [{}, {"activation": "gelu", "pooling": "average"}])
def test_the_scores_are_the_derivative_of_lenet_on_augmented_images(args):
    run = run_of(lambda: LeNet(3, **args), shape=(1, 28, 28), augmentation={"shift": 2}, epochs=1)
    assert_is_the_derivative(run)


def test_neither_the_budget_nor_the_block_size_changes_a_score():
    run = run_of(optimizer="adam", lr=0.01, epochs=4)
    queries, small = run.queries(ROWS), run.explainer(Unrolled, memory_gb=1.2e-4, batch_size=2)
    assert small._pass._slots < 12
    small._pass.block_size = 5
    torch.testing.assert_close(small.explain(*queries), run.explainer(Unrolled).explain(*queries))


@pytest.mark.parametrize(("slots", "most"), [(2, 11), (3, 4), (5, 2), (12, 1)])
def test_a_few_kept_states_give_every_step_backwards_with_few_replays(slots, most, monkeypatch):
    def make():
        return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(16, 3))

    trainer = run_of(make, shape=(1, 4, 4), epochs=4, augmentation={"shift": 1}).trainer
    expected, run, taken = list(trainer.replay())[::-1], trainer.main_run, []
    step = run.step
    monkeypatch.setattr(run, "step", lambda *given: taken.append(given[1].number) or step(*given))
    for (state, batch), (before, then) in zip(backwards(run, slots), expected, strict=True):
        torch.testing.assert_close([state.weights, batch.parts], [before.weights, then.parts])
    assert max(map(taken.count, taken)) <= most


def test_members_give_each_row_the_mean_of_its_runs_at_their_median_length():
    run = run_of(Then, optimizer="adam", lr=0.01)
    explainer, queries = (
        run.explainer(Unrolled, members=4, member_training={"epochs": 1}),
        run.queries(),
    )
    each = torch.zeros(4, 3, ROWS, dtype=torch.float64)
    for member, scores in enumerate(each):
        rows, own = explainer._run(member)
        assert own.steps == 2
        grads = own.gradients(
            {name: w.clone().requires_grad_() for name, w in own.start().weights.items()},
            next(own.batches()),
            torch.ones(len(rows)),
        )
        squares = torch.cat([grad.flatten() for grad in grads.values()]) ** 2
        assert own.recipe.optimizer_kwargs["eps_root"] == pytest.approx(squares.mean())
        for row, direction in zip(rows, torch.eye(len(rows)).double(), strict=True):
            scores[:, row] = differences(own, direction, queries)
    assert ((each != 0).sum(0) == 2).all()
    lengths = each.norm(dim=2, keepdim=True)
    expected = (each / lengths).sum(0) / 2 * lengths.sort(0).values[1:3].mean(0)
    torch.testing.assert_close(explainer.explain(*queries), expected, rtol=1e-5, atol=1e-8)
    assert run.trainer.models_trained == 4 + 3


@pytest.mark.parametrize(("kind", "members"), [("tensors", 0), ("tensors", 2), ("generation", 0)])
def test_it_keeps_the_contract(kind, members):
    run = run_of(epochs=1, lr=0.2) if kind == "tensors" else text_run(kind, batch_size=ROWS)
    kwargs = {"trainer": run.trainer, "members": members}
    check_explainer(Unrolled, kwargs, model=run.model, train_dataset=run.data, kind=kind)


@pytest.mark.parametrize("cls", [Unrolled, SOURCE])
def test_inference_mode_changes_nothing_and_no_queries_give_no_scores(cls):
    run = run_of()
    with torch.inference_mode():
        explainer = run.explainer(cls)
        scores = explainer.explain(*run.queries())
    torch.testing.assert_close(scores, run.explainer(cls).explain(*run.queries()))
    assert explainer.explain(*run.queries(0)).shape == (0, ROWS)


def test_a_chaotic_run_gets_a_warning_that_names_the_cures():
    run = run_of(Then, lr=3, epochs=15)
    with pytest.warns(UserWarning, match="blown up.* trial run.*eps_root"):
        run.explainer(Unrolled).explain(*run.queries())


def test_members_pass_the_check_on_a_noisy_run_but_not_with_scores_worse_than_zeros():
    noisy, useless = run_of(Then, lr=1, epochs=15), run_of(Then, lr=3, epochs=5)
    with warnings.catch_warnings(action="error"):
        noisy.explainer(Unrolled, members=8).explain(*noisy.queries())
    with pytest.warns(UserWarning, match="too rough"):
        useless.explainer(Unrolled, members=8).explain(*useless.queries())


@pytest.mark.parametrize("queries", [1, 16])
def test_a_rough_run_whose_derivative_stays_small_gets_the_warning_too(digits, queries):
    with pytest.warns(UserWarning, match="too rough"):
        rough = digits("class_detection").evaluate(Unrolled, max_eval_n=queries)
    assert "noise" in rough.caveats[0]
    assert digits("removal_6").evaluate(Unrolled, max_eval_n=queries).caveats == []


@pytest.mark.filterwarnings("ignore:.*too rough")
def test_by_default_it_has_members_only_where_the_truth_is_of_fresh_runs(make_card, tmp_path):
    cache = {"max_eval_n": 4, "cache_dir": tmp_path / "cache"}
    for run, members in (("fixed", 0), ("fresh", 8)):
        card = make_card(task="linear_datamodeling", task_args={"subsets": 6, "run": run})
        bench = Benchmark.train(card | {"bench_save_dir": tmp_path / run}, workers=1)
        Benchmark.explain(bench, Unrolled, **cache)  # The two cards have one model and one id.
        default = bench.evaluate(Unrolled, use_cached_expl=True, **cache)
        assert dict(default) == dict(bench.evaluate(Unrolled, {"members": members}, max_eval_n=4))


def test_a_step_under_gradient_checkpointing_is_taken_but_not_differentiated():
    trainer = run_of(recomputing).trainer
    state, batch = next(trainer.replay())
    assert trainer.step(state, batch).steps == 1
    with pytest.raises(ExplainerError, match="gradient checkpointing"):
        trainer.step(state, batch, torch.ones(ROWS, requires_grad=True))


def test_a_model_that_the_recipe_did_not_train_gets_a_warning():
    run = run_of()
    run.model = run_of(lr=0.2).model
    with pytest.warns(UserWarning, match="ended away from the benchmark's model"):
        run.explainer(Unrolled).explain(*run.queries())


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"members": 3}, "must be even"),
        ({"members": -2}, "members must be a positive"),
        ({"member_training": {"epochs": 1}}, "Set members too"),
        ({"members": 2, "member_training": {"epoch": 1}}, "Did you mean .epochs"),
        ({"smoothing": -1}, "smoothing must be a positive"),
        ({"memory_gb": 1e-6}, "one step of training.* Raise memory_gb"),
    ],
)
def test_a_bad_argument_is_explained(kwargs, message):
    with pytest.raises(ExplainerError, match=message):
        run_of().explainer(Unrolled, **kwargs)


def test_without_a_trainer_the_error_says_how_to_get_one():
    run = run_of()
    with pytest.raises(ExplainerError, match=r"bench.evaluate\(Unrolled\).* Benchmark.train"):
        Unrolled(run.model, run.data)


@pytest.mark.parametrize("cls", [Unrolled, SOURCE])
def test_a_recipe_that_cannot_be_replayed_is_refused_with_the_remedy(cls):
    run = run_of()
    plateau = replace(
        run.trainer._source(), recipe=Training(epochs=1, scheduler="reduce_on_plateau")
    )
    run.trainer = Trainer(lambda: plateau, 0, Workers(1))
    with pytest.raises(ExplainerError, match="reduce_on_plateau.* Use another scheduler"):
        run.explainer(cls)


@pytest.mark.parametrize("kind", ["tensors", "text", "generation"])
def test_the_trainer_of_check_explainer_replays_its_model(kind):
    problem = default_problem(kind)
    objective = resolve_objective("generation" if kind == "generation" else "classification")
    final = problem.trainer(objective).main_run.end(torch.ones(60)).weights
    torch.testing.assert_close(final, dict(problem.model.named_parameters()), rtol=0, atol=0.01)
