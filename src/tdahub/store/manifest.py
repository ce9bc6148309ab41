"""The manifest: the size and SHA-256 of every file in a folder, written last."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictInt, TypeAdapter, ValidationError

from tdahub.config import documents
from tdahub.config.documents import check_bytes, read_json
from tdahub.errors import ConfigError, IntegrityError
from tdahub.store.disk import write_bytes

MANIFEST = "manifest.json"
# The weights that a bundle's checkpoints share. Only a bundle with this file needs format 2.
FROZEN = "frozen.safetensors"
# Marks a bundle that leaves out its rows and its pretrained model. Only that needs format 3.
SLIM = "slim.json"
FORMAT_VERSION = 3
MAX_BYTES = 4 * 1024**2
_DOCUMENT_BYTES = {
    ".yaml": documents.MAX_BYTES,
    ".json": documents.JSON_BYTES,
    ".md": documents.JSON_BYTES,
}
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


@dataclass(frozen=True)
class FileEntry:
    sha256: _Digest
    size: Annotated[StrictInt, Field(ge=0)]


@dataclass(frozen=True)
class Manifest:
    fingerprint: _Digest
    files: dict[str, FileEntry]

    def with_file(self, name: str, content: bytes) -> "Manifest":
        entry = FileEntry(hashlib.sha256(content).hexdigest(), len(content))
        return Manifest(self.fingerprint, dict(sorted((self.files | {name: entry}).items())))

    def to_bytes(self) -> bytes:
        version = 3 if SLIM in self.files else 2 if FROZEN in self.files else 1
        document = {"format_version": version, **asdict(self)}
        return json.dumps(document, indent=1).encode() + b"\n"


_MANIFESTS = TypeAdapter(Manifest)


class NewerFormat(IntegrityError):
    """A later tdahub wrote the file. Nothing is wrong with it."""


def format_version(document: Any, latest: int, where: str) -> int:
    """Return the version of a stored `document`, if this tdahub reads it."""
    version = document.get("format_version") if isinstance(document, Mapping) else None
    if type(version) is not int or version < 1:
        raise IntegrityError(f"{where} has no format_version: it is damaged, or not tdahub's.")
    if version > latest:
        raise NewerFormat(
            f"{where} has format_version {version}, and this tdahub reads up to {latest}. "
            "Upgrade tdahub."
        )
    return version


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def list_files(folder: Path) -> dict[str, FileEntry]:
    """Describe the files under `folder`, but for the manifest and hidden ones."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    return {
        name: FileEntry(hash_file(path), path.stat().st_size)
        for name, path in paths.items()
        if path.is_file() and name != MANIFEST and "/." not in f"/{name}"
    }


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_bytes(folder / MANIFEST, manifest.to_bytes())


def read_manifest(folder: Path, name: str | None = None) -> Manifest:
    """Return the manifest of `folder`, which errors call `name`. Its paths all stay inside."""
    name = name or str(folder)
    path, where = folder / MANIFEST, f"{MANIFEST} of {name}"
    if not path.is_file():
        raise IntegrityError(
            f"{name} has no {MANIFEST}: it is not a bundle, or its build did not finish."
        )
    try:
        document = read_json(path, where, max_bytes=MAX_BYTES)
        format_version(document, FORMAT_VERSION, where)
        manifest = _MANIFESTS.validate_python(document)
        for file, entry in manifest.files.items():
            if not re.fullmatch(rf"({_PART}/){{0,7}}{_PART}", file):
                raise IntegrityError(
                    f"{where} lists {file!r:.200}, which is not a path inside the bundle."
                )
            # So that they are refused before anything is downloaded or hashed.
            if "/" not in file and (limit := _DOCUMENT_BYTES.get(Path(file).suffix)):
                check_bytes(entry.size, f"{file} of {name}", limit)
    except ConfigError as error:
        raise IntegrityError(f"The bundle is damaged: {error}") from error
    except ValidationError as error:
        raise IntegrityError(f"{where} is damaged: {error!s:.300}") from None
    return manifest


def damaged_files(folder: Path, manifest: Manifest) -> dict[str, str]:
    """Return each file that differs from its entry, and how."""
    faults = {}
    for name, entry in manifest.files.items():
        path = folder / name
        if not path.is_file():
            faults[name] = "is missing"
        elif (size := path.stat().st_size) != entry.size:
            faults[name] = f"has {size:,} bytes, not {entry.size:,}"
        elif hash_file(path) != entry.sha256:
            faults[name] = "does not match its SHA-256"
    return faults
