"""Whether code is what it was: a hash of a function, class or object, and all that it reaches."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from tdahub._progress import notice
from tdahub.errors import ConfigError
from tdahub.store.code_pickler import PIN, CodePickler, is_library_name, pinned_version
from tdahub.store.manifest import hash_json
from tdahub.store.packages import hash_package, is_library

PIN_ADVICE = "@tdahub.pin_code(version=...) lets you say when code has changed."
_Code = TypeVar("_Code")
_Reading = tuple[dict[str, str], str, bool]  # the hash of each part, then as in CodeHash
_ABSENT = ("", None)
# By the code that ran, each part that it changed: its hash and value as left, and its first hash.
_own_changes: dict[Any, dict[str, tuple[str, Any, str]]] = {}
_running: dict[tuple[int, bool], _Reading] = {}
_notice_once = cache(notice)


class CodeHash(NamedTuple):
    digest: str
    unread: str  # what the digest does not cover, in words; empty if it covers all
    carried: bool  # whether the code has changed itself since it was as the digest says


def pin_code(*, version: str | int) -> Callable[[_Code], _Code]:
    """Let a class or function count as unchanged for as long as its `version` is the same.

    Caches and builds then look at neither its code nor the values that it reads.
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
