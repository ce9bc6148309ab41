import csv
import json
import pickle
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import average_precision_score

from tdahub import BenchmarkResult
from tdahub.config.builtin import builtin_cards
from tdahub.errors import ConfigError, IntegrityError, MetricError
from tdahub.explainers import Influence, InputSimilarity, Random, SameLabel
from tdahub.gradients.caveats import caveat
from tdahub.metrics import (
    QueryMetric,
    TaskType,
    TopKDistinctShare,
    register_metric,
    unregister_metric,
)
from tests.metrics.own_registry import own_registry  # noqa: F401

DIGITS_TASKS = [task for task in TaskType if f"digits_{task}" in builtin_cards()]


class Corner(QueryMetric):
    name = "corner"

    def compute(self, prediction, ground_truth):
        return {"corner": prediction[:, 0]}


def attributions(bench, queries=40):
    passes = (2,) if bench.task == "model_randomization" else ()
    shape = (*passes, len(bench.queries(queries)), len(bench.train_dataset))
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def without_time(result):
    return {**result.to_dict(), "seconds": None}


@pytest.mark.parametrize("task", DIGITS_TASKS)
class TestEveryTask:
    @pytest.fixture
    def digits(self, digits):
        """Two tasks retrain for every score, and have a card on which that is quick."""
        quick = {"counterfactual_removal": "removal_6", "data_selection": "selection_50"}
        return lambda task: digits(quick.get(task, task))

    def test_the_batch_size_changes_no_digit_of_a_result(self, digits, task):
        first, second = (digits(task).evaluate(Random, None, size, 300) for size in (7, 1000))
        assert without_time(first) == without_time(second)
        if task != "top_k_cardinality":
            assert first.ci["score"][0] < first["score"] < first.ci["score"][1]

    def test_files_and_shuffled_rows_score_as_the_tensor_does(self, digits, task, tmp_path):
        bench = digits(task)
        rows, ids = attributions(bench, 300), bench.queries(300).ids
        expected = without_time(bench.score(rows, 300))
        order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
        content = {"attributions": rows[..., order, :], "query_ids": ids[order]}
        save_file(content, tmp_path / "a.safetensors")
        np.savez(tmp_path / "a.npz", **content)
        assert without_time(bench.score(max_eval_n=300, **content)) == expected
        for name in ("a.safetensors", "a.npz"):
            assert without_time(bench.score(tmp_path / name, 300)) == expected

    def test_json_and_pickle_keep_everything(self, digits, task, tmp_path):
        result = digits(task).evaluate(Random, max_eval_n=20, repeats=2, reducer="max")
        result.to_json(tmp_path / "r.json")
        assert BenchmarkResult.from_json(tmp_path / "r.json").to_dict() == result.to_dict()
        assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_each_query_is_scored_against_its_own_truth(digits):
    bench = digits("class_detection")
    rows, queries = attributions(bench, None), bench.queries(None)
    result = bench.score(rows, None, metrics=["average_precision"])
    relevant = bench.train_dataset.labels == queries.labels[:, None]
    assert result.per_query["score"].tolist() == relevant[range(len(rows)), rows.argmax(1)].tolist()
    expected = list(map(average_precision_score, relevant[::40], rows[::40]))
    assert result.per_query["average_precision"][::40].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("split", ["test", "tune"])
def test_every_metric_sees_only_its_splits_rows_in_mislabeling(digits, split):
    bench = digits("mislabeling_detection")
    rows, truth = attributions(bench), bench.ground_truth(bench.queries(split=split))
    result = bench.score(rows, split=split, metrics=["average_precision", Corner])
    flipped, suspicion = truth.relevant[0, truth.scored], rows[0, truth.scored]
    assert result["average_precision"] == pytest.approx(average_precision_score(flipped, suspicion))
    assert result["corner"] == suspicion[0]


def test_a_metric_named_as_a_column_gets_its_own_column_in_csv(digits):
    class Seconds(QueryMetric):
        def compute(self, prediction, ground_truth):
            return {"seconds": torch.full([len(prediction)], -7)}

    comparison = digits("class_detection").compare({"a": Random}, metrics=Seconds, max_eval_n=5)
    row = next(csv.DictReader(comparison.to_csv().splitlines()))
    assert float(row["metric_seconds"]) == -7 < 0 < float(row["seconds"])
    assert BenchmarkResult.from_dict(comparison.results["a"].to_dict())["seconds"] == -7


def test_repeats_run_under_their_own_seeds_and_score_stays_the_mean(digits):
    bench = digits("class_detection")
    each = torch.stack([bench.evaluate(Random, seed=s).per_query["score"] for s in (5, 6, 7)])
    result = bench.evaluate(Random, repeats=3, reducer="max", seed=5)
    assert result["score"] == pytest.approx(each.mean().item())
    assert result.per_query["score_max"].tolist() == each.amax(0).tolist()
    assert result["score_max"] > 2 * result["score"]


@pytest.mark.parametrize("task", ["mislabeling_detection", "linear_datamodeling"])
def test_agreeing_repeats_leave_the_interval_as_it_is(digits, task):
    once, thrice = (digits(task).evaluate(InputSimilarity, repeats=n) for n in (1, 3))
    assert (dict(once), once.ci) == (dict(thrice), thrice.ci)


def test_blocks_are_let_go_as_they_are_scored(digits, monkeypatch):
    monkeypatch.setattr("tdahub.metrics.blocks._BLOCK_ROWS", 10)
    blocks, alive = [], []

    class Watch(QueryMetric):
        def compute(self, prediction, ground_truth):
            alive.append(sum(ref() is not None for ref in blocks))
            return {"watch": torch.zeros(len(prediction))}

    def watched(*args, **kwargs):
        for _ in range(40):
            block = torch.rand(10, 1200)
            blocks.append(weakref.ref(block.untyped_storage()))
            yield block

    monkeypatch.setattr("tdahub.benchmarks.explain.attribution.Attribution.blocks", watched)
    digits("class_detection").evaluate(Random, max_eval_n=400, metrics=[Watch])
    assert len(alive) == 40
    assert max(alive) <= 2


def test_other_metrics_add_keys_and_without_the_official_one_there_is_no_score(digits):
    bench = digits("top_k_cardinality")
    plain = bench.evaluate(InputSimilarity)
    register_metric(bench.task)(Corner)
    result = bench.evaluate(InputSimilarity, metrics=[TopKDistinctShare(k=50)])
    assert list(result) == ["score", "corner", "top_k_cardinality"]
    assert result["top_k_cardinality"] < result["score"] == plain["score"]
    assert (result.ci["score"], list(result.per_query)) == (None, ["corner"])
    unregister_metric(bench.task, "top_k_cardinality")
    assert list(bench.evaluate(InputSimilarity)) == ["corner"]


def test_a_result_records_its_origin_and_no_local_path_or_secret(digits, tmp_path):
    class Mine(SameLabel):
        def __init__(self, model, train_dataset, **anything):
            super().__init__(model, train_dataset)

    bench = digits("class_detection")
    arguments = {"cache_dir": "x", "a": [tmp_path, str(tmp_path)], "b": torch.ones(1), "c": "a/b"}
    arguments |= {"client": {"api_key": "abc"}, "login": "hf_abc"}
    result = bench.evaluate(Mine, arguments, max_eval_n=9, split="tune")
    saved = json.loads(result.to_json())
    assert saved["expl_kwargs"] == {
        "a": ["<path>", "<path>"],
        "b": "<Tensor>",
        "c": "a/b",
        "client": {"api_key": "<secret>"},
        "login": "<secret>",
    }
    assert saved["query_ids"] == bench.queries(9, split="tune").ids.tolist()
    assert (saved["fingerprint"], saved["commit"], saved["score"]) == (bench.fingerprint, None, 1)
    assert str(bench.path.parent) not in result.to_json()


def test_by_and_worst_follow_the_per_query_scores(digits):
    bench = digits("class_detection")
    queries = bench.queries()
    rows = bench.ground_truth(queries).relevant * torch.where(queries.labels == 3, -1, 1)[:, None]
    result = bench.score(rows)
    groups = result.by("label")
    assert {label: group["score"] for label, group in groups.items()} == {
        label: float(label != 3) for label in range(10)
    }
    assert groups[3].query_ids == queries.ids[queries.labels == 3].tolist()
    assert groups[3].ci["score"][1] > 0
    assert [row["query_id"] for row in result.worst(5)] == sorted(groups[3].query_ids)[:5]
    with pytest.raises(MetricError, match="Did you mean 'label'"):
        result.by("labels")
    for task in ("top_k_cardinality", "mislabeling_detection"):
        with pytest.raises(MetricError, match=task):
            digits(task).evaluate(Random).worst(3)


def test_rows_beyond_the_queries_are_left_out_with_a_notice(digits, capsys):
    bench = digits("class_detection")
    rows = attributions(bench)
    found = bench.score(rows, 10, query_ids=bench.queries(40).ids.tolist())
    assert without_time(found) == without_time(bench.score(rows[:10], 10))
    assert "of the 40 rows" in capsys.readouterr().err


def test_self_influence_may_be_a_vector(digits, tmp_path):
    bench = digits("mislabeling_detection")
    rows = attributions(bench)
    np.savez_compressed(tmp_path / "a.npz", attributions=rows[0], query_ids=[0])
    assert bench.score(tmp_path / "a.npz") == bench.score(rows[0]) == bench.score(rows)


def test_bad_attributions_are_refused_with_the_reason(digits, tmp_path):
    bench = digits("class_detection")
    rows, ids = attributions(bench), bench.queries(40).ids
    holed = rows.clone()
    holed[33, 2] = torch.nan
    np.savez(tmp_path / "misspelt.npz", attributions=rows, ids=ids)
    np.savez(tmp_path / "objects.npz", attributions=rows.numpy().astype(object), query_ids=ids)
    np.savez(tmp_path / "good.npz", attributions=rows, query_ids=ids)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "good.npz").read_bytes()[:-99])
    (tmp_path / "text.safetensors").write_text("hello")
    for given, query_ids, message in [
        (holed, None, f"example 2 for query {ids[33]} is nan"),
        (rows.T, None, r"\[40, 1200\].*\[1200, 40\]"),
        (rows[:30], None, r"\[40, 1200\].*\[30, 1200\]"),
        (rows[:30], ids[:30], f"10 of the 40 queries, such as query {ids[30]}"),
        (rows, ids[:20].repeat(2), "twice"),
        (rows, ids + 0.5, "whole numbers"),
        (None, None, "shape"),
        (tmp_path / "good.npz", ids.flip(0), "differ from those in the file"),
        (tmp_path / "misspelt.npz", None, "holds attributions, ids"),
        (tmp_path / "objects.npz", None, "Python objects"),
        (tmp_path / "cut.npz", None, "Cannot read"),
        (tmp_path / "text.safetensors", None, "Cannot read"),
        (tmp_path / "absent.safetensors", None, "Cannot read"),
        (tmp_path / "a.pkl", None, r"must be a \.safetensors"),
    ]:
        with pytest.raises(MetricError, match=message):
            bench.score(given, 40, query_ids=query_ids)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"repeats": 0}, ConfigError),
        ({"seed": 0.5}, ConfigError),
        ({"expl_kwargs": 32}, ConfigError),
        ({"reducer": "best"}, MetricError),
        ({"reducer": sorted}, MetricError),
        ({"metrics": ["nothing"]}, MetricError),
        ({"metrics": ["rank_agreement"]}, MetricError),
    ],
)
def test_bad_options_are_refused_before_the_explainer_is_made(digits, options, error):
    with pytest.raises(error):
        digits("class_detection").evaluate(lambda **_: pytest.fail("it was made"), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"format_version": None}, "no format_version"),
        ({"query_ids": [1]}, "one entry for each"),
        ({"values": {"score": float("nan")}}, "finite"),
        ({"fingerprint": None}, "fingerprint"),
    ],
)
def test_a_damaged_result_file_is_refused(digits, tmp_path, change, message):
    saved = digits("class_detection").evaluate(Random, max_eval_n=5).to_dict()
    (tmp_path / "r.json").write_text(json.dumps(saved | change))
    with pytest.raises(IntegrityError, match=message):
        BenchmarkResult.from_json(tmp_path / "r.json")


def test_a_doubt_about_the_warm_up_alone_is_dropped(digits):
    class Shy(Random):
        def explain(self, test_data, targets):
            if len(targets) == 1:
                caveat("One query is too few.", "Give more.")
            return super().explain(test_data, targets)

    found = digits("class_detection").compare(
        {"shy": Shy}, max_eval_n=5, baselines=False, cost=True
    )
    assert found.results["shy"].setup_seconds
    assert found.results["shy"].caveats == []


def test_an_explainers_doubt_stays_with_its_result_and_shows_in_the_table(digits):
    methods = {"cg": (Influence, {"solver": "cg", "max_iterations": 1}), "random": Random}
    with pytest.warns(UserWarning, match="Raise max_iterations"):
        found = digits("class_detection").compare(methods, max_eval_n=5, baselines=False)
    assert found.results["cg"].caveats[0].startswith("After 1 iterations, conjugate gradients")
    assert found.results["random"].caveats == []
    assert "‡ cg: After 1 iterations" in found.to_markdown()
