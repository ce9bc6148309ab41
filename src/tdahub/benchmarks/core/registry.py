"""Which `Benchmark` subclass serves each task."""

from typing import TYPE_CHECKING, Any

from tdahub.config.card import Card
from tdahub.config.names import suggest
from tdahub.errors import ConfigError

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark
    from tdahub.benchmarks.core.task import Task

benchmark_classes: dict[str, type["Benchmark"]] = {}


def class_for(card: Card, asked: type["Benchmark"] | None = None) -> type["Benchmark"]:
    """Return the class for `card`: `asked` if that is a task's own class, which must then fit."""
    if card.task not in benchmark_classes:
        raise ConfigError(
            f"The task of {card.id}, {card.task!r}, is unknown. "
            f"{suggest(card.task, benchmark_classes)}"
        )
    found = benchmark_classes[card.task]
    if asked is None or issubclass(found, asked):
        return found
    if not issubclass(asked, found):
        raise ConfigError(
            f"{card.id} is a {card.task} benchmark, which {asked.__name__} does not serve. "
            f"Use {found.__name__} or Benchmark."
        )
    return asked


def task_for(card: Card) -> "Task[Any]":
    return class_for(card)._rules(card)


def recipe_differences(first: Card, second: Card) -> list[str]:
    """Return the keys in which two cards differ, once their tasks' defaults are filled in."""
    return task_for(first).card.stored().differences(task_for(second).card.stored())
