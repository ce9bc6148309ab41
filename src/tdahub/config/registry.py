"""Factories by name. A card can name only what is registered, never a module to import."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

from tdahub.config.names import suggest
from tdahub.errors import ConfigError

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry:
    """What is registered here as a `kind`, or under the entry point group ``tdahub.<kind>s``."""

    def __init__(self, kind: str) -> None:
        self._kind, self._group = kind, f"tdahub.{kind}s"
        self._factories: dict[str, Callable[..., Any]] = {}

    def decorator(self, name: str) -> Callable[[Factory], Factory]:
        kind, factories = self._kind, self._factories
        if not isinstance(name, str):
            raise ConfigError(f'register_{kind} needs a name: @register_{kind}("my_{kind}").')

        def register(factory: Factory) -> Factory:
            # The same definition may run again, as a notebook cell does.
            if name in factories and (owner := _origin(factories[name])) != _origin(factory):
                raise ConfigError(f"The {kind} name {name!r} is taken by {owner}. Choose another.")
            factories[name] = factory
            return factory

        return register

    def __contains__(self, name: str) -> bool:
        return name in self._factories or name in entry_points(group=self._group).names

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name in self._factories:
            return self._factories[name]
        kind, plugins = self._kind, entry_points(group=self._group)
        if name in plugins.names:
            return self._factories.setdefault(name, plugins[name].load())
        known = {*self._factories, *plugins.names}
        raise ConfigError(
            f"The {kind} {name!r} is not registered. {suggest(name, known)} "
            f"For your own, pass it as {kind}=, or run @register_{kind}({name!r}) first."
        )


def _origin(factory: Callable[..., Any]) -> str:
    return f"{factory.__module__}.{getattr(factory, '__qualname__', type(factory).__name__)}"
