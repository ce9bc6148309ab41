"""An explainer's doubts about its own scores, which stay with the result."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CAVEATS: ContextVar[list[str]] = ContextVar("caveats")


def doubt(finding: str, remedy: str) -> None:
    """Warn of `finding`, a sentence, and add it to the caveats of the run that is being scored."""
    _CAVEATS.get([]).append(finding.removesuffix("."))
    warnings.warn(f"{finding} {remedy}", stacklevel=2)


@contextmanager
def noting_doubts(caveats: list[str]) -> Iterator[None]:
    token = _CAVEATS.set(caveats)
    try:
        yield
    finally:
        _CAVEATS.reset(token)
