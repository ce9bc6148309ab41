"""Results that are stored with a bundle, and new methods that are ranked among them."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub.benchmarks import BenchmarkResult, Comparison, compare_suite
from tdahub.benchmarks.suites import recompute, stored_suite
from tdahub.cli import app
from tdahub.errors import ConfigError, IntegrityError, MetricError
from tdahub.explainers import GradCos, GradDot, Similarity

TASKS = {
    "linear_datamodeling": {"subsets": 20, "seeds": 2},
    "leave_one_out": {"rows": 20},
    "counterfactual_removal": {"k": [5], "seeds": 2},
}


def build(task, folder, **changes):
    card = {
        "id": "small",
        "task": task,
        "task_args": TASKS[task],
        "model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 10}},
        "training": {"optimizer": "sgd", "lr": 0.5, "epochs": 3},
        "train_dataset": {"source": "builtin:digits", "split": "train", "limit": 100},
        "eval_dataset": {"source": "builtin:digits", "split": "test", "limit": 60},
        "bench_save_dir": str(folder),
    }
    return Benchmark.train(card | changes, workers=1)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    bench = build("linear_datamodeling", tmp_path_factory.mktemp("filled"))
    methods = {"dot": GradDot, "hot": (GradDot, {"temperature": 5})}
    bench.save_results(bench.compare(methods, max_eval_n=30, eval_seed=3))
    return bench


@pytest.fixture
def copy(filled, tmp_path):
    return Benchmark.load_pretrained(shutil.copytree(filled.path, tmp_path / "small"))


@pytest.mark.parametrize("task", TASKS)
def test_a_gap_to_a_stored_result_is_the_gap_to_a_live_one(task, tmp_path):
    bench = build(task, tmp_path)
    bench.save_results(bench.compare({"dot": GradDot}, max_eval_n=24, baselines=False))
    again = Benchmark.load_pretrained(bench.path, workers=1)
    assert again.fingerprint == bench.fingerprint
    for fewer, tolerance in [({}, 1e-7), ({"max_eval_n": 13}, 3e-4)]:
        methods = {"cos": GradCos, "dot": GradDot}
        both = again.compare(methods, with_results=True, baselines=False, **fewer)
        live, held = both.results["dot"], both.results["dot (stored)"]
        assert live.n_queries == fewer.get("max_eval_n", 24)
        assert dict(held) == pytest.approx(dict(live), abs=1e-6)
        assert held.ci["score"] == pytest.approx(live.ci["score"], abs=tolerance)
        expected = both.difference("cos", "dot")
        assert both.difference("cos", "dot (stored)") == pytest.approx(expected, abs=tolerance)


def test_a_stored_result_names_its_arguments_version_and_hardware(copy):
    hot = copy.results()["hot"]
    assert hot.expl_kwargs == {"temperature": 5}
    assert hot.stored
    assert hot.tdahub_version
    assert "thread" in hot.hardware


def test_a_new_method_gets_the_stored_queries_and_the_stored_baselines(copy):
    table = copy.compare({"mine": Similarity}, with_results=True)
    assert table.results["mine"].query_ids == copy.queries(30, 3).ids.tolist()
    assert table.ranks.keys() == {"mine", *copy.results()}
    assert "random" in table.baselines
    assert all(table.results[name].stored for name in table.baselines if name in table.results)


@pytest.mark.parametrize(
    "other", [{"max_eval_n": 31}, {"max_eval_n": None}, {"eval_seed": 42}, {"split": "tune"}]
)
def test_other_queries_are_refused(copy, other):
    with pytest.raises(ConfigError, match="stored for 30 test queries, drawn with eval_seed=3"):
        copy.compare({"mine": GradCos}, with_results=True, **other)


def test_a_file_from_another_program_is_ranked_among_the_stored_results(copy, tmp_path):
    queries = copy.queries(None)  # more than are stored, and in another order
    scores = GradDot(copy.model, copy.train_dataset).explain(queries.inputs, queries.targets)
    np.savez(file := tmp_path / "mine.npz", attributions=scores, query_ids=queries.ids)
    command = ["score", str(copy.path), str(file), "--with-results", "--json"]
    found = json.loads(CliRunner().invoke(app, command).stdout)
    assert found["results"]["mine"]["score"] == pytest.approx(copy.results()["dot"]["score"])
    assert found["ranks"].keys() == {"mine", *copy.results()}


def test_a_new_method_is_pointed_out_among_stored_ones_only(copy):
    table = copy.compare({"mine": GradCos}, with_results=True)
    assert set(re.findall(r"(\w+) ←", str(table))) == {"mine"}
    assert re.findall(r'class="new"><th scope="row">(\w+)', table.table("html")) == ["mine"]
    assert "←" not in str(Comparison(copy.results()))


def test_other_card_seeds_and_a_benchmark_without_results_are_refused(copy, tmp_path):
    with pytest.raises(ConfigError, match="card_seeds"):
        compare_suite(copy, {"mine": GradCos}, with_results=True, card_seeds=2)
    with pytest.raises(ConfigError, match="no stored results"):
        compare_suite(build("leave_one_out", tmp_path / "new"), {"a": GradCos}, with_results=True)


def test_times_of_different_machines_are_never_in_one_table(copy):
    def seconds(comparison):
        return {name for name in comparison.results if comparison._standings.cost(name, "seconds")}

    assert seconds(copy.compare({"mine": GradCos}, with_results=True)) == {"mine"}
    held = copy.results()
    assert seconds(Comparison(held)) == held.keys()
    assert seconds(Comparison({"a": held["dot"], "b": replace(held["hot"], hardware="GPU")})) == {
        "a"
    }


def test_a_stored_method_that_one_benchmark_lacks_gets_no_mean_place(copy, tmp_path):
    other = build("leave_one_out", tmp_path / "other", id="other")
    other.save_results(other.compare({"dot": GradDot}, baselines=False))
    suite = compare_suite([copy, other], {"mine": GradCos}, with_results=True, baselines=False)
    assert suite.overall.keys() == {"mine", "dot"}
    assert "hot" in str(suite)


def test_saving_adds_and_replaces_and_leaves_no_file_behind(copy):
    before = copy.results()
    copy.save_results(copy.compare({"dot": GradCos, "new": Similarity}, with_results=True))
    after = Benchmark.load_pretrained(copy.path).results()
    assert after.keys() == {"new", *before}
    assert after["dot"].explainer.endswith("GradCos")
    assert after["hot"].to_dict() == before["hot"].to_dict()
    assert len(list((copy.path / "results").iterdir())) == len(after)


def test_results_of_other_queries_or_another_build_are_not_saved(copy, tmp_path):
    before = (copy.path / "manifest.json").read_bytes()
    other = build("linear_datamodeling", tmp_path / "other", seed=1)
    for bench, options, cause in [
        (copy, {"max_eval_n": 20, "eval_seed": 3}, "share their queries"),
        (copy, {"split": "tune"}, "own test split"),
        (other, {"max_eval_n": 30, "eval_seed": 3}, "own test split"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            copy.save_results(bench.compare({"new": GradCos}, baselines=False, **options))
    assert (copy.path / "manifest.json").read_bytes() == before


def test_a_changed_result_is_noticed(copy):
    file = json.loads((copy.path / "results.json").read_text())["methods"]["dot"]["file"]
    (copy.path / file).write_bytes(b"changed")
    with pytest.raises(IntegrityError, match="damaged"):
        stored_suite([copy.path])


def test_a_result_from_json_is_stored_but_cannot_be_cut(copy):
    plain = BenchmarkResult.from_dict(copy.evaluate(GradCos, max_eval_n=30, eval_seed=3).to_dict())
    copy.save_results(Comparison({"plain": plain}))
    assert copy.results()["plain"]["score"] == plain["score"]
    with pytest.raises(MetricError, match="only in total"):
        stored_suite([copy.path], 10)


def test_a_built_in_method_is_recomputed_and_no_other_code_is_imported(copy):
    ((both,),) = recompute([copy.path], "hot").comparisons.values()
    assert both.results["hot again"]["score"] == pytest.approx(both.results["hot"]["score"])
    foreign = replace(both.results["hot again"], explainer="their_module.GradDot")
    copy.save_results(Comparison({"theirs": foreign}))
    with pytest.raises(ConfigError, match="its author's code"):
        recompute([copy.path], "theirs")
