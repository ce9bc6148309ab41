"""Things by name. A card can name only what is registered, never a module to import."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from inspect import ismodule
from typing import Any, Generic, TypeVar

from tdahub.errors import ConfigError, TdahubError, suggest

_Item = TypeVar("_Item")
Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry(Generic[_Item]):
    """What is registered as a `kind`, here or under the entry point group ``tdahub.<kind>s``.

    An entry point is imported when it is first asked for. It names the item, or a module that
    registers it.

    Parameters
    ----------
    advice
        What to do about an unknown name. It is formatted with ``name`` and ``kind``.
    built_in
        Items that are imported as late as entry points are, each as ``module:name``.
    on_load
        Registers an item that an entry point names. By default it takes the entry point's name.
    """

    def __init__(
        self,
        kind: str,
        advice: str = "For your own, pass it as {kind}=, or run @register_{kind}({name!r}) first.",
        *,
        error: type[TdahubError] = ConfigError,
        built_in: Mapping[str, str] | None = None,
        on_load: Callable[[Any], object] | None = None,
    ) -> None:
        self._kind, self._advice, self._error, self._on_load = kind, advice, error, on_load
        self._built_in = built_in or {}
        self.items: dict[str, _Item] = {}

    def add(self, name: str, item: _Item) -> None:
        # The same definition may run again, as a notebook cell does.
        if (owner := origin(self.items.get(name, item))) != origin(item):
            raise self._error(
                f"The {self._kind} name {name!r} is taken by {owner}. Choose another."
            )
        self.items[name] = item

    def decorator(self, name: str) -> Callable[[Factory], Factory]:
        kind = self._kind
        if not isinstance(name, str):
            raise self._error(f'register_{kind} needs a name: @register_{kind}("my_{kind}").')

        def register(factory: Any) -> Any:
            self.add(name, factory)
            return factory

        return register

    def names(self) -> list[str]:
        """Return every name, the built-in ones first, and import nothing."""
        return list({**dict.fromkeys(self._built_in), **self.items, **self.plugins()})

    def plugins(self) -> dict[str, EntryPoint]:
        group = f"tdahub.{self._kind}s"
        installed = {each.name: each for each in sorted(entry_points(group=group), key=str)}
        return installed | {
            name: EntryPoint(name, at, group) for name, at in self._built_in.items()
        }

    def load(self, plugin: EntryPoint) -> None:
        try:
            if not ismodule(loaded := plugin.load()):
                (self._on_load or partial(self.add, plugin.name))(loaded)
        except Exception as error:
            raise self._error(
                f"The {self._kind} plugin {plugin.name} = {plugin.value} failed to load: {error}\n"
                "Repair or uninstall the package that declares it."
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self.items or name in self.plugins()

    def __getitem__(self, name: str) -> _Item:
        if name not in self.items and (plugin := self.plugins().get(name)):
            self.load(plugin)
            if name not in self.items:
                raise self._error(
                    f"{plugin.value} registers no {self._kind} with the name {name!r}."
                )
        if name not in self.items:
            hint = suggest(name, self.names())
            advice = self._advice.format(name=name, kind=self._kind)
            raise self._error(f"The {self._kind} {name!r} is not registered. {hint} {advice}")
        return self.items[name]


def origin(item: Any) -> str:
    return f"{item.__module__}.{getattr(item, '__qualname__', type(item).__name__)}"
