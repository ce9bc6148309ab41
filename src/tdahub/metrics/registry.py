"""Metrics by name, and the metrics that each task runs."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, overload

from tdahub.config.registry import Registry, origin
from tdahub.errors import MetricError, suggest
from tdahub.metrics.base import IsolatedMetric, Metric, QueryMetric, StatefulMetric

KINDS = {QueryMetric: "query", StatefulMetric: "stateful", IsolatedMetric: "isolated"}
_Class = TypeVar("_Class", bound=type[Metric])

_by_task: dict[str, list[str]] = {}
# Unregistering leaves this be, so that no other class can ever take an official metric's place.
_official: dict[str, type[Metric]] = {}


@overload
def register_metric(metric: _Class, /) -> _Class: ...
@overload
def register_metric(*tasks: str | None, official: bool = False) -> Callable[[_Class], _Class]: ...
def register_metric(*tasks: Any, official: bool = False) -> Any:
    """Register a metric class under its `name`, which defaults to the name of the class.

    It joins every later run of `tasks`, and any other run that names it in ``metrics=[...]``.
    For a task of your own, ``official=True`` makes its output of that name the ``score``.
    """
    if len(tasks) == 1 and isinstance(tasks[0], type):
        return register_metric()(tasks[0])
    if not all(task is None or isinstance(task, str) for task in tasks):
        raise MetricError(f"register_metric takes task names, one an argument, not {tasks!r}.")
    names = [str(task) for task in tasks if task is not None]

    def register(cls: _Class) -> _Class:
        if not (isinstance(cls, type) and issubclass(cls, tuple(KINDS))):
            raise MetricError(
                f"Cannot register {cls!r}: a metric is a subclass of QueryMetric, StatefulMetric "
                "or IsolatedMetric."
            )
        name = name_of(cls)
        for task in names if official else ():
            if origin(_official.get(task, cls)) != origin(cls):
                raise MetricError(
                    f"The official metric of {task} is {name_of(_official[task])!r} and cannot be "
                    f"replaced. Register {name!r} without official=True to report it as well."
                )
        METRICS.add(name, cls)
        for task in names:
            if name not in _by_task.setdefault(task, []):
                _by_task[task].append(name)
            if official:
                _official[task] = cls
        return cls

    return register


METRICS = Registry[type[Metric]]("metric", "", error=MetricError, on_load=register_metric)


def unregister_metric(task: str | None, name: str) -> None:
    """Stop running `name` on `task`, or with None for the task, forget it altogether.

    A metric of your own is also forgotten when it leaves its last task.
    """
    known = available_metrics(task)
    if name not in known:
        where = "" if task is None else f" for {task}"
        raise MetricError(f"No metric {name!r} is registered{where}. {suggest(name, known)}")
    for each, names in _by_task.items():
        if task in (None, each) and name in names:
            names.remove(name)
    in_use = any(name in names for names in _by_task.values())
    if task is None or not (in_use or METRICS.items[name] in _official.values()):
        del METRICS.items[name]


def available_metrics(task: str | None = None) -> list[str]:
    """Return the names of the metrics that `task` runs, or of all metrics."""
    _load_plugins()
    return sorted(METRICS.items if task is None else _by_task.get(task, ()))


def describe_metrics() -> list[dict[str, Any]]:
    """Return one plain record for each registered metric."""
    records = []
    for name in available_metrics():
        cls = METRICS.items[name]
        tasks = [task for task, names in _by_task.items() if name in names]
        records.append(
            {
                "name": name,
                "kind": next(kind for base, kind in KINDS.items() if issubclass(cls, base)),
                "tasks": tasks,
                "official_for": [task for task in tasks if is_official(task, cls)],
                "higher_is_better": cls.higher_is_better,
                "summary": inspect.cleandoc(cls.__doc__ or "").partition("\n")[0],
            }
        )
    return records


def metric_class(name: str) -> type[Metric]:
    _load_plugins()
    return METRICS[name]


def is_official(task: str | None, cls: type[Metric]) -> bool:
    return task is not None and _official.get(task) is cls


def name_of(metric: Metric | type[Metric]) -> str:
    cls = metric if isinstance(metric, type) else type(metric)
    name = getattr(metric, "name", cls.__name__)
    if not isinstance(name, str) or not name:
        raise MetricError(f"The name of {cls.__name__} must be a non-empty string, not {name!r}.")
    return name


@cache
def _load_plugins() -> None:
    """Import every entry point, since each may add its metrics to any task."""
    for plugin in METRICS.plugins().values():
        METRICS.load(plugin)
