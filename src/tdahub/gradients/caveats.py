"""An explainer's reasons to doubt its own scores, which stay with the result.

An explainer gives a caveat at every call that it applies to, since a warm-up's are not kept.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CAVEATS: ContextVar[list[str] | None] = ContextVar("caveats")


def caveat(finding: str, remedy: str) -> None:
    """Warn of `finding`, a sentence, and add it to the caveats of the run that is being scored."""
    if (caveats := _CAVEATS.get([])) is not None:
        caveats.append(finding.removesuffix("."))
        warnings.warn(f"{finding} {remedy}", stacklevel=2)


@contextmanager
def collecting_caveats(caveats: list[str] | None) -> Iterator[None]:
    """Add to `caveats`. With None they are dropped, for scores that are thrown away."""
    token = _CAVEATS.set(caveats)
    try:
        yield
    finally:
        _CAVEATS.reset(token)
