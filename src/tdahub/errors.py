"""Every error that tdahub raises on purpose. A message says what is wrong and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral

__all__ = [
    "CacheError",
    "ConfigError",
    "DataError",
    "EvaluatorError",
    "ExplainerError",
    "HubError",
    "IntegrityError",
    "MetricError",
    "TdahubError",
]


class TdahubError(Exception):
    """The root of the error tree."""


class ConfigError(TdahubError):
    """A card or an argument is invalid, or its recipe gives no usable benchmark."""


class DataError(TdahubError):
    """A data set is missing, unreadable or unfit for the card."""


class IntegrityError(TdahubError):
    """Stored files are missing, damaged or of an unknown format."""


class HubError(TdahubError):
    """The Hugging Face Hub refused a request or could not be reached."""


class CacheError(TdahubError):
    """Cached explanations are missing, or do not belong to this run."""


class ExplainerError(TdahubError):
    """An explainer does not apply to this model or data, or was set up wrongly."""


class MetricError(TdahubError):
    """Attributions cannot be scored, or a metric broke its contract."""


class EvaluatorError(TdahubError):
    """An evaluator or its server failed, or gave something that is no score."""


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists them all."""
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "None is expected here."


def whole_number(name: str, value: object, least: int, error: type[Exception] = ConfigError) -> int:
    """Return the argument `name` as a plain int, if it is a whole number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise error(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)
