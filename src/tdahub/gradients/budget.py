"""The memory that an explainer may use. It changes speed and rounding, never what is estimated."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import suppress
from numbers import Real
from pathlib import Path

import psutil
import torch

from tdahub.errors import ExplainerError

_GB = 2**30
_SHARE_OF_FREE = 0.75
_CPU = torch.device("cpu")
_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
RELEASE_BYTES = 2**27  # Fewer freed bytes are not worth `release_freed`.
FEWER_LAYERS = "name fewer layers with layers="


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
    """`gigabytes`, or most of what is free, for what `owner` holds beside its model and data."""

    def __init__(self, owner: str, gigabytes: float | None, device: torch.device = _CPU) -> None:
        self.owner, self.is_given = owner, gigabytes is not None
        if gigabytes is None:
            self.bytes = int(_SHARE_OF_FREE * free_bytes(device))
        else:
            self.bytes = int(positive("memory_gb", gigabytes) * _GB)

    def require(self, needed: float, what: str, advice: str) -> None:
        """Refuse, before any of the work, if `what` needs more bytes than there are."""
        if needed > self.bytes:
            source = "" if self.is_given else ", three quarters of what is free"
            raise ExplainerError(
                f"{self.owner} needs {needed / _GB:.3g} GB for {what}, but memory_gb is "
                f"{self.bytes / _GB:.3g}{source}. Raise memory_gb, or {advice}."
            )

    def query_block_size(self, rows: int) -> int:
        """Return how many queries to take at once: up to 1,024, if the host can hold the scores."""
        room = max(2**27, min(self.bytes, free_bytes(_CPU)) // 2)
        return max(8, min(1024, room // (4 * max(rows, 1))))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda" and torch.backends.cuda.is_built():
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _limits())])


def release_freed() -> None:
    """Return the pages of freed small tensors, which glibc keeps and gives to no large one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _limits() -> Iterator[int]:
    """Yield the limits of a container or a Slurm job, which the machine's figures leave out."""
    for line in _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else ():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):
                yield int((_CGROUPS / controller / folder.relative_to("/") / name).read_text())
