"""Whose a module is, and hashes of source files."""

import ast
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tdahub.store.manifest import hash_file, hash_json


def _places(module: str) -> list[Path]:
    """Return the folders of a package, or the file of a module."""
    try:
        spec = find_spec(module)
    except (ValueError, ImportError):  # made at run time
        return []
    return (
        [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]
        if spec
        else []
    )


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
