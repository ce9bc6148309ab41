import csv
import io
import json
import time

import pytest
import torch
import yaml
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub.benchmarks import SuiteComparison, compare_suite
from tdahub.cli import app
from tdahub.config.builtin import builtin_suites, expand_suites
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.explainers import GradCos, GradDot, Random, SameLabel

METHODS = {"dot": GradDot, "chance": Random}
QUICK = {"baselines": False, "max_eval_n": 30}


def test_a_suite_stands_for_its_benchmarks_wherever_several_are_taken():
    members = builtin_suites()["digits_core"]
    assert expand_suites([members[1], "digits_core", "mine"])[:2] == members[1::-1]
    assert len(expand_suites([members[1], "digits_core", "mine"])) == len(members) + 1
    with pytest.raises(ConfigError, match="digits_core is a suite"):
        Benchmark.load_pretrained("digits_core")


def test_card_seeds_are_the_same_card_built_under_the_next_seeds(make_card, tmp_path):
    builds = [Benchmark.train(make_card(id=f"s{seed}", seed=seed)) for seed in (7, 8, 9)]
    own = [bench.evaluate(GradDot, max_eval_n=30)["score"] for bench in builds]
    suite = compare_suite(builds[0], METHODS, card_seeds=3, **QUICK)
    assert [each.results["dot"]["score"] for each in suite.comparisons["s7"]] == own
    mean, low, high = suite.score("s7", "dot")
    assert low < mean == pytest.approx(sum(own) / 3)
    assert compare_suite([builds], METHODS, **QUICK).score("s7", "dot") == (mean, low, high)
    gap = suite.difference("s7", "dot", "chance")
    assert gap[0] == pytest.approx(mean - suite.score("s7", "chance")[0])
    assert suite.ranks == {"s7": {"dot": 1, "chance": 2}}
    assert "include the spread between seeds" in suite.table("latex")
    suite.to_json(tmp_path / "suite.json")
    assert SuiteComparison.from_json(tmp_path / "suite.json").table() == suite.table()
    with pytest.raises(MetricError, match="no key"):
        suite.score("s7", "dot", "scor")


def test_a_trained_module_is_no_start_for_another_seed(make_card):
    built = Benchmark.train(make_card())
    loaded = Benchmark.load_pretrained(built.path, model=built.model)
    with pytest.raises(ConfigError, match="must make a new, untrained module"):
        compare_suite(loaded, METHODS, card_seeds=2)


def test_only_other_seeds_of_one_card_are_pooled(make_card, digits):
    bench = Benchmark.train(make_card())
    for column in ([bench, bench], [bench, digits("class_detection")]):
        with pytest.raises(ConfigError, match="each under another seed"):
            compare_suite([column], METHODS)


def test_an_explainer_that_one_seed_refuses_has_no_pooled_score(make_card):
    class Once(SameLabel):
        made = 0

        def explain(self, test_data, targets):
            Once.made += 1
            if Once.made > 1:
                raise ExplainerError("It diverged.")
            return super().explain(test_data, targets)

    bench = Benchmark.train(make_card())
    suite = compare_suite(bench, {"once": Once, "dot": GradDot}, card_seeds=2, cost=False, **QUICK)
    assert suite.ranks == {"small": {"dot": 1}}
    assert "refused: It diverged." in suite.table()


def test_a_card_of_local_files_gets_further_seeds_from_its_file(tmp_path):
    rows = [f"{x:.3f},{y:.3f},{int(x > y)}" for x, y in torch.rand(80, 2).tolist()]
    for name, part in (("train", rows[:50]), ("eval", rows[50:])):
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,y,label", *part]))
    card = {
        "id": "mine",
        "task": "class_detection",
        "model": {"name": "linear", "args": {"in_features": 2, "num_outputs": 2}},
        "training": {"epochs": 2},
        "bench_save_dir": str(tmp_path),
    } | {f"{name}_dataset": {"source": f"./{name}.csv"} for name in ("train", "eval")}
    (path := tmp_path / "card.yaml").write_text(yaml.safe_dump(card))
    with pytest.raises(ConfigError, match="give its card's file"):
        compare_suite(Benchmark.train(path).path, METHODS, card_seeds=2)
    assert len(compare_suite(path, METHODS, card_seeds=2, **QUICK).comparisons[str(path)]) == 2


@pytest.mark.parametrize("trains", ["at the start", "at the first call", "at each call"])
def test_cost_is_split_after_a_warm_up_that_changes_no_score_or_count(digits, monkeypatch, trains):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class Lazy(GradCos):
        def __init__(self, model, train_dataset, trainer):
            super().__init__(model, train_dataset)
            self.trainer, self.fitted = trainer, False
            trainer.models_trained += 2 * (trains == "at the start")

        def explain(self, test_data, targets):
            now = trains == "at each call" or (trains == "at the first call" and not self.fitted)
            self.trainer.models_trained += 2 * now
            clock[0] += 100 * (not self.fitted) + len(targets)
            self.fitted = True
            return super().explain(test_data, targets)

    benches = [digits("class_detection"), digits("shortcut_detection")]
    suite = compare_suite(benches, {"lazy": Lazy}, **QUICK)
    result = suite.comparisons["digits_class_detection"][0].results["lazy"]
    assert (result.setup_seconds, result.seconds_per_query, result.models_trained) == (101, 1, 2)
    assert result["score"] == benches[0].evaluate(GradCos, max_eval_n=30)["score"]
    assert "| 101 | 1 | 2 |" in suite.table()
    row = next(csv.DictReader(io.StringIO(suite.table("csv"))))
    assert (row["setup_seconds"], row["models_trained"], row["card_seeds"]) == ("101.0", "2", "1")


def test_the_command_line_tunes_and_pools(make_card):
    bench = Benchmark.train(make_card())
    command = ["evaluate", str(bench.path), "-e", "ekfac", "--set", "ekfac.damping=1", "--tune"]
    command += ["--card-seeds", "2", "--max-eval-n", "10", "--json"]
    found = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert list(found["scores"][str(bench.path)]) == ["ekfac", "ekfac tuned"]
    for seed in found["comparisons"][str(bench.path)]:
        trials = seed["results"]["ekfac tuned"]["trials"]
        assert [trial["expl_kwargs"]["temperature"] for trial in trials] == [1, 3, 10, 30]
