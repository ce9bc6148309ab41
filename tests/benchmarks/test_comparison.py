import numpy as np
import pytest
import torch
from scipy import stats

from tdahub import BenchmarkResult, Explainer
from tdahub.benchmarks import Comparison
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.explainers import EKFAC, InputSimilarity, LoGra, Random, SameLabel
from tdahub.gradients.curvature.kronecker import KroneckerFit


class Blend(Explainer):
    """The same label, under `noise` times the input similarity."""

    def __init__(self, model, train_dataset, noise=0.0):
        if noise < 0:
            raise ExplainerError("noise is negative")
        super().__init__(model, train_dataset)
        self.parts = SameLabel(model, train_dataset), InputSimilarity(model, train_dataset)
        self.noise = noise

    def explain(self, test_data, targets):
        label, similarity = (part.explain(test_data, targets) for part in self.parts)
        return label - self.noise * similarity


def test_methods_are_ranked_beside_the_baselines_and_a_refusal_keeps_its_reason(digits):
    methods = {"good": (Blend, {}), "unfit": (Blend, {"noise": -1}), "chance": Random}
    comparison = digits("class_detection").compare(methods, max_eval_n=200)
    assert list(comparison.results) == ["good", *comparison.baselines]
    assert comparison.baselines == ("chance", "same_label", "input_similarity", "query_blind")
    assert comparison.refusals == {"unfit": "noise is negative"}
    assert [comparison.ranks[name] for name in ("good", "same_label", "chance")] == [1, 1, 5]
    gap, low, high = comparison.difference("good", "chance")
    assert 0 < low < gap < high < 1
    assert gap == pytest.approx(1 - comparison.results["chance"]["score"])
    with pytest.raises(MetricError, match="noise is negative"):
        comparison.difference("good", "unfit")


def test_pairing_separates_what_overlapping_intervals_do_not(digits):
    bench = digits("class_detection")
    relevant = bench.ground_truth(bench.queries(400)).relevant

    def right_on(rows):
        return bench.score(relevant == torch.isin(torch.arange(400), rows)[:, None], 400)

    spans = {"more": (0, 212), "elsewhere": (190, 400), "fewer": (0, 200)}
    comparison = Comparison({name: right_on(torch.arange(*span)) for name, span in spans.items()})
    assert comparison.results["more"].ci["score"][0] < comparison.results["fewer"]["score"]
    assert comparison.ranks == {"more": 1, "elsewhere": 1, "fewer": 2}


def test_scores_that_differ_by_rounding_share_a_rank(digits):
    bench = digits("shortcut_detection")
    relevant = bench.ground_truth(bench.queries(20)).relevant.double()
    untied = relevant + torch.rand(relevant.shape[1]) / 2
    found = Comparison({"tied": bench.score(relevant, 20), "untied": bench.score(untied, 20)})
    assert found.ranks == {"tied": 1, "untied": 1}


@pytest.mark.parametrize(
    "task", ["shortcut_detection", "mislabeling_detection", "linear_datamodeling"]
)
def test_results_from_json_compare_as_new_ones_do(digits, task, tmp_path):
    comparison = digits(task).compare({"mine": (Blend, {"noise": 0.5})}, max_eval_n=60)
    comparison.to_json(tmp_path / "all.json")
    for name, result in comparison.results.items():
        result.to_json(tmp_path / name)
    singly = {name: BenchmarkResult.from_json(tmp_path / name) for name in comparison.results}
    gap, low, high = comparison.difference("mine", "random")
    assert low < gap < high
    for loaded in (Comparison(singly), Comparison.from_json(tmp_path / "all.json")):
        assert loaded.ranks == comparison.ranks
        assert loaded.difference("mine", "random") == (gap, low, high)
        assert loaded.difference("random", "mine") == (-gap, -high, -low)
        assert loaded.difference("mine", "mine") == (0, 0, 0)


def test_the_order_in_which_queries_are_drawn_changes_no_interval(digits):
    bench = digits("linear_datamodeling")
    a, b = (bench.evaluate(SameLabel, max_eval_n=None, eval_seed=seed) for seed in (1, 2))
    assert a.query_ids != b.query_ids
    assert (dict(a), a.ci) == (dict(b), b.ci)
    assert Comparison({"a": a, "b": b}).difference("a", "b") == (0, 0, 0)


def test_results_on_other_benchmarks_or_queries_do_not_compare(digits):
    result = digits("class_detection").evaluate(Random, max_eval_n=10)
    with pytest.raises(MetricError, match="different benchmarks"):
        Comparison({"a": result, "b": digits("subclass_detection").evaluate(Random, max_eval_n=10)})
    with pytest.raises(MetricError, match="different queries"):
        Comparison({"a": result, "b": digits("class_detection").evaluate(Random, max_eval_n=11)})


def test_pairwise_metrics_compare_each_later_explainer_with_the_first(digits, monkeypatch):
    monkeypatch.setattr("tdahub.metrics.blocks._BLOCK_ROWS", 8)
    bench = digits("class_detection")
    methods = {"first": InputSimilarity, "label": SameLabel, "twin": InputSimilarity}
    names = iter(["rank_agreement", "top_k_overlap"])
    comparison = bench.compare(methods, max_eval_n=20, metrics=names, repeats=2, baselines=False)
    queries = bench.queries(20)
    a, b = (
        cls(bench.model, bench.train_dataset).explain(queries.inputs, queries.targets)
        for cls in (InputSimilarity, SameLabel)
    )
    expected = np.mean([stats.spearmanr(x, y).statistic for x, y in zip(a, b, strict=True)])
    assert (comparison.reference, list(comparison.results["first"])) == ("first", ["score"])
    assert comparison.results["label"]["rank_agreement"] == pytest.approx(expected)
    assert comparison.results["twin"]["top_k_overlap"] == 1


@pytest.mark.parametrize("task", ["top_k_cardinality", "model_randomization"])
def test_heuristics_are_never_ranked_or_tuned(digits, task):
    assert digits(task).compare({"mine": Blend}, max_eval_n=10).ranks == {}
    with pytest.raises(ConfigError, match="never ranked"):
        digits(task).tune(Blend, {"noise": [0]})


def test_constant_attributions_are_a_reason_in_model_randomization_and_nan_is_an_error(digits):
    class Constant(SameLabel):
        def explain(self, test_data, targets):
            return torch.zeros(len(targets), 1200)

    bench = digits("model_randomization")
    assert "constant" in bench.compare({"flat": Constant}, max_eval_n=5).refusals["flat"]
    with pytest.raises(MetricError, match="While scoring broken") as caught:
        bench.compare({"fine": Blend, "broken": (Blend, {"noise": float("nan")})}, max_eval_n=5)
    assert caught.value.partial.results == {"fine": bench.evaluate(Blend, max_eval_n=5)}


def test_baselines_need_not_be_cached(digits, tmp_path):
    bench = digits("class_detection")
    bench.evaluate(Blend, max_eval_n=10, cache_dir=tmp_path)
    found = bench.compare(
        {"random": Blend}, max_eval_n=10, cache_dir=tmp_path, use_cached_expl=True
    )
    assert found.results["random"].cached
    assert not found.results["random_baseline"].cached


def test_tune_chooses_on_the_tune_split_and_runs_only_the_winner_on_test(digits):
    bench, seen = digits("class_detection"), []

    class Logged(Blend):
        def explain(self, test_data, targets):
            seen.append((self.noise, len(targets)))
            return super().explain(test_data, targets)

    result = bench.tune(Logged, {"noise": [1e4, -1, 0.01, 1e3]}, batch_size=1000)
    n_tune, n_test = len(bench.queries(split="tune")), len(bench.queries())
    assert seen == [(1e4, n_tune), (0.01, n_tune), (1e3, n_tune), (0.01, n_test)]
    assert (result.split, result.expl_kwargs, result["score"]) == ("test", {"noise": 0.01}, 1)
    assert result.trials[1] == {"expl_kwargs": {"noise": -1}, "refusal": "noise is negative"}
    assert BenchmarkResult.from_dict(result.to_dict()).trials == result.trials
    with pytest.raises(ExplainerError, match="noise is negative"):
        bench.tune(Blend, [{"noise": -1}])


@pytest.mark.parametrize(
    "call",
    [
        lambda bench: bench.compare({}),
        lambda bench: bench.compare([Blend]),
        lambda bench: bench.compare({"a": (Blend, {}, 3)}),
        lambda bench: bench.compare({"a": Blend}, repeat=2),
        lambda bench: bench.tune(Blend, {}),
        lambda bench: bench.tune(Blend, {"noise": 1}),
        lambda bench: bench.tune(Blend, {"noise": []}),
        lambda bench: bench.tune(Blend, {"noise": [1]}, split="test"),
    ],
)
def test_bad_arguments_are_config_errors(digits, call):
    with pytest.raises(ConfigError):
        call(digits("class_detection"))


def test_tuning_fits_the_curvature_once_for_all_dampings(digits, monkeypatch):
    class Doubled(EKFAC):
        def __init__(self, damping, **arguments):
            super().__init__(damping=2 * damping, **arguments)

    bench, fits, fit = digits("class_detection"), [], KroneckerFit.fit
    monkeypatch.setattr(KroneckerFit, "fit", lambda *given: fits.append(1) or fit(*given))
    shared = bench.tune(EKFAC, {"damping": [0.02, 20], "temperature": [1, 3]}, max_eval_n=40)
    assert len(fits) == 2 + 1  # The last is for the test split.
    apart = bench.tune(Doubled, {"damping": [0.01, 10], "temperature": [1, 3]}, max_eval_n=40)
    assert len(fits) == 3 + 4 + 1
    assert [x["score"] for x in shared.trials] == [x["score"] for x in apart.trials]
    assert len({x["score"] for x in shared.trials}) > 1


def test_repeats_random_weights_and_temperatures_each_get_an_index_of_their_own(digits, tmp_path):
    given, few = {"index": tmp_path, "rank": 4}, {"max_eval_n": 5}
    bench = digits("class_detection")
    tuned = bench.tune(LoGra, {"temperature": [1, 3], "damping": [0.1, 1]}, given, **few)
    assert all("score" in trial for trial in tuned.trials)
    assert len(list(tmp_path.iterdir())) == 2
    for each, more in ((bench, {"repeats": 2}), (digits("model_randomization"), {})):
        stored, anew = (each.evaluate(LoGra, x, **few, **more) for x in (given, {"rank": 4}))
        assert stored["score"] == anew["score"]
