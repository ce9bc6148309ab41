"""Fixed-run LDS, leave-one-out, removal and selection, against brute force on a tiny problem."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from typer.testing import CliRunner

from tdahub import Benchmark, Comparison
from tdahub.benchmarks.build.builder import build_shard
from tdahub.benchmarks.core.stages import BuildOptions
from tdahub.benchmarks.ground_truth import (
    CounterfactualRemoval,
    DataSelection,
    LeaveOneOutCorrelation,
)
from tdahub.cli import app
from tdahub.config.builtin import builtin_cards
from tdahub.config.card import load_card
from tdahub.errors import ConfigError
from tdahub.explainers import GradDot, Influence, SameLabel
from tdahub.leaderboard import Leaderboard, pins
from tdahub.training.workers import Workers
from tests.benchmarks.test_retraining import (  # noqa: F401
    ROWS,
    TINY,
    fit,
    home,
    jobs,
    linear,
    plain_logits,
    plain_margins,
    train,
)

# ruff: noqa: F811
ALL = torch.ones(ROWS, dtype=torch.bool)
LDS = {"task": "linear_datamodeling", "task_args": {"subsets": 6, "alpha": 0.9, "run": "fixed"}}
LOO = {"task": "leave_one_out", "task_args": {"rows": 12}}
REMOVAL = {"task": "counterfactual_removal", "task_args": {"k": [8, 2], "run": "fixed"}}
SELECTION = {
    "task": "data_selection",
    "task_args": {"keep": [0.25, 0.5], "seeds": 2, "label_noise": 0.2},
}


def changed(task, **arguments):
    return task | {"task_args": task["task_args"] | arguments}


def noise(queries):
    return torch.randn(len(queries), ROWS, generator=torch.Generator().manual_seed(0))


def test_fixed_run_lds_and_its_sealed_truth_are_the_main_run_without_some_rows(train):
    bench = train(changed(LDS, sealed_subsets=3))
    queries = bench.queries(5)
    for truth in (bench.ground_truth(queries), bench.sealed_truth(queries)):
        expected = torch.stack([plain_margins(bench, mask, queries) for mask in truth.masks])
        torch.testing.assert_close(truth.outcomes, expected[None], atol=1e-4, rtol=0)
    figures = bench.sanity_check()
    assert figures["replay_gap"] < 1e-4
    assert 0.9 < figures["metasmoothness"] <= 1
    assert "| metasmoothness | 0.9" in (bench.path / "README.md").read_text()


def test_leave_one_out_is_pearsons_correlation_with_what_each_row_adds(train):
    bench = train(changed(LOO, sealed_rows=20))
    queries = bench.queries(5)
    rows = (~bench.ground_truth(queries).masks).nonzero()[:, 1]
    whole, attributions = plain_margins(bench, ALL, queries), noise(queries)
    lost = torch.stack(
        [whole - plain_margins(bench, torch.arange(ROWS) != r, queries) for r in rows]
    )
    expected = stats.pearsonr(attributions[:, rows], lost.T, axis=1).statistic
    result = bench.score(attributions, 5)
    assert type(bench) is LeaveOneOutCorrelation
    assert result.per_query["score"].numpy() == pytest.approx(expected, abs=1e-3)
    assert result.ci["score"][0] < result["score"] < result.ci["score"][1]
    sealed = (~bench.sealed_truth(queries).masks).nonzero()[:, 1]
    assert len({*rows.tolist(), *sealed.tolist()}) == 12 + 20


@pytest.mark.parametrize("run", [{}, {"run": "fresh", "seeds": 2}], ids=["fixed", "fresh"])
def test_removal_is_the_fall_without_the_top_rows(train, run):
    bench, seeds = train(changed(REMOVAL, **run)), [0, 1] if run else [None]
    queries = bench.queries(4)
    attributions, falls, flips = noise(queries), torch.zeros(4, 2), torch.zeros(4)
    for seed in seeds:
        before, classes = plain_margins(bench, ALL, queries, seed), plain_logits(bench, ALL, seed)
        for q, row in enumerate(queries.ids):
            for place, k in enumerate((2, 8)):
                keep = ALL.index_fill(0, attributions[q].topk(k).indices, False)
                falls[q, place] += before[q] - plain_margins(bench, keep, queries, seed)[q]
                flips[q] += plain_logits(bench, keep, seed)[row].argmax() != classes[row].argmax()
    found = bench.score(attributions, 4).per_query
    assert type(bench) is CounterfactualRemoval
    assert flips.any()
    for key, expected in [
        ("score", falls.mean(1)),
        ("score@2", falls[:, 0]),
        ("flipped", flips / 2),
    ]:
        assert found[key].tolist() == pytest.approx((expected / len(seeds)).tolist(), abs=1e-4)


def test_selection_is_the_accuracy_on_rows_that_are_no_queries(train):
    bench = train(SELECTION)
    queries, tune = bench.queries(), bench.queries(split="tune")
    held, tune_held = (bench.ground_truth(each).held_out for each in (queries, tune))
    assert sorted(torch.cat([queries.ids, tune.ids, held, tune_held]).tolist()) == list(range(30))
    assert len(bench.train_dataset.transform_indices) == 8

    def accuracy(size):
        keep = (~ALL).index_fill(0, noise(queries).sum(0).topk(size).indices, True)
        classes = torch.stack([plain_logits(bench, keep, seed).argmax(1) for seed in range(2)])
        return (classes == bench.eval_dataset.labels)[:, held].double().mean().item()

    result = bench.score(noise(queries))
    assert type(bench) is DataSelection
    assert result["score"] == pytest.approx((accuracy(10) + accuracy(20)) / 2)
    assert result["all_rows"] == pytest.approx(accuracy(ROWS))
    assert result.ci["score"][0] < result["score"] < result.ci["score"][1]


@pytest.mark.parametrize(
    ("task", "kind", "beside"),
    [
        (LOO, "scatter", ""),
        (REMOVAL, "curves", "random_removal"),
        (SELECTION, "curves", "all_rows"),
    ],
)
def test_each_has_paired_differences_a_plot_and_a_cache(train, jobs, tmp_path, task, kind, beside):
    bench, options = train(task), {"max_eval_n": 6, "cache_dir": tmp_path / "cache"}
    methods = {"dot": (GradDot, {}), "labels": (SameLabel, {})}
    comparison = bench.compare(methods, baselines=False, **options)
    mean, low, high = comparison.difference("dot", "labels")
    assert mean == pytest.approx(
        comparison.results["dot"]["score"] - comparison.results["labels"]["score"]
    )
    assert low < mean < high
    assert beside in comparison.to_markdown().replace("\\", "")
    assert "@" not in comparison.to_markdown()
    assert comparison.plot(kind).axes[0].has_data()

    comparison.to_json(tmp_path / "all.json")
    assert Comparison.from_json(tmp_path / "all.json").difference("dot", "labels") == (
        mean,
        low,
        high,
    )
    jobs.clear()
    cached = bench.evaluate(GradDot, use_cached_expl=True, **options)
    assert (dict(cached), jobs) == (dict(comparison.results["dot"]), [])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (changed(REMOVAL, k=[0]), r"k\.0: .*greater than 0"),
        (changed(REMOVAL, k=[]), "k: .*at least 1"),
        (changed(REMOVAL, k=[True]), "k: it must be a number"),
        (changed(REMOVAL, k=40), "k 40 would remove all 40 training rows"),
        (changed(REMOVAL, seeds=2), "seeds must be 1"),
        (changed(SELECTION, seeds=1), "fresh runs need 2 or more seeds"),
        (changed(SELECTION, keep=1), r"keep\.0: .*less than 1"),
        (changed(SELECTION, keep=[0.001]), "keep 0.001 of 40 training rows is 0 rows"),
        (changed(LOO, rows=30, sealed_rows=11), "ask for 41 of the 40"),
        (changed(LOO, run="fresh"), "run: .*'fixed'"),
        (LDS | {"training": {"epochs": 1, "scheduler": "reduce_on_plateau"}}, "no fixed run"),
    ],
)
def test_bad_cards_are_refused_before_any_training(train, tmp_path, task, message):
    with pytest.raises(ConfigError, match=message):
        train(task)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_batch_normalisation_is_refused_for_a_fixed_run_only(train):
    def normalised():
        return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))

    with pytest.raises(ConfigError, match="as in batch normalisation, so a dropped row"):
        train(REMOVAL, model=normalised)
    assert np.isfinite(
        train(changed(REMOVAL, run="fresh", seeds=2), model=normalised).evaluate(
            GradDot, max_eval_n=1
        )["score"]
    )


def test_a_shard_from_another_kind_of_processor_is_refused(make_card, home, tmp_path, monkeypatch):
    card = load_card(make_card(**TINY | LDS))
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("tdahub.training.retraining.processor", lambda *_: "arm 1")
        build_shard(card, BuildOptions(tmp_path / "out/small"), 0, 1)
    with pytest.raises(ConfigError, match=r"A shard in .* another kind of processor \(arm 1"):
        Benchmark.train(card)


def test_a_bundle_that_cannot_retrain_says_so_before_explaining_and_joins_no_board(train, tmp_path):
    built = train(changed(REMOVAL, run="fresh", seeds=2), model=linear, train_fn=fit)
    with pytest.raises(ConfigError, match="cannot retrain"):
        Benchmark.load_pretrained(built.path, model=linear).evaluate(lambda **_: 1 / 0)
    with pytest.raises(ConfigError, match="cannot retrain"):
        Leaderboard.init(tmp_path / "board", [built])


def test_review_retrains_from_the_card_within_a_limit(train, home, tmp_path, jobs, monkeypatch):
    benches = [train(REMOVAL | {"id": "removal"}), train(SELECTION | {"id": "selection"})]
    board = Leaderboard.init(tmp_path / "board", benches, max_eval_n=6)
    receipt = board.submit("influence", Influence)
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "reviewer"))
    jobs.clear()
    teams, run = set(), Workers.run
    monkeypatch.setattr(Workers, "run", lambda team, *work: teams.add(team) or run(team, *work))
    assert [verdict.status for verdict in board.review(workers=1)] == ["accepted"]
    assert jobs
    assert teams == {Workers(1)}
    for bench in benches:
        (row,) = board.show()[bench.config.id]
        expected = bench.evaluate(Influence, max_eval_n=6)
        assert row["score"] == pytest.approx(expected["score"]) == receipt.scores[bench.config.id]
        assert row["ci"] == pytest.approx(list(expected.ci["score"]))
    kinds = {name: table["kind"] for name, table in board.to_dict()["benchmarks"].items()}
    assert kinds == {"removal": "retrained", "selection": "open"}  # The flipped rows are public.
    monkeypatch.setattr(pins, "MAX_RETRAININGS", 22)
    with pytest.raises(ConfigError, match="up to 23 models, over a board's limit of 22"):
        Leaderboard.init(tmp_path / "other", benches[:1], max_eval_n=6)


def test_the_estimate_counts_the_models_of_a_score_and_trains_none(train, home, monkeypatch):
    monkeypatch.setattr("tdahub.training.estimate._TRIAL_SECONDS", 0)
    words = [
        "evaluate",
        str(train(REMOVAL).path),
        "--estimate",
        "--max-eval-n",
        "6",
        "--workers",
        "3",
    ]
    assert (
        "up to 23 models for each method and baseline, in about 0:00:0"
        in CliRunner().invoke(app, words).stdout
    )
    assert not (home / "subsets").exists()


@pytest.mark.parametrize("data", ["digits", "mnist"])
def test_the_built_in_fixed_lds_cards_share_one_main_model(data):
    cards = [load_card(builtin_cards()[f"{data}_fixed_lds_{share}"]) for share in (50, 90, 99)]
    assert [card.task_args["alpha"] for card in cards] == [0.5, 0.9, 0.99]
    assert {key for card in cards for key in card.differences(cards[0])} == {
        "id",
        "description",
        "task_args",
    }


def test_retraining_works_in_inference_mode(train):
    with torch.inference_mode():
        inside = train(REMOVAL | {"id": "inside"}).evaluate(GradDot, max_eval_n=3)
    assert inside["score"] == train(REMOVAL).evaluate(GradDot, max_eval_n=3)["score"]


def test_selection_can_flip_every_wrong_label_to_the_next_class(train):
    clean = train(changed(SELECTION, label_noise=0) | {"id": "clean"}).train_dataset.labels
    noisy = train(changed(SELECTION, flip_to="next")).train_dataset
    clean[noisy.transform_indices] += 1
    assert len(noisy.transform_indices) == round(0.2 * ROWS)
    assert torch.equal(noisy.labels, clean % 10)


def test_results_on_a_run_that_rounding_changes_have_a_caveat(train):
    assert train(LDS).evaluate(GradDot, max_eval_n=3).caveats == []
    rough = {"optimizer": "adam", "lr": 0.03, "epochs": 20, "batch_size": 8}
    wide = {"name": "mlp", "args": {"in_features": 64, "hidden": [64, 64], "num_outputs": 10}}
    card = {"id": "rough", "task": "leave_one_out", "task_args": {"rows": 3}, "model": wide}
    rows = TINY["train_dataset"] | {"limit": 300}
    bench = train(card | {"training": rough, "train_dataset": rows})
    assert "rounding alone moves" in bench.evaluate(GradDot, max_eval_n=3).caveats[0]
