"""A pickle of code and all that it reaches, made to be hashed and never loaded.

It is cloudpickle's, less what differs between two runs of one script: line numbers, the order of
sets, and the identities of classes, strings and storages. Libraries count by name.
"""

import ast
import dis
import hashlib
import os
import random
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, reduce
from importlib.util import find_spec
from pathlib import Path
from pickle import PicklingError
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch

from tdahub.store.manifest import hash_file, hash_json
from tdahub.store.tensors import hash_tensors

PIN = "__tdahub_version__"
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
# What Python and libraries note on an object: places, ids, and what follows from the rest.
_NOTES = (
    *("__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "__annotat"),
    *("__classdict", "_abc_impl", "__signature__", "__pydantic_core", "__pydantic_parent"),
    *("__pydantic_validator", "__pydantic_serializer", "__pydantic_setattr"),
    *("_original_object_hash", "_stop_words_id", "_torchdynamo_wrapper_id", "cls_ref"),
)
# Code that uses one of these can read any value of a module, or any module, without naming it.
_LISTING, _IMPORTING = {"vars", "dir", "__dict__"}, {"import_module", "__import__"}
# tdahub seeds these before it runs anything. `from random import shuffle` reaches one.
_SEEDED = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


def _places(module: str) -> list[Path]:
    """Return the folders of a package, or the file of a module."""
    try:
        spec = find_spec(module)
    except (ValueError, ImportError):  # made at run time
        return []
    if spec is None:
        return []
    return [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]


@cache
def is_library(module: str) -> bool:
    """Return whether a module is part of Python, of tdahub or of an installed package."""
    top = module.partition(".")[0]
    return top == "tdahub" or any(
        str(place) in ("built-in", "frozen")
        or place.is_relative_to(sysconfig.get_path("stdlib"))
        or {"site-packages", "dist-packages"} & set(place.parts)
        for place in (_places(top) if top != "__main__" else [])
    )


@cache
def hash_package(name: str) -> str:
    """Hash the Python files of a package, once in a process, as it is imported once."""
    files = [file for place in _places(name) for file in [place, *sorted(place.rglob("*.py"))]]
    return hash_json([hash_file(file) for file in files if file.is_file()])


def hash_source(file: Path) -> str:
    """Hash a module's file, without its comments and layout."""
    return _hash_syntax(file.read_bytes()) if file.suffix == ".py" else hash_file(file)


@cache
def _hash_syntax(source: bytes) -> str:
    try:
        return hash_json(ast.dump(ast.parse(source)))
    except SyntaxError:  # It is being edited.
        return hash_json(source.hex())


class CodePickler(cloudpickle.Pickler):
    """Hashes `root` in `parts`, one for each variable, attribute and item of a dict.

    `unread` names what cannot be pickled, and `identity` tells this code, whatever its values,
    from other code in this process. With `files`, a path counts by the content of its file.
    """

    def __init__(self, root: Any, *, files: bool = False) -> None:
        self._digest = hashlib.sha256()
        super().__init__(SimpleNamespace(write=lambda data: self._digest.update(data)), protocol=5)
        self.fast = True  # Pickle's own memo would tell equal strings apart.
        self.parts: dict[str, tuple[str, Any]] = {}
        self.unread: set[str] = set()
        self.identity: frozenset[Any] = frozenset([type(root).__name__, files])
        self._root, self._files = root, files
        self._literals: set[Any] = set()
        self._seen: dict[int, tuple[str, Any]] = {id(each): ("", each) for each in _SEEDED}
        self._words: set[str] = set()
        self._scopes: dict[str, dict[str, Any]] = {}
        waiting = self._waiting = [("", root)]
        while waiting:
            for self._path, value in waiting:
                self._digest, self._counts = hashlib.sha256(), Counter[str]()
                try:
                    self.dump(value)
                except PicklingError as error:
                    self.unread.add(str(error))
                self.parts[self._path] = self._digest.hexdigest(), value
            # Of a user's module, whatever is named anywhere may be read.
            waiting[:] = [
                (f"{module}/{name}", scope[name])
                for module, scope in self._scopes.items()
                for name in sorted(scope if self._words & _LISTING else self._words & scope.keys())
                if f"{module}/{name}" not in self.parts and not name.startswith("__")
            ]

    def persistent_id(self, value: Any) -> Any:
        """Return what stands for `value`, or None to have it pickled."""
        kind = type(value)
        if kind is str:
            self._words.add(value)
        literal = kind is str and value in self._literals  # such as the name of a log
        if self._files and not literal and (path := named_path(value)) and path.exists():
            if path.is_file():
                return hash_file(path).encode()
            # In an object a string may only be a note, as where a model was loaded from.
            if kind is not str or value is self._root:
                self.unread.add("a folder, whose content may change")
        if kind in (str, bytes, int, float, bool, tuple, type(None)) or issubclass(kind, np.dtype):
            return None
        if kind in (set, frozenset):
            return kind, *sorted(value, key=repr)
        if id(value) in self._seen:
            return self._seen[id(value)][0].encode()
        self._counts[kind.__name__] += 1
        place = f"{self._path}/{kind.__name__} {self._counts[kind.__name__]}"
        self._seen[id(value)] = place, value
        if kind is dict and all(type(key) is str for key in value):
            # In a pydantic object's state, unlike in a class, "__dict__" holds the values.
            notes = _NOTES if type(value.get("__dict__")) is dict else ("__dict__", *_NOTES)
            keys = tuple(key for key in value if not key.startswith(notes))
            self._waiting += [(f"{place}:/", keys), *((f"{place}/{k}", value[k]) for k in keys)]
            return 0
        return None

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        try:
            if described := self._described(value):
                return tuple, described
            reducer = self.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:  # of any kind, from any class's own way to pickle
            self.unread.add(f"an object of type {type(value).__name__}")
            return tuple, (type(value),)
        if isinstance(reduced, str):  # by its name, as `functools.cache` has it
            source = self._source(str(getattr(value, "__module__", None)))
            return tuple, (source, reduced, getattr(value, "__wrapped__", None))
        return tuple, (*reduced[:3], *(list(items or ()) for items in reduced[3:5]))

    def _described(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._scopes[value.__name__] = vars(value)
            return (self._source(value.__name__),)
        if version := pinned_version(value):
            return getattr(value, "__qualname__", type(value).__qualname__), version
        if is_library_name(value) or (isinstance(value, type) and value.__flags__ & _WRITTEN_IN_C):
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            source = self._source(value.__module__)
            return source, value.__qualname__, type(value), value.__bases__, dict(vars(value))
        if isinstance(value, FunctionType):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            state = value.__defaults__, value.__kwdefaults__, vars(value), cells
            return value.__code__, *state, *self._reads(value)
        if isinstance(value, CodeType):
            self.identity |= {(value.co_code, value.co_names)}
            self._literals.update(value.co_consts)
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            names = value.co_names, value.co_varnames, value.co_freevars
            return *counts, *names, value.co_exceptiontable, _steps(value)
        if isinstance(value, torch.Tensor):
            values = hash_tensors({"": value.to_dense().resolve_conj()})
            return type(value), str(value.layout), value.requires_grad, values, vars(value)
        if isinstance(value, TypeVar):
            return (value.__name__,)
        return (value.func,) if isinstance(value, cached_property) else None

    def _reads(self, function: FunctionType) -> tuple[Any, ...]:
        """Return the source of a user's function's module, its globals and its own imports."""
        scope, module = function.__globals__, str(function.__globals__.get("__name__"))
        if is_library(module):
            return ()
        self.identity |= {id(scope)}
        read, imported = {}, []
        for code in _nested(function.__code__):
            if _IMPORTING.intersection(code.co_names):
                self.unread.add("a module that it imports by a name in a string")
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for index, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                    read[step.argval] = scope[step.argval]
                elif step.opname == "LOAD_GLOBAL" and step.argval in ("globals", "eval", "exec"):
                    self._scopes[module] = scope
                elif step.opname == "IMPORT_NAME":
                    level, names = (each.argval for each in steps[index - 2 : index])
                    if level or not is_library(step.argval):
                        with suppress(ImportError):
                            imported.append(__import__(step.argval, scope, {}, names, level))
        return self._source(module), read, imported

    @staticmethod
    def _source(module: str) -> tuple[str, str | None]:
        """A script's file does not count: it also holds what is done with the results."""
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        counts = module != "__main__" and not is_library(module) and file.is_file()
        return module, hash_source(file) if counts else None


def pinned_version(code: Any) -> str | None:
    """Return the version of `code` itself. A subclass or a wrapper is other code."""
    owner, version = vars(code).get(PIN, (0, None)) if hasattr(code, "__dict__") else (0, None)
    return version if owner is code else None


def named_path(value: Any) -> Path | None:
    """Return the path that `value` is, or the file or folder that it plainly names."""
    if isinstance(value, os.PathLike):
        return Path(value).expanduser()
    if isinstance(value, str) and "\0" not in value and value.strip(os.sep):
        path = os.path.expanduser(value)
        if (os.sep in value and os.path.exists(path)) or ("." in value and os.path.isfile(path)):
            return Path(path)
    return None


def is_library_name(code: Any) -> bool:
    """Return whether `code` is a function or class, and what its name means in a library."""
    if isinstance(code, type | FunctionType):
        with suppress(KeyError, AttributeError):
            home = code.__module__ if isinstance(code, type) else code.__globals__["__name__"]
            found = reduce(getattr, code.__qualname__.split("."), sys.modules[code.__module__])
            return found is code and is_library(home)
    return False


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> tuple[Any, ...]:
    """Return the instructions, but for the one by which a class notes its line."""
    steps = list(dis.get_instructions(code))
    return tuple(
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg)
        for step, following in zip(steps, [*steps[1:], steps[0]], strict=True)
        if following.argval != "__firstlineno__"
    )
