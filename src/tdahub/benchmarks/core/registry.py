"""Tasks by name."""

import re
from typing import Any, TypeVar

from tdahub.benchmarks.core.task import Task
from tdahub.config.card import Card
from tdahub.config.registry import Registry
from tdahub.errors import ConfigError

_Class = TypeVar("_Class", bound=type[Task[Any]])


def register_task(cls: _Class) -> _Class:
    """Let cards name a subclass of `Task` by its `name`.

    Other processes find it through an entry point of that name in the group ``tdahub.tasks``.
    """
    name = getattr(cls, "name", None)
    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise ConfigError(f"Cannot register {cls!r}: a task is a subclass of Task.")
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise ConfigError(f"{cls.__name__} needs a `name` in lower case, such as 'my_task'.")
    if not isinstance(getattr(cls, "summary", None), str):
        raise ConfigError(f"{cls.__name__} needs a `summary`: a sentence on what its score is.")
    TASK_CLASSES.add(str(name), cls)
    return cls


TASK_CLASSES = Registry[type[Task[Any]]](
    "task", "If another package defines it, install or import that.", on_load=register_task
)


def task_for(card: Card) -> Task[Any]:
    return TASK_CLASSES[card.task](card)


def recipe_differences(first: Card, second: Card) -> list[str]:
    """Return the keys in which two cards differ, once their tasks' defaults are filled in."""
    return task_for(first).card.stored().differences(task_for(second).card.stored())
