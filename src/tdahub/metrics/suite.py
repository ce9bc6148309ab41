"""All the metrics of a run, fed by one pass over the attributions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tdahub._progress import notice
from tdahub.errors import MetricError, suggest
from tdahub.metrics import registry
from tdahub.metrics.base import (
    IsolatedMetric,
    Metric,
    QueryMetric,
    StatefulMetric,
    TaskType,
    is_pairwise,
)
from tdahub.metrics.blocks import as_matrix, check_shape, checked, row_blocks, rows_in
from tdahub.metrics.builtin.correlations import LDS
from tdahub.metrics.builtin.diagnostics import RandomizationCorrelation
from tdahub.metrics.feeds import Block, QueryFeed, StatefulFeed
from tdahub.metrics.outputs import SCORE, Output, add
from tdahub.metrics.repeats import mean_values
from tdahub.metrics.truth import RelevanceTruth, SubsetTruth

MetricLike = str | Metric | type[Metric]
Metrics = Iterable[MetricLike] | MetricLike | None

NEEDS_COMPARE = 'compares one explainer with another. Use it in compare, or with call_type="single"'
NEEDS_EXPLAINER = "runs an explainer itself. Use it in evaluate or compare"


class MetricSuite:
    """The metrics registered for a task, and any others, scored together block by block.

    Parameters
    ----------
    task
        None runs `metrics` alone.
    metrics
        Names, classes or instances, in addition to those of the task.
    official_args
        Arguments for the task's official metric, such as ``{"correlation": "kendall"}``.
    """

    def __init__(
        self,
        task: str | None = None,
        metrics: Metrics = None,
        *,
        official_args: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(task, str | None):
            raise MetricError("The first argument is a task's name. Pass metrics as metrics=[...].")
        self.task = task
        self._official: Metric | None = None
        self._named = [_instance(metric) for metric in metric_list(metrics)]
        self._metrics: list[Metric] = []
        for name in registry.available_metrics(task) if task is not None else ():
            cls = registry.metric_class(name)
            if registry.is_official(task, cls):
                self._official = _instance(cls, official_args)
                self._metrics.insert(0, self._official)
            elif not any(type(m) is cls and registry.name_of(m) == name for m in self._named):
                self._metrics.append(_instance(cls))
        self._metrics += self._named
        if not self._metrics:
            is_known = task is None or task in list(TaskType)
            hint = "" if is_known else f" {suggest(task, map(str, TaskType))}"
            raise MetricError(
                f"The task {task!s} has no metric.{hint} Register one with register_metric, or "
                "pass metrics=[...]."
            )
        self.reset()

    def reset(self) -> None:
        """Forget every block so far."""
        self._ids: list[int] = []
        self._pending = 0  # blocks that only some of the metrics have taken in
        self._feeds: list[QueryFeed | StatefulFeed] = []
        for metric in self._metrics:
            if isinstance(metric, QueryMetric):
                self._feeds.append(QueryFeed(metric, metric is self._official))
            elif isinstance(metric, StatefulMetric):
                self._feeds.append(StatefulFeed(metric, metric is self._official))
        self._n_train: int | None = None

    def update(
        self,
        prediction: Any,
        ground_truth: Any = None,
        *,
        inputs: Any = None,
        query_ids: Sequence[int] | None = None,
        reference: Any = None,
    ) -> None:
        """Score the `prediction` ``[B, N]`` of more queries against their `ground_truth`.

        `query_ids` name the rows in errors. `reference` is another explainer's attributions for
        the same queries, for pairwise metrics. Model randomization takes ``[2, B, N]``. `inputs`
        are the queries' own, for a metric that reads them.
        """
        prediction = as_matrix(prediction)
        shape = self._expected_shape(prediction.shape, ground_truth)
        check_shape(prediction.shape, shape)
        if reference is not None:
            reference = as_matrix(reference)
            check_shape(reference.shape, shape)
        *_, n_queries, self._n_train = shape
        first = len(self._ids)
        ids = range(first, first + n_queries) if query_ids is None else [int(i) for i in query_ids]
        if len(ids) != n_queries:
            raise MetricError(f"There are {len(ids)} query_ids for {n_queries} queries.")
        runs = self._runs(n_queries, shape[-1])
        if len(runs) > 1 and not isinstance(ground_truth, RelevanceTruth | SubsetTruth | None):
            runs = [slice(None)]  # a truth of the user's own, which may not have rows
        for run in runs:
            part = (*shape[:-2], len(ids[run]), shape[-1])
            block = Block(
                list(ids[run]),
                checked(prediction[..., run, :], part, ids[run]),
                ground_truth if len(runs) == 1 else rows_in(ground_truth, run),
                inputs if len(runs) == 1 else rows_in(inputs, run),
                None if reference is None else checked(reference[..., run, :], part, ids[run]),
            ).scored()
            self._pending += 1
            for feed in self._feeds:
                built_in = type(feed.metric).__module__.startswith("tdahub.metrics.builtin.")
                feed.update(block if built_in else block.copy())
            self._ids += block.ids
            self._pending -= 1

    def _runs(self, n_queries: int, n_train: int) -> list[slice]:
        return row_blocks(n_queries, n_train, wide=any(isinstance(m, LDS) for m in self._metrics))

    def _expected_shape(self, found: Sequence[int], truth: Any) -> tuple[int, ...]:
        two = self.task == TaskType.MODEL_RANDOMIZATION or any(
            isinstance(metric, RandomizationCorrelation) for metric in self._metrics
        )
        passes = (2,) if two else ()
        if isinstance(truth, RelevanceTruth | SubsetTruth):
            n_queries, n_train = truth.shape
        elif len(found) >= 2:
            n_queries, n_train = found[-2:]
        else:
            raise MetricError(f"Attributions must have shape [Q, N], but have shape {list(found)}.")
        if n_train == 0:
            raise MetricError("There are no training examples to score.")
        return *passes, n_queries, self._n_train or n_train

    def compute(self) -> dict[str, float]:
        """Return each key's value over all blocks so far; ``"score"`` is the official one."""
        self._leave_out(self._isolated(), NEEDS_EXPLAINER)
        return mean_values([self._outputs(intervals=False)], "mean")

    def _outputs(self, intervals: bool = True) -> dict[str, Output]:
        if self._pending:
            raise MetricError("An update failed part-way. Call reset and score the queries again.")
        if not self._ids:
            raise MetricError("There are no queries to score.")
        outputs: dict[str, Output] = {}
        for feed in self._feeds:
            new = feed.outputs(self._ids, intervals)
            if not feed.official:
                self._add(outputs, new, feed.metric)
            elif feed.name in new:
                outputs = {SCORE: new.pop(feed.name), **new}
            else:
                raise MetricError(
                    f"The official metric must return its name, {feed.name!r}, as a key."
                )
        return outputs

    def _add(self, outputs: dict[str, Output], new: dict[str, Output], metric: Metric) -> None:
        official = self._official
        if official and type(metric) is not type(official) and registry.name_of(official) in new:
            raise MetricError(
                f"{type(metric).__name__} returned the key {registry.name_of(official)!r}, which "
                f"is kept for the official metric of {self.task}. Use another key."
            )
        add(outputs, new)

    def _isolated(self) -> list[IsolatedMetric]:
        return [metric for metric in self._metrics if isinstance(metric, IsolatedMetric)]

    def _pairwise(self) -> list[Metric]:
        return [metric for metric in self._metrics if is_pairwise(metric)]

    def _leave_out(self, metrics: Sequence[Metric], reason: str | None) -> None:
        """Drop `metrics` from this run. Given a `reason`, refuse any that was asked for by name."""
        for metric in metrics:
            message = f"The metric {registry.name_of(metric)!r} {reason}."
            if reason and (metric in self._named or len(self._metrics) == 1):
                raise MetricError(message)
            if reason:
                notice(f"{message} It is left out here.")
            self._metrics.remove(metric)
            self._feeds = [feed for feed in self._feeds if feed.metric is not metric]


def compute_metrics(
    task: str | None, prediction: Any, ground_truth: Any = None, *, metrics: Metrics = None
) -> dict[str, float]:
    """Score attributions ``[Q, N]``: each key's mean, with the official one as ``"score"``.

    The `prediction` meets the `ground_truth` under the metrics of `task`, and any other `metrics`.
    """
    suite = MetricSuite(task, metrics)
    suite._leave_out(suite._pairwise(), NEEDS_COMPARE)
    suite.update(prediction, ground_truth)
    return suite.compute()


def metric_list(metrics: Metrics) -> list[MetricLike]:
    """Return `metrics` as a list in which a name or an object stands once."""
    if metrics is None:
        return []
    if isinstance(metrics, str) or not isinstance(metrics, Iterable):
        return [metrics]
    given = list(metrics)
    return [metric for place, metric in enumerate(given) if metric not in given[:place]]


def _instance(metric: MetricLike, args: Mapping[str, Any] | None = None) -> Metric:
    found = registry.metric_class(metric) if isinstance(metric, str) else metric
    cls = found if isinstance(found, type) else type(found)
    if not issubclass(cls, tuple(registry.KINDS)):
        raise MetricError(
            f"{metric!r:.80} is not a metric. Give a registered name, or a QueryMetric, "
            "StatefulMetric or IsolatedMetric."
        )
    if not isinstance(found, type):
        return found
    try:
        return cls(**(args or {}))
    except TypeError as error:
        raise MetricError(
            f"Cannot make the metric {registry.name_of(cls)!r}: {error}. Define its abstract "
            "methods, and give its arguments defaults or pass an instance in metrics=[...]."
        ) from error
