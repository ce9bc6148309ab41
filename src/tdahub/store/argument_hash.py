"""The hash of an explainer's arguments in a cache key.

Plain data has the same hash in every release and Python. Anything else counts as code does.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tdahub.config.strict import Strict
from tdahub.errors import CacheError
from tdahub.store.code_hash import PIN_ADVICE, read_code
from tdahub.store.code_pickler import is_library_name, named_path
from tdahub.store.manifest import hash_file, hash_json
from tdahub.store.tensors import hash_tensors

_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)


class Arguments:
    """Their `digest`, and the `objects` among them that are not plain data."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.objects: list[Any] = []
        self.carried = False  # see CodeHash
        described = {}
        for name, value in arguments.items():
            described[str(name)] = self._describe(name, value)
        self.digest = hash_json(described)

    def _describe(self, name: str, value: Any, depth: int = 32) -> Any:
        def inner(*parts: Any) -> list[Any]:
            return [self._describe(name, part, depth - 1) for part in parts]

        value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        kind = type(value) if depth else None
        if (path := named_path(value)) and not path.is_dir():
            return ["file", hash_file(path)] if path.is_file() else ["path", str(path)]
        if kind in _LITERALS and not path:
            return repr(value)
        if kind in (torch.Tensor, torch.nn.Parameter) and not (value.is_meta or value.is_quantized):
            dense = value.to_dense().resolve_conj()
            return ["tensor", str(value.layout), value.requires_grad, hash_tensors({"": dense})]
        if kind is np.ndarray and not value.dtype.hasobject:
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return ["array", str(value.dtype), value.shape, hash_tensors({"": raw})]
        if kind in (dict, OrderedDict):
            pairs = [inner(*pair) for pair in value.items()]
            # The order of a plain dict is an accident of typing; that of an OrderedDict is meant.
            return ["dict", sorted(pairs, key=hash_json) if kind is dict else pairs]
        if kind in (list, tuple, torch.Size):
            return ["list", inner(*value)]
        if kind in (set, frozenset):
            return ["set", sorted(inner(*value), key=hash_json)]
        if is_library_name(value):
            return ["library", f"{value.__module__}.{value.__qualname__}"]
        if kind and isinstance(value, Strict):
            return ["object", f"{kind.__module__}.{kind.__qualname__}", inner(dict(value))]
        digest, unread, carried = read_code(value, files=True)
        if unread:
            raise CacheError(
                f"expl_kwargs[{name!r}] cannot be part of a cache key: it is or uses "
                f"{unread}. Pass files and what can be pickled, or run without the cache. "
                f"{PIN_ADVICE}"
            )
        self.objects.append(value)
        self.carried |= carried
        return ["code", digest]


def hash_arguments(arguments: Mapping[str, Any]) -> str:
    return Arguments(arguments).digest
