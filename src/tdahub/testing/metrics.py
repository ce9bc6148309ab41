"""Checks for a metric, through the runner and the reducers that `evaluate` uses."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tdahub.errors import MetricError
from tdahub.metrics.blocks import as_matrix, rows_in
from tdahub.metrics.outputs import SCORE, Output, add, whole_run
from tdahub.metrics.registry import name_of
from tdahub.metrics.repeats import Reducer, mean_values, reducer_name
from tdahub.metrics.suite import Metrics, MetricSuite
from tdahub.metrics.truth import RelevanceTruth, SubsetTruth


def run_metrics(
    metrics: Metrics,
    repeats: Iterable[Any],
    ground_truth: Any = None,
    *,
    expected: float | Mapping[str, float] | None = None,
    reducer: Reducer = "mean",
    task: str | None = None,
    inputs: Any = None,
    reference: Any = None,
    tolerance: float = 1e-6,
) -> dict[str, float]:
    """Score each repeat, reduce, check the values against `expected`, and return them.

    It also checks that scoring the queries one at a time gives the same values.

    Parameters
    ----------
    metrics
        A name, a class or an instance, or a list of them. They add to those of `task`.
    repeats
        One ``[Q, N]`` matrix of attributions for each repeat. Make them disagree: only then does
        a wrong reduction show. For isolated metrics, one ``make_explainer`` for each repeat.
    ground_truth
        What the task gives its metrics for those queries.
    expected, tolerance
        Key -> value, or one number: the ``score`` or else the only key, under `reducer`. A value
        may miss it by `tolerance`.
    inputs
        The queries' inputs; for isolated metrics, their data loader.
    reference
        For pairwise metrics, the attributions to compare with.
    """
    suite = MetricSuite(task, metrics)
    if getattr(repeats, "ndim", None) == 2 or not (repeats := list(repeats)):
        raise MetricError("repeats must be a list with one [Q, N] matrix for each repeat.")
    given = ground_truth, inputs, reference
    outputs = [_one_repeat(suite, repeat, *given) for repeat in repeats]
    values = mean_values(outputs, reducer)
    if not callable(repeats[0]) and isinstance(ground_truth, RelevanceTruth | SubsetTruth | None):
        singly = [_one_repeat(suite, repeat, *given, singly=True) for repeat in repeats]
        found = mean_values(singly, reducer)
        _assert_close(found, values, tolerance, "With the queries scored one at a time, ")
    if expected is not None and not isinstance(expected, Mapping):
        keys = [SCORE] if SCORE in values else list(outputs[0])
        if len(keys) > 1:
            raise MetricError(f"There are several keys, {keys}. Give expected as a dict.")
        suffix = reducer_name(reducer)
        expected = {keys[0] if suffix == "mean" else f"{keys[0]}_{suffix}": expected}
    _assert_close(values, expected or {}, tolerance, "")
    return values


def assert_agreeing_repeats_change_nothing(
    metrics: Metrics, prediction: Any, ground_truth: Any = None, **options: Any
) -> None:
    """Check that three repeats of `prediction` score as one does, under every built-in reducer.

    This fails for a metric that is random, or that keeps state which `add_state` does not know.
    `metrics`, `ground_truth` and `options` are those of `run_metrics`.
    """
    once = run_metrics(metrics, [prediction], ground_truth, **options)
    tolerance = options.get("tolerance", 1e-6)
    for reducer in ("mean", "median", "mode", "max"):
        thrice = run_metrics(metrics, [prediction] * 3, ground_truth, reducer=reducer, **options)
        reduced = {f"{key}_{reducer}": once[key] for key in once if f"{key}_{reducer}" in thrice}
        _assert_close(thrice, once | reduced, tolerance, "With three equal repeats, ")


def _one_repeat(
    suite: MetricSuite,
    repeat: Any | Callable[[], Any],
    truth: Any,
    inputs: Any,
    reference: Any,
    *,
    singly: bool = False,
) -> dict[str, Output]:
    isolated = suite._isolated()
    if len(isolated) != (len(suite._metrics) if callable(repeat) else 0):
        raise MetricError(
            "Isolated metrics take a function that makes an explainer as each repeat, and the "
            "others take attributions. Run the two sorts in separate calls."
        )
    if isolated:
        outputs: dict[str, Output] = {}
        for metric in isolated:
            returned = metric.compute(repeat, [] if inputs is None else inputs)
            add(outputs, whole_run(returned, name_of(metric), metric.higher_is_better))
        return outputs
    suite.reset()
    if not singly:
        suite.update(repeat, truth, inputs=inputs, reference=reference)
        return suite._outputs(intervals=False)
    prediction = as_matrix(repeat)
    for query in range(prediction.shape[-2]):
        run = slice(query, query + 1)
        suite.update(
            prediction[..., run, :],
            rows_in(truth, run),
            inputs=rows_in(inputs, run),
            reference=None if reference is None else as_matrix(reference)[..., run, :],
        )
    return suite._outputs(intervals=False)


def _assert_close(
    found: Mapping[str, float], expected: Mapping[str, float], tolerance: float, context: str
) -> None:
    for key, value in expected.items():
        if key not in found:
            raise AssertionError(f"{context}{key!r} is missing from {sorted(found)}.")
        if not math.isclose(found[key], value, rel_tol=tolerance, abs_tol=tolerance):
            raise AssertionError(f"{context}{key} is {found[key]}, but should be {value}.")
