import json
import os
import statistics
import subprocess
import sys

import numpy as np
import pytest
import torch

from tdahub.metrics import (
    MetricError,
    MetricResult,
    MetricSuite,
    QueryMetric,
    RelevanceTruth,
    StatefulMetric,
    TaskType,
    TopKDistinctShare,
    TopKPrecision,
    available_metrics,
    compute_metrics,
    register_metric,
    unregister_metric,
)
from tdahub.testing import assert_agreeing_repeats_change_nothing, run_metrics
from tests.metrics.own_registry import own_registry  # noqa: F401

TASK = TaskType.CLASS_DETECTION
ROWS = torch.tensor([[3.0, 2, 1], [1, 2, 3]])
TRUTH = RelevanceTruth(torch.tensor([[True, False, False]] * 2))


def query_metric(function, name="mine"):
    members = {"name": name, "compute": lambda self, rows, truth: function(rows, truth)}
    return type(name, (QueryMetric,), members)


First = query_metric(lambda rows, truth: {"first": rows[:, 0]}, "first")


class Spy(StatefulMetric):
    name = "spy"

    def __init__(self, default="y_gt", **options):
        self.default_call_type = default
        super().__init__(**options)
        self.add_state("seen", [])

    def update(self, inputs, ground_truths, predictions):
        self.seen.append(self.select(inputs, ground_truths, predictions))

    def compute(self):
        return MetricResult(self.name, {}, len(self.seen))


def test_a_metric_joins_its_task_until_it_is_unregistered():
    register_metric(TASK)(First)
    assert compute_metrics(TASK, ROWS, TRUTH) == {"score": 0.5, "first": 2}
    assert compute_metrics(TASK, ROWS, TRUTH, metrics=["first"]) == {"score": 0.5, "first": 2}
    assert compute_metrics("subclass_detection", ROWS, TRUTH) == {"score": 0.5}
    unregister_metric(TASK, "first")
    assert "first" not in available_metrics()
    with pytest.raises(MetricError, match="No metric 'first'"):
        unregister_metric(TASK, "first")


@pytest.mark.parametrize("register", [register_metric, register_metric(), register_metric(None)])
def test_a_metric_without_a_task_runs_only_when_named(register):
    register(First)
    assert compute_metrics(TASK, ROWS, TRUTH) == {"score": 0.5}
    assert compute_metrics(TASK, ROWS, TRUTH, metrics="first")["first"] == 2
    with pytest.raises(MetricError, match="Did you mean 'first'"):
        compute_metrics(TASK, ROWS, TRUTH, metrics=["frist"])


def test_nothing_stands_in_for_an_official_metric():
    impostor = query_metric(lambda rows, truth: {"top_k_precision": rows[:, 0]}, "top_k_precision")
    with pytest.raises(MetricError, match="kept for the official metric"):
        compute_metrics(TASK, ROWS, TRUTH, metrics=impostor)
    with pytest.raises(MetricError, match="is taken"):
        register_metric(TASK)(impostor)
    unregister_metric(None, "top_k_precision")
    with pytest.raises(MetricError, match="has no metric"):
        compute_metrics(TASK, ROWS, TRUTH)
    with pytest.raises(MetricError, match="cannot be replaced"):
        register_metric(TASK, official=True)(impostor)
    register_metric(TASK)(impostor)
    assert compute_metrics(TASK, ROWS, TRUTH) == {"top_k_precision": 2}
    unregister_metric(TASK, "top_k_precision")
    register_metric(TASK)(TopKPrecision)
    assert compute_metrics(TASK, ROWS, TRUTH) == {"score": 0.5}


@pytest.mark.parametrize("key", ["score", "score_max", "score_median", "noise_ceiling"])
def test_the_official_keys_are_kept_even_when_unused(key):
    with pytest.raises(MetricError, match="kept for"):
        compute_metrics(None, ROWS, metrics=query_metric(lambda rows, _: {key: rows[:, 0]}))


def test_a_task_of_ones_own_can_have_an_official_metric_and_any_truth():
    gap = query_metric(lambda rows, truth: {"gap": (rows - truth["ideal"]).abs().sum(1)}, "gap")
    register_metric("mine", official=True)(gap)
    assert compute_metrics("mine", ROWS.repeat(200, 1), {"ideal": ROWS[0]}) == {"score": 2}


def test_a_metric_that_writes_to_its_arguments_changes_no_other():
    def vandal(rows, truth):
        truth.relevant.fill_(True)
        return {"vandal": rows.zero_()[:, 0]}

    rows = ROWS.clone()
    found = compute_metrics(TASK, rows, TRUTH, metrics=[query_metric(vandal), First])
    assert found == {"score": 0.5, "vandal": 0, "first": 2}
    assert torch.equal(rows, ROWS)
    assert TRUTH.relevant.sum() == 2


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"first": [1, 2]}, "both return the key 'first'"),
        ({"a": ["x", "y"]}, "numeric"),
        ({"a": None}, "numeric"),
        ({"a": 1.0}, r"shape \[2\]"),
        ({"a": torch.ones(2, 1)}, r"shape \[2, 1\]"),
        ({"a": [1, float("nan")]}, "nan for query 1"),
        ({3: [1, 2]}, "names"),
        ({}, "at least one key"),
        (torch.ones(2), "must return a dict"),
    ],
)
def test_a_broken_output_is_an_error(output, message):
    with pytest.raises(MetricError, match=message):
        compute_metrics(TASK, ROWS, TRUTH, metrics=[First, query_metric(lambda *_: output)])


def test_keys_may_not_change_between_blocks():
    suite = MetricSuite(metrics=query_metric(lambda rows, _: {f"n{len(rows)}": rows[:, 0]}))
    suite.update(ROWS)
    with pytest.raises(MetricError, match="same keys"):
        suite.update(ROWS[:1])


def test_a_suite_whose_update_failed_gives_no_value_until_reset():
    suite = MetricSuite(TASK, query_metric(lambda rows, _: {"log": (rows[:, 0] - 2).log()}))
    suite.update(ROWS[:1], TRUTH[:1])
    with pytest.raises(MetricError, match="query 1"):
        suite.update(ROWS[1:], TRUTH[1:])
    with pytest.raises(MetricError, match="reset"):
        suite.compute()
    suite.reset()
    suite.update(ROWS[:1], TRUTH[:1])
    assert suite.compute() == {"score": 1, "log": 0}


@pytest.mark.parametrize(
    ("default", "asked", "expected"),
    [
        ("y_gt", None, "y gt"),
        ("gt_y", None, "gt y"),
        ("x_gt", None, "x gt"),
        ("gt_x", "single", "gt x"),
        ("pairwise_y_gt", None, "y other"),
        ("pairwise_gt_y", None, "other y"),
        ("pairwise_gt_y", "single", "gt y"),
        ("y_gt", "pairwise", "y other"),
    ],
)
def test_the_call_type_picks_and_orders_the_arguments(default, asked, expected):
    spy = Spy(default, call_type=asked)
    given = {name: torch.full((1, 1), float(i)) for i, name in enumerate(["y", "gt", "x", "other"])}
    MetricSuite(metrics=spy).update(
        given["y"], given["gt"], inputs=given["x"], reference=given["other"]
    )
    assert spy.seen == [tuple(given[name] for name in expected.split())]


@pytest.mark.parametrize(("default", "asked"), [("x_gt", "pairwise"), ("y", None), ("y_gt", "one")])
def test_an_impossible_call_type_is_refused(default, asked):
    with pytest.raises(MetricError, match="call type"):
        Spy(default, call_type=asked)


def test_state_is_reset_between_runs_and_instances_report_side_by_side():
    metrics = [Spy(), TopKDistinctShare(k=1), TopKDistinctShare(k=3, name="all")]
    for _ in range(2):
        found = compute_metrics(None, ROWS, metrics=metrics)
        assert found == {"spy": 1, "top_k_cardinality": 1, "all": 0.5}


@pytest.mark.parametrize(
    ("reducer", "key", "value"),
    [
        ("median", "first_median", 2.5),
        ("mode", "first_mode", 1),
        ("max", "first_max", 10),
        (lambda scores: scores[-1], "first_custom", 4),
        (lambda scores: np.min(scores, axis=0), "first_custom", 1),
        (lambda scores: scores.max(0).values, "first_custom", 10),
        (min, "first_min", 1),
        (np.min, "first_min", 1),
        (torch.amax, "first_amax", 10),
        (statistics.median, "first_median", 2.5),
        (np.mean, "first_custom", 4),
    ],
)
def test_a_reducer_adds_a_key_and_leaves_the_mean(reducer, key, value):
    repeats = [[[1.0]], [[10.0]], [[1.0]], [[4.0]]]
    assert run_metrics(First, repeats, reducer=reducer) == {"first": 4, key: value}


def test_scores_are_reduced_query_by_query_and_attributions_never_averaged():
    repeats = [ROWS, ROWS.flip(0)]
    found = run_metrics(None, repeats, TRUTH, task=TASK, reducer="max", expected=1)
    assert found == {"score": 0.5, "score_max": 1}


@pytest.mark.parametrize("reducer", ["best", sorted, lambda: 0, lambda scores: float("nan")])
def test_a_broken_reducer_is_an_error(reducer):
    with pytest.raises(MetricError, match="reducer"):
        run_metrics(First, [ROWS, ROWS], reducer=reducer)


def test_the_helpers_catch_a_wrong_value_a_dependence_on_blocks_and_hidden_state():
    with pytest.raises(AssertionError, match=r"first is 2\.0, but should be 3"):
        run_metrics(First, [ROWS], expected=3)
    with pytest.raises(AssertionError, match="one at a time"):
        run_metrics(query_metric(lambda rows, _: {"a": rows[:, 0] / rows[:, 0].max()}), [ROWS])

    class Leaky(Spy):
        runs = 0

        def compute(self):
            self.runs += 1
            return MetricResult("leaky", {}, self.runs > 2)

    with pytest.raises(AssertionError, match="three equal repeats"):
        assert_agreeing_repeats_change_nothing(Leaky(), ROWS)


PLUGIN = """
from tdahub.metrics import QueryMetric, register_metric

@register_metric("class_detection")
class Joins(QueryMetric):
    def compute(self, rows, truth):
        return {"joins": rows[:, 0] * 0 + 0.125}

class Named(QueryMetric):
    def compute(self, rows, truth):
        return {"named": rows[:, 0] * 0 + 0.375}
"""


def test_an_installed_package_adds_metrics_to_the_json_and_the_report(tmp_path, digits):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tdahub.metrics]\na = plugin\nb = plugin:Named\n")
    command = [sys.executable, "-m", "tdahub", "evaluate", digits("class_detection").path]
    command += ["-e", "random", "--metric", "Named", "--json", "--report", tmp_path / "report.html"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    result = json.loads(printed)["random"]
    assert (result["joins"], result["named"]) == (0.125, 0.375)
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("joins", "0.125", "named", "0.375"))
