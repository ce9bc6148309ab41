"""Room for a data set: in memory or, if it is large, on a temporary file."""

import math
import shutil
import tempfile
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tdahub.errors import DataError

MAX_BYTES = 32 * 1024**3
RESIDENT_BYTES = 2 * 1024**3


def allocate(shape: Sequence[int], dtype: torch.dtype, origin: str = "the data") -> Tensor:
    """Return an empty tensor ``[N, ...]``, or refuse one that is too large."""
    size = math.prod(shape) * dtype.itemsize
    if size <= RESIDENT_BYTES:
        return torch.empty(tuple(shape), dtype=dtype)
    check_size(shape, dtype, origin)
    return _mapped(shape, dtype, origin, ", or give a `limit`")


def on_disk(tensor: Tensor, origin: str) -> Tensor:
    """Return a copy of `tensor` that the system reads from a temporary file as it is needed."""
    return _mapped(tensor.shape, tensor.dtype, origin, "").copy_(tensor)


def _mapped(shape: Sequence[int], dtype: torch.dtype, origin: str, advice: str) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    # Writing to a mapped file on a full disk would kill the process without a word.
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise DataError(
            f"The rows of {origin} take {_gib(size)}, and {folder} has {_gib(free)} free. "
            f"Set TMPDIR to a larger disk{advice}."
        )
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, dtype=np.uint8, mode="w+", shape=size)
    return torch.from_numpy(mapped).view(dtype).view(tuple(shape))


def check_size(shape: Sequence[int], dtype: torch.dtype, origin: str) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > MAX_BYTES:
        raise DataError(
            f"{shape[0]:,} rows of {'×'.join(map(str, shape[1:]))} from {origin} take "
            f"{_gib(size)}, over the limit of {_gib(MAX_BYTES)}. Use a smaller `resize`, fewer "
            "columns, or a `limit`."
        )


def _gib(size: int) -> str:
    return f"{size / 1024**3:,.1f} GiB"
