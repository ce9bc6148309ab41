"""Arrays in files that other programs wrote. Nothing in such a file is ever run."""

import zlib
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

# What reading a missing, damaged or foreign file raises.
UNREADABLE = (OSError, ValueError, EOFError, SafetensorError, BadZipFile, zlib.error)

_RECONSTRUCT = np.empty(0).__reduce__()[0]
# NumPy 1 and 2 pickle that function under different names. Arrays of objects stay refused.
_NUMPY: list[Any] = [
    *((_RECONSTRUCT, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?efd" + np.typecodes["AllInteger"]},
]


def load_pt(path: Path) -> Any:
    """Return what ``torch.save`` wrote, if that is only tensors, arrays and plain containers."""
    try:
        with torch.serialization.safe_globals(_NUMPY):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except (RuntimeError, UnpicklingError, LookupError, EOFError):
        raise ValueError(
            "it is not a whole file of torch.save that holds only tensors or NumPy arrays of "
            "numbers. Other objects are not loaded, as that can run code"
        ) from None


def load_whole(path: Path) -> Any:
    """Return a file's array, or its arrays by name. It raises one of `UNREADABLE`."""
    match path.suffix.lower():
        case ".npy":
            return np.array(np.lib.format.open_memmap(path, "r"))
        case ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                return dict(arrays)
        case ".safetensors":
            return load_file(path)
        case ".pt" | ".pth":
            return load_pt(path)
    raise ValueError("it must be a .npy, .npz, .safetensors or .pt file")
