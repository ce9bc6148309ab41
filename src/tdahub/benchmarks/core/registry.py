"""Tasks by name. A card can name only what is registered, never a module to import."""

import re
from importlib.metadata import entry_points
from typing import Any, TypeVar

from tdahub.benchmarks.core.task import Task
from tdahub.config.card import Card
from tdahub.config.names import suggest
from tdahub.errors import ConfigError

_GROUP = "tdahub.tasks"
_Class = TypeVar("_Class", bound=type[Task[Any]])

_tasks: dict[str, type[Task[Any]]] = {}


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
    # The same definition may run again, as a notebook cell does.
    if repr(_tasks.get(name, cls)) != repr(cls):
        raise ConfigError(f"The task name '{name}' is taken by {_tasks[name]!r}. Choose another.")
    _tasks[str(name)] = cls
    return cls


def task_names() -> list[str]:
    """Return the registered names and those of installed entry points, and import nothing."""
    return sorted({*_tasks, *entry_points(group=_GROUP).names})


def find_task(name: str) -> type[Task[Any]] | None:
    """Return the task of this name. An entry point is imported only when its task is asked for."""
    for plugin in () if name in _tasks else entry_points(group=_GROUP, name=name):
        try:
            if isinstance(loaded := plugin.load(), type):
                register_task(loaded)
            if name not in _tasks:
                raise ConfigError(f"it registers no task with the name {name!r}")
        except Exception as error:
            raise ConfigError(
                f"The task plugin {plugin.name} = {plugin.value} failed to load: {error}\n"
                "Repair or uninstall the package that declares it."
            ) from error
    return _tasks.get(name)


def task_class(name: str, of: str = "the card") -> type[Task[Any]]:
    if found := find_task(name):
        return found
    raise ConfigError(
        f"The task of {of}, {name!r}, is unknown. {suggest(name, task_names())} If another package "
        "defines it, install or import that."
    )


def task_for(card: Card) -> Task[Any]:
    return task_class(card.task, card.id)(card)


def recipe_differences(first: Card, second: Card) -> list[str]:
    """Return the keys in which two cards differ, once their tasks' defaults are filled in."""
    return task_for(first).card.stored().differences(task_for(second).card.stored())
