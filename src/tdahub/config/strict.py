"""The base of every part of a card: frozen, with unknown keys refused by name."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Self, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from tdahub.errors import ConfigError, suggest


class Strict(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            for key, value in given.items():
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
                # YAML reads yes and no as booleans, which pydantic would take for 1 and 0.
                kind = cls.model_fields[key].annotation
                if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
                    raise ValueError(f"{key} must be a number or a name, not {value}")
        return given

    @classmethod
    def parse(cls, given: Any, where: str, *, context: Any = None) -> Self:
        """Validate `given`, or raise one `ConfigError` that lists each fault under its key."""
        try:
            return cls.model_validate(given, context=context)
        except ValidationError as error:
            faults = "".join(f"\n  {_describe(fault)}" for fault in error.errors()[:10])
            raise ConfigError(f"{where} is not valid:{faults}") from None


def typed(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` in the types that `function` declares, as a card's own keys would be."""
    found = dict(arguments)
    for key, adapter in _adapters(function).items():
        try:
            if key in found:
                found[key] = adapter.validate_python(found[key])
        except ValidationError as error:
            raise ValueError(f"{key}: {_describe(error.errors()[0])}") from None
    return found


@cache
def _adapters(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(function)  # A name is checked by the function, which knows the choices.
    return {key: TypeAdapter(hint) for key, hint in hints.items() if hint is not str}


def _describe(fault: Mapping[str, Any]) -> str:
    text = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "string_pattern_mismatch":
        text = "a name takes up to 96 ASCII letters, digits, '_', '.' and '-'"
    if fault["type"] != "value_error" and isinstance(fault["input"], str | int | float):
        text += f", not {fault['input']!r:.60}"
    key = ".".join(str(part) for part in fault["loc"])
    return f"{key}: {text}" if key else text


def in_lower_case(name: object) -> object:
    """A typed choice as its field spells it. What is not text is left for the field to refuse."""
    return name.strip().lower() if isinstance(name, str) else name
