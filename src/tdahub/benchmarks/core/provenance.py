"""What a result records of its method and its build. Results are shared: no path, no secret."""

import math
import os
import platform
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.config.card import PLACEMENT_KEYS
from tdahub.store.bundle import DATA, EVIDENCE, Bundle

_SECRET_NAME = re.compile(r"(^|[_-])(token|key|apikey|secret|password|authorization)$", re.I)


def data_hashes(bundle: Bundle) -> dict[str, str]:
    return {role: reference["sha256"] for role, reference in bundle.read_json(DATA).items()}


def recipe_of(bench: LoadedBenchmark) -> dict[str, Any]:
    """Return the card, the rows and the code that made a build, less what its seed changes."""
    card, origin = bench.task.card.stored(), bench.bundle.read_json(EVIDENCE).get("origin", {})
    ignored = {"id", "seed", "explanations_group", *PLACEMENT_KEYS}
    return {
        **{key: value for key, value in card.to_dict().items() if key not in ignored},
        **{f"the {role} rows": digest for role, digest in data_hashes(bench.bundle).items()},
        **{f"the {part}": digest for part, digest in origin.items() if part != "checkpoints"},
    }


def hardware(device: torch.device) -> str:
    """Name what a method runs on. Times compare only where this is the same."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{_processor()}, {threads} thread{'s' * (threads > 1)}"


@cache
def _processor() -> str:
    linux = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", linux.read_text()) if linux.is_file() else None
    return named[1] if named else platform.processor() or platform.machine()


def qualified_name(cls: Any) -> str:
    named = cls if hasattr(cls, "__qualname__") else type(cls)
    return f"{named.__module__}.{named.__qualname__}"


def described(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `arguments` as JSON values, with a placeholder for each path, secret and object."""
    return {
        str(name): "<secret>" if _SECRET_NAME.search(str(name)) else _plain(value)
        for name, value in (arguments or {}).items()
        if name != "cache_dir"
    }


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str) and value.startswith(("hf_", "sk-")):
        return "<secret>"
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _is_path(value)):
        return "<path>"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return described(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _is_path(text: str) -> bool:
    if PureWindowsPath(text).root or text.startswith(("~/", "./", "../")):
        return True
    return os.sep in text and os.path.exists(text)
