"""An explainer's doubts about its own scores, which stay with the result.

An explainer raises a doubt at every call that it applies to, since a warm-up's are not kept.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_CAVEATS: ContextVar[list[str] | None] = ContextVar("caveats")


def doubt(finding: str, remedy: str) -> None:
    """Warn of `finding`, a sentence, and add it to the caveats of the run that is being scored."""
    if (caveats := _CAVEATS.get([])) is not None:
        caveats.append(finding.removesuffix("."))
        warnings.warn(f"{finding} {remedy}", stacklevel=2)


@contextmanager
def noting_doubts(caveats: list[str] | None) -> Iterator[None]:
    """Add doubts to `caveats`. With None they are dropped, for scores that are thrown away."""
    token = _CAVEATS.set(caveats)
    try:
        yield
    finally:
        _CAVEATS.reset(token)


def with_doubts(blocks: Iterator[Tensor]) -> Iterator[tuple[Tensor, list[str]]]:
    """Yield each block with the doubts that came up as it was computed, and no other pass's."""
    while True:
        doubts: list[str] = []
        with noting_doubts(doubts):
            block = next(blocks, None)
        if block is None:
            return
        yield block, doubts
