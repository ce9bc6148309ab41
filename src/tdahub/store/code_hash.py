"""Whether code, or an explainer's arguments, are what they were: hashes of all that they reach."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tdahub._progress import notice
from tdahub.config.strict import Strict
from tdahub.errors import CacheError, ConfigError
from tdahub.store.code_pickler import (
    PIN,
    CodePickler,
    hash_package,
    is_library,
    is_library_name,
    named_path,
    pinned_version,
)
from tdahub.store.manifest import hash_file, hash_json
from tdahub.store.tensors import hash_tensors

PIN_ADVICE = "@tdahub.pin_code(version=...) lets you say when code has changed."
_Code = TypeVar("_Code")
_Reading = tuple[dict[str, str], str, bool]  # the hash of each part, then as in CodeHash
_ABSENT = ("", None)
# By the code that ran, each part that it changed: its hash and value as left, and its first hash.
_own_changes: dict[Any, dict[str, tuple[str, Any, str]]] = {}
_running: dict[tuple[int, bool], _Reading] = {}
_notice_once = cache(notice)
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)


class CodeHash(NamedTuple):
    digest: str
    unread: str  # what the digest does not cover, in words; empty if it covers all
    carried: bool  # whether the code has changed itself since it was as the digest says


def pin_code(*, version: str | int) -> Callable[[_Code], _Code]:
    """Let a class or function count as unchanged for as long as its `version` is the same.

    Caches and builds then look at neither its code nor the values that it reads. Pin it before its
    first use, since the pin itself changes the hash.
    """
    if not isinstance(version, str | int) or version == "":
        raise ConfigError(f"version must be a name or a whole number, not {version!r:.60}.")

    def pin(code: _Code) -> _Code:
        if not hasattr(code, "__dict__") or hasattr(code, "__self__") or is_library_name(code):
            raise ConfigError(f"Pin a class or function of your own, not {code!r:.80}.")
        setattr(code, PIN, (code, str(version)))
        return code

    return pin


def read_code(code: Any, packages: Sequence[str] = (), *, files: bool = False) -> CodeHash:
    """Hash `code`, the package that defines it, and the `packages` that it runs on.

    `files` is for an argument: a path in it counts by content, and its package by name.
    """
    hashes, unread, carried = _running.get((id(code), files)) or _as_given(code, files)
    while isinstance(code, partial) and not pinned_version(code):
        code = code.func
    home = str(getattr(code, "__module__", None)).partition(".")[0]
    if not files and home != "tdahub" and is_library(home):
        packages = [*packages, home]
    sources = [] if pinned_version(code) else [hash_package(name) for name in packages]
    return CodeHash(hash_json([hashes, sources]), unread, carried)


def hash_code(code: Any) -> str:
    """Return the hash of `code`, with a warning if some of it cannot be read."""
    digest, unread, _ = read_code(code)
    if unread:
        name = getattr(code, "__qualname__", type(code).__qualname__)
        warnings.warn(
            f"{name} uses {unread}, which cannot be pickled, so a change in that would go "
            f"unnoticed. {PIN_ADVICE}",
            stacklevel=2,
        )
    return digest


@contextmanager
def running(*codes: Any, files: bool = False) -> Iterator[None]:
    """Keep the hashes of `codes` through what they change themselves, such as a list of losses."""
    with ExitStack() as stack:
        for code in codes:
            if code is not None and (id(code), files) not in _running:
                given, *_ = _running[id(code), files] = _as_given(code, files)
                stack.callback(_note_changes, code, files, given)
        yield


def any_code_changes_itself() -> bool:
    return any(_own_changes.values())


def _note_changes(code: Any, files: bool, given: dict[str, str]) -> None:
    _running.pop((id(code), files), None)
    left = CodePickler(code, files=files)
    _own_changes[left.identity] = {
        part: (*left.parts.get(part, _ABSENT), given.get(part, ""))
        for part in left.parts | given
        if left.parts.get(part, _ABSENT)[0] != given.get(part, "")
    }


def _as_given(code: Any, files: bool) -> _Reading:
    """Read `code`, with its own last changes taken back."""
    pickled = CodePickler(code, files=files)
    hashes, names = {part: digest for part, (digest, _) in pickled.parts.items()}, set()
    for part, (left, value, given) in _own_changes.get(pickled.identity, {}).items():
        digest, now = pickled.parts.get(part, _ABSENT)
        # A sweep may set the very rate that a run has decayed to.
        if digest == left and (now is value or not isinstance(now, float)):
            hashes[part] = given
            names.add(part.rpartition("/")[2])
    if shown := ", ".join(sorted(names - {""})[:5]):
        _notice_once(
            f"Your code set {shown} itself when it last ran. That is not taken for an edit."
        )
    present = {part: digest for part, digest in hashes.items() if digest}
    return present, " and ".join(sorted(pickled.unread)), bool(names)


class Arguments:
    """Their `digest`, and the `objects` among them that are not plain data."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.objects: list[Any] = []
        self.carried = False  # see CodeHash
        described = {str(name): self._describe(name, value) for name, value in arguments.items()}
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
