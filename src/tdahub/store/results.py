"""The results that a bundle holds, outside its fingerprint, as plain data.

``results.json`` lists them with their scores, and names a compressed file for each. Those files
are named by their content, so that adding or replacing a result changes no other.
"""

import hashlib
import json
import lzma
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tdahub.config.documents import LARGE_JSON_BYTES, parse_json, read_json
from tdahub.errors import ConfigError, IntegrityError
from tdahub.store.bundle import Bundle, attach, attached_name
from tdahub.store.manifest import format_version, read_manifest

INDEX, FOLDER = "results.json", "results"
FORMAT_VERSION = 1


class Listed(BaseModel):
    """A method in the index: its `score` and `file`, or else its `refusal`."""

    score: float | None = None
    higher_is_better: bool | None = None
    queries: int | None = None
    baseline: bool = False
    file: str | None = None
    refusal: str | None = None


def listed_results(folder: Path) -> dict[str, Listed]:
    """Return the index of the bundle in `folder`, which may be in the package's catalog."""
    if not (name := attached_name(read_manifest(folder), INDEX)):
        return {}
    where = f"{INDEX} of {folder.name}"
    try:
        format_version(document := read_json(folder / name, where), FORMAT_VERSION, where)
        return {method: Listed(**entry) for method, entry in document["methods"].items()}
    except (ConfigError, ValidationError, KeyError, TypeError, AttributeError) as error:
        raise IntegrityError(f"{where} is damaged: {error!s:.300}") from None


def read_document(bundle: Bundle, entry: Listed) -> Any:
    # It may have been saved since the bundle was opened.
    bundle, file = replace(bundle, manifest=read_manifest(bundle.path)), str(entry.file)
    where, packed = f"{file} of {bundle.card.id}", bundle.file(file).read_bytes()
    try:
        content = lzma.LZMADecompressor(memlimit=2**27).decompress(packed, LARGE_JSON_BYTES + 1)
        return parse_json(content, where, max_bytes=LARGE_JSON_BYTES)
    except (ConfigError, lzma.LZMAError) as error:
        raise IntegrityError(f"Cannot read {where}: {error}") from None


def compressed(document: Any) -> tuple[str, bytes]:
    """Return the name and the content of a result's file."""
    content = lzma.compress(json.dumps(document, allow_nan=False, separators=(",", ":")).encode())
    return f"{FOLDER}/{hashlib.sha256(content).hexdigest()[:16]}.json.xz", content


def write_results(folder: Path, listed: Mapping[str, Listed], new: Mapping[str, bytes]) -> None:
    """Add the `new` files, make `listed` the index, and remove the files that it does not name."""
    methods = {name: entry.model_dump(exclude_defaults=True) for name, entry in listed.items()}
    present = {file for file in read_manifest(folder).files if file.startswith(f"{FOLDER}/")}
    obsolete = present - {entry.file for entry in listed.values()}
    attach(folder, INDEX, {"format_version": FORMAT_VERSION, "methods": methods}, new, obsolete)
