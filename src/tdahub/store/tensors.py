"""Tensors and checkpoints as safetensors files, hashes of them, and other programs' arrays."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tdahub.config import settings
from tdahub.errors import IntegrityError
from tdahub.store.disk import atomic_path
from tdahub.store.manifest import FROZEN, SLIM, hash_json

# The metadata of a checkpoint that leaves out the frozen weights: its rate, and their hash.
_TRAINED_ONLY = "trained_only"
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


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write `tensors`. With more than one `metadata` key, the bytes would vary between runs."""
    # safetensors refuses tied and strided tensors, so those alone are copied.
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    with atomic_path(path) as part:
        part.touch()
        mode = part.stat().st_mode  # by the umask; save_file would let only the owner read
        try:
            save_file(plain, part, metadata)
        except SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
            raise
        part.chmod(mode)


def _read(path: str | Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()
    except (OSError, SafetensorError) as error:
        raise IntegrityError(f"Cannot read the tensors in {Path(path).name}: {error}") from error


def load_tensors(path: str | Path) -> dict[str, Tensor]:
    return _read(path)[0]


def save_checkpoint(path: Path, model: nn.Module, lr: float, *, frozen_once: bool = False) -> None:
    """Write the model's state, with the learning rate that it was reached at.

    With `frozen_once`, the frozen weights go to `FROZEN` beside the checkpoint's folder, for all
    checkpoints to share. A model with other frozen weights than that file's is written whole.
    """
    frozen = frozen_weights(model)
    if not (frozen_once and frozen and (digest := save_frozen(_beside(path), frozen))):
        save_tensors(path, model.state_dict(), {"lr": repr(float(lr))})
        return
    left_out, state = set(frozen.values()), model.state_dict(keep_vars=True)
    trained = {name: tensor for name, tensor in state.items() if tensor not in left_out}
    save_tensors(path, trained, {_TRAINED_ONLY: json.dumps([float(lr), digest])})


def frozen_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: w for name, w in model.named_parameters() if not w.requires_grad}


def save_frozen(path: Path, frozen: Mapping[str, Tensor]) -> str | None:
    """Store `frozen` unless `path` is taken, and return their hash if that file now holds them."""
    digest = hash_tensors(frozen)
    if not path.exists():
        save_tensors(path, {name: _narrowed(w) for name, w in frozen.items()}, {"sha256": digest})
    return digest if _read(path)[1] == {"sha256": digest} else None


def _narrowed(weight: Tensor) -> Tensor:
    """Return `weight` in 16 bits where that loses nothing, as for a model that was published so."""
    halves = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    exact = (half for half in halves if torch.equal(half.to(weight.dtype), weight))
    return next(exact, weight) if weight.is_floating_point() else weight


def _beside(checkpoint: str | Path) -> Path:
    return Path(os.path.abspath(checkpoint)).parent.parent / FROZEN


def frozen_file(checkpoint: str | Path) -> Path:
    """Return where a checkpoint's frozen weights belong: in its bundle or, if slim, in a cache."""
    beside = _beside(checkpoint)
    if not beside.with_name(SLIM).is_file():
        return beside
    return settings.home() / "frozen" / f"{hash_json(frozen_hash(checkpoint))[:32]}.safetensors"


def frozen_hash(checkpoint: str | Path) -> str | None:
    """Return the hash of the weights that a checkpoint leaves out, if it leaves out any."""
    with suppress(*UNREADABLE, LookupError, TypeError), safe_open(checkpoint, "pt") as file:
        return json.loads(file.metadata()[_TRAINED_ONLY])[1]
    return None


def checkpoint_bytes(path: Path) -> int:
    """Return the size of all that a checkpoint may load."""
    return sum(file.stat().st_size for file in (path, frozen_file(path)) if file.is_file())


def stored_rate(path: Path) -> float | None:
    """Return the learning rate in a file that `save_checkpoint` wrote; None for any other."""
    foreign = suppress(OSError, SafetensorError, LookupError, TypeError, ValueError)
    with foreign, safe_open(path, framework="pt") as file:
        metadata = file.metadata()
        return float(metadata["lr"] if "lr" in metadata else json.loads(metadata[_TRAINED_ONLY])[0])
    return None


def load_checkpoint(model: nn.Module, path: str | Path) -> float:
    """Load a checkpoint into `model`, in place and whole, and return its learning rate."""
    state, metadata = _read(path)
    try:
        if _TRAINED_ONLY in (metadata or {}):
            lr, digest = json.loads(metadata[_TRAINED_ONLY])
            state, metadata = _frozen_state(model, path, digest) | state, {"lr": lr}
        model.load_state_dict(state)
    except (RuntimeError, ValueError, TypeError) as error:
        raise IntegrityError(f"{Path(path).name} does not fit the model: {error}") from error
    return float(metadata["lr"])


def _frozen_state(model: nn.Module, checkpoint: str | Path, digest: str) -> dict[str, Tensor]:
    """Return a checkpoint's frozen weights, a tied one under each of its names in `model`."""
    path = frozen_file(checkpoint)
    state, metadata = _read(path) if path.is_file() else ({}, {})
    if metadata != {"sha256": digest}:
        raise IntegrityError(
            f"{Path(checkpoint).name} holds the trained weights only, and its frozen ones are not "
            f"in {path}. Load it from its bundle, or copy that bundle's {FROZEN} there."
        )
    stored = {weight: state[name] for name, weight in model.named_parameters() if name in state}
    names = model.named_parameters(remove_duplicate=False)
    return state | {name: stored[weight] for name, weight in names if weight in stored}


def hash_tensors(tensors: Mapping[str, Any]) -> str:
    """Return the SHA-256 of names, types, shapes and values, whatever the device or strides.

    In place of a tensor may stand something with its `dtype` and `shape` that yields it in chunks.
    """
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name}:{tensor.dtype}:{list(tensor.shape)};".encode())
        for chunk in [tensor] if isinstance(tensor, Tensor) else tensor:
            if chunk.numel():
                # One element counts as contiguous under any stride, but only 1 gives its bytes.
                flat = chunk.detach().cpu().contiguous().as_strided([chunk.numel()], [1])
                digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
