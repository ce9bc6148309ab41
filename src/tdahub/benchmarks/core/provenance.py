"""What a result records of the method behind it. Results are shared: no path, no secret."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

_SECRET_NAME = re.compile(r"(^|[_-])(token|key|apikey|secret|password|authorization)$", re.I)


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
    if isinstance(value, Mapping):
        return described(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _is_path(text: str) -> bool:
    if PureWindowsPath(text).root or text.startswith(("~/", "./", "../")):
        return True
    return os.sep in text and os.path.exists(text)
