"""The memory that an explainer may use. It is an argument, so no result depends on the machine."""

import math
from numbers import Real

from tdahub.errors import ExplainerError

_GB = 2**30


def positive(name: str, value: float) -> float:
    """Return an explainer's numeric argument, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
        raise ExplainerError(f"{name} must be a positive number, not {value!r}.")
    return value


def count(name: str, value: int) -> int:
    """Return an explainer's whole-number argument, or refuse it."""
    if positive(name, value) != int(value):
        raise ExplainerError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


class Budget:
    """`gigabytes` for what `owner` holds beside the model, the data and the scores it returns."""

    def __init__(self, owner: str, gigabytes: float) -> None:
        self.owner = owner
        self.bytes = int(positive("memory_gb", gigabytes) * _GB)

    def require(self, needed: float, what: str, advice: str) -> None:
        """Refuse, before any of the work, if `what` needs more bytes than there are."""
        if needed > self.bytes:
            raise ExplainerError(
                f"{self.owner} needs {needed / _GB:.3g} GB for {what}, but memory_gb is "
                f"{self.bytes / _GB:.3g}. Raise memory_gb, or {advice}."
            )


def query_block_size(n_examples: int) -> int:
    """Return how many queries to take at once: up to 1,024, with scores of at most 128 MB."""
    return min(1024, 2 ** max(3, int(math.log2(2**25 / max(n_examples, 1)))))
