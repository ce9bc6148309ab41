import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tdahub.cli import app
from tdahub.errors import CacheError, ConfigError, ExplainerError
from tdahub.explainers import GradDot, Random
from tdahub.metrics import TaskType


class Chatty(Random):
    def explain(self, test_data, targets):
        print("thinking")
        return super().explain(test_data, targets)


class Refuses(Random):
    def explain(self, test_data, targets):
        raise ExplainerError("It needs text.")


REFUSES = f"no={__name__}:Refuses"


@pytest.fixture
def run(digits):
    def invoke(*arguments, tasks=("class_detection",)):
        ids = [str(digits(task).path) for task in tasks]
        command = ["evaluate", *ids, "--max-eval-n", "20", *map(str, arguments)]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


def test_json_is_the_librarys_result_under_the_same_options(run, digits):
    flags = "--eval-seed 3 --split tune --repeats 3 --reducer max --seed 5 --batch-size 7"
    found = json.loads(
        run("-e", "random", "--json", "--metric", "top_k_cardinality", *flags.split())
    )
    options = {"split": "tune", "repeats": 3, "reducer": "max", "seed": 5}
    expected = digits("class_detection").evaluate(
        Random, None, 7, 20, 3, metrics=["top_k_cardinality"], **options
    )
    assert list(found) == ["random"]
    assert found["random"] | {"seconds": 0} == expected.to_dict() | {"seconds": 0}


def test_json_stays_one_object_with_refusals_and_an_explainer_that_prints(run):
    found = json.loads(run("-e", REFUSES, "-e", f"chatty={__name__}:Chatty", "--json"))
    assert list(found) == ["no", "chatty"]
    assert found["no"] == {"refusal": "It needs text."}


def test_json_on_several_benchmarks_is_keyed_by_id(run, digits):
    tasks = ["class_detection", "top_k_cardinality"]
    found = json.loads(run("-e", "random", "--json", "--baselines", tasks=tasks))
    assert list(found) == [str(digits(task).path) for task in tasks]
    assert [results["same_label"]["task"] for results in found.values()] == tasks


def test_the_table_has_the_baselines_the_settings_and_the_reason_for_a_refusal(run):
    arguments = ["-e", "similarity", "--set", "similarity.batch_size=50", "-e", REFUSES]
    text = run(*arguments)
    assert all(part in text for part in ("same_label †", "refused: It needs text.", "size=50"))
    assert "†" not in run(*arguments, "--no-baselines")


def test_nothing_but_refusals_is_a_failure_whatever_the_baselines_score(run):
    with pytest.raises(ExplainerError, match="no refused: It needs text."):
        run("-e", REFUSES)


def test_all_eight_tasks_fit_100_columns_with_the_ranked_ones_in_one_table(run, digits):
    tasks = list(TaskType)[:8]
    lines = run("-e", "grad_dot", tasks=tasks).splitlines()
    first, second = [line.split()[1:] for line in lines if line.startswith("explainer")]
    ranked = ["class", "subclass", "mislabel", "shortcut", "mixed", "LDS"]
    assert first[:8] == ["mean", "place", *ranked]
    assert first[8:] + second == ["top-k*", "rand.*"]
    assert max(map(len, lines)) <= 100
    row = [cell for line in lines if line.startswith("grad_dot") for cell in line.split()[1:]]
    expected = [digits(task).evaluate(GradDot, max_eval_n=20)["score"] for task in tasks]
    assert [float(cell) for cell in row[1:] if cell[0] != "#"] == pytest.approx(expected, abs=6e-4)
    assert sum(cell[0] == "#" for cell in row) == 6


@pytest.mark.parametrize(
    ("form", "start"), [("markdown", "| explainer |"), ("latex", "\\begin{"), ("csv", "explainer,")]
)
def test_the_table_comes_in_other_formats(run, form, start):
    tasks = ["class_detection", "top_k_cardinality"]
    assert run("-e", "random", "--format", form, tasks=tasks).startswith(start)


def test_cached_reads_what_cache_dir_kept_and_never_computes(run, tmp_path):
    arguments = ["-e", "grad_dot", "--cache-dir", tmp_path]
    with pytest.raises(CacheError):
        run(*arguments, "--cached")
    first = json.loads(run(*arguments, "--json"))["grad_dot"]
    again = json.loads(run(*arguments, "--json", "--cached"))["grad_dot"]
    assert (again["score"], again["cached"]) == (first["score"], True)


def test_flags_that_cannot_work_are_refused_at_once(run, tmp_path):
    with pytest.raises(ConfigError, match="is a folder"):
        run("-e", "random", "--report", tmp_path)
    with pytest.raises(ConfigError, match="not both"):
        run("-e", "random", "--json", "--format", "csv")


PLUGIN = """
from tdahub.metrics import QueryMetric, register_metric

@register_metric("class_detection")
class RelevantShare(QueryMetric):
    name = "relevant_share"

    def compute(self, prediction, ground_truth):
        return {"relevant_share": ground_truth.relevant.double().mean(1)}
"""
USER = """
import sys
from tdahub import Benchmark
from tdahub.cli import main
from tdahub.explainers import Random

print(Benchmark.load_pretrained(sys.argv[2]).evaluate(Random)["relevant_share"])
main()
"""


def test_another_packages_metric_is_in_python_results_json_and_the_report(digits, tmp_path):
    # A package as an installer leaves it. Nothing imports it but its entry point.
    info = tmp_path / "acme_metrics-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-metrics\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tdahub.metrics]\nacme = acme_metrics\n")
    (tmp_path / "acme_metrics.py").write_text(PLUGIN)
    bench, report = digits("class_detection"), tmp_path / "report.html"
    arguments = ["evaluate", bench.path, "-e", "random", "--json", "--report", report]
    done = subprocess.run(
        [sys.executable, "-c", USER, *arguments],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    in_python, printed = map(json.loads, done.stdout.splitlines())
    expected = float(
        (bench.queries().labels[:, None] == bench.train_dataset.labels).double().mean()
    )
    assert [in_python, printed["random"]["relevant_share"]] == pytest.approx([expected] * 2)
    page = report.read_text(encoding="utf-8")
    assert '<th scope="col">relevant_share</th>' in page
    assert f'"relevant_share"><span>{expected:.3f}</span> <small>' in page


class Broken(Random):
    def explain(self, test_data, targets):
        return super().explain(test_data, targets) / 0


def test_a_broken_explainer_fails_the_command_and_the_finished_results_go_to_stderr(digits):
    command = ["evaluate", str(digits("class_detection").path), "-e", "same_label"]
    result = CliRunner().invoke(app, [*command, "-e", f"broken={__name__}:Broken"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "While scoring broken" in str(result.exception)
    assert all(text in result.stderr for text in ("same_label", "1.000"))
