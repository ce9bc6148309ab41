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
    assert tuple(suite.plot("s7").axes[0].lines[0].get_xdata()) == (low, high)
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


def test_one_comparison_does_not_count_as_two_seeds(digits):
    once = digits("class_detection").compare(METHODS, **QUICK)
    with pytest.raises(MetricError, match="Only different builds"):
        SuiteComparison({"twice": [once, once]})


def test_the_cards_of_a_group_share_a_cache_under_each_seed(make_card, tmp_path):
    benches = [Benchmark.train(make_card(id=name, explanations_group="both")) for name in "ab"]
    options = {"card_seeds": 2, "cache_dir": tmp_path / "cache", **QUICK}
    first = compare_suite(benches, {"dot": GradDot}, **options)
    again = compare_suite(benches[1], {"dot": GradDot}, use_cached_expl=True, **options)
    assert again.score("b", "dot") == first.score("b", "dot")


def test_a_pooled_interval_stays_within_the_range_of_its_score(make_card):
    bench = Benchmark.train(make_card())
    suite = compare_suite(bench, {"label": SameLabel, "chance": Random}, card_seeds=2, **QUICK)
    mean, low, high = suite.score("small", "label")
    assert low < mean == high == 1
    assert suite.score("small", "chance")[1] >= 0
    assert suite.difference("small", "label", "chance")[2] <= 1


def test_a_failed_audit_of_any_seed_shows_and_so_does_a_missing_grid(make_card, capsys):
    builds = [Benchmark.train(make_card(id=f"s{seed}", seed=seed)) for seed in (1, 2)]
    builds[1].audit(["grad_dot"], max_eval_n=10, retrain=False, save=True)
    suite = compare_suite([builds], {"same": SameLabel}, tune=True, **QUICK)
    assert "FAILS its audit" in suite.table()
    assert "no tuned row: same." in capsys.readouterr().err


def test_given_checkpoints_have_no_other_seed(make_card):
    trained = Benchmark.train(make_card()).checkpoints
    adopted = Benchmark.train(make_card(id="adopted"), checkpoints=trained)
    with pytest.raises(ConfigError, match="gives no other model"):
        compare_suite(adopted, METHODS, card_seeds=2)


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


def test_builds_on_other_rows_or_with_another_model_are_not_pooled(tmp_path):
    def build(seed, shift=0.0, width=4):
        inputs = torch.linspace(0, 1, 120).view(40, 3) + shift
        rows = torch.utils.data.TensorDataset(inputs, torch.arange(40) % 2)
        card = {
            "id": f"s{seed}",
            "seed": seed,
            "task": "class_detection",
            "training": {"epochs": 1},
        }

        def model():
            return torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Linear(width, 2))

        card["bench_save_dir"] = tmp_path
        return Benchmark.train(card, model=model, train_dataset=rows, eval_dataset=rows)

    first = build(1)
    assert compare_suite([[first, build(2)]], METHODS, **QUICK).ranks["s1"]
    for other, part in ((build(3, shift=1), "the train rows"), (build(4, width=5), "the model")):
        with pytest.raises(ConfigError, match=part):
            compare_suite([[first, other]], METHODS, **QUICK)
        with pytest.raises(MetricError, match="same data and code"):
            SuiteComparison({"both": [each.compare(METHODS, **QUICK) for each in (first, other)]})
