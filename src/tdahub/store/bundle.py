"""The bundle: a built benchmark as a folder of verified files."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdahub.config.builtin import CREDIT_KEYS
from tdahub.config.card import PLACEMENT_KEYS, Card
from tdahub.config.documents import check_bytes, read_json, read_yaml
from tdahub.errors import ConfigError, IntegrityError
from tdahub.store.disk import exclusive, write_bytes, write_text
from tdahub.store.manifest import (
    MANIFEST,
    SLIM,
    FileEntry,
    Manifest,
    damaged_files,
    format_version,
    hash_json,
    list_files,
    read_manifest,
    write_manifest,
)

README = "README.md"
CONFIG = "config.yaml"
DATA = "data.json"
TRUTH = "truth.safetensors"
EVIDENCE = "evidence.json"
AUDIT = "audit.json"
CREDIT = "credit.json"  # the card's authors and citation, which may change after the build
CHECKPOINTS = "checkpoints"
MODEL = "model"  # a transformer's settings and tokenizer


@dataclass(frozen=True)
class Bundle:
    """A folder whose files have been checked against its manifest."""

    path: Path
    manifest: Manifest
    card: Card

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def is_slim(self) -> bool:
        """Whether its rows and its pretrained model are only pinned, as in a shipped bundle."""
        return SLIM in self.manifest.files

    @property
    def checkpoints(self) -> list[Path]:
        return self.files_in(CHECKPOINTS)

    def file(self, name: str) -> Path:
        """Return the path of a file. One that the manifest does not cover is never read."""
        if name not in self.manifest.files:
            raise IntegrityError(f"The bundle {self.card.id} lacks {name}. Build it again.")
        return self.path / name

    def files_in(self, folder: str) -> list[Path]:
        names = sorted(name for name in self.manifest.files if name.startswith(f"{folder}/"))
        return [self.path / name for name in names]

    def hash_of(self, folder: str) -> str:
        """Return one hash of the files in `folder`, such as the checkpoints."""
        names = (path.relative_to(self.path).as_posix() for path in self.files_in(folder))
        return hash_json([self.manifest.files[name].sha256 for name in names])

    def read_json(self, name: str) -> Any:
        with self._reading():
            return read_json(self.file(name), name)

    def read_text(self, name: str, max_bytes: int) -> str:
        with self._reading():
            check_bytes(self.file(name).stat().st_size, name, max_bytes)
            return self.file(name).read_bytes().decode()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, UnicodeDecodeError) as error:
            raise IntegrityError(f"Cannot read the bundle {self.card.id}: {error}") from None


def build_locally(bundle: Bundle) -> str:
    """Say what to do when what a slim bundle pins cannot be had."""
    name = bundle.card.id
    return (
        f"To build on what you have, run `tdahub build {name} --out local` and use local/{name}, "
        "whose scores are local."
    )


def write_json(path: Path, document: Any) -> None:
    write_text(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def fingerprint(folder: Path, files: dict[str, FileEntry]) -> str:
    """Hash the card, the data's content, the tensors, and a transformer's settings and tokenizer.

    The card is hashed as stored, so that keys which later releases add change nothing. That of a
    slim bundle may be described anew, since everyone's results rest on its fingerprint.
    """
    ignored = PLACEMENT_KEYS | ({"description", "license"} if SLIM in files else set())
    card, data = read_yaml(folder / CONFIG), read_json(folder / DATA, DATA)
    return hash_json(
        {
            "card": {key: value for key, value in card.items() if key not in ignored},
            "data": {role: reference["sha256"] for role, reference in data.items()},
            "tensors": {
                name: entry.sha256
                for name, entry in files.items()
                if name.endswith(".safetensors") or name.startswith(f"{MODEL}/")
            },
        }
    )


def finish_bundle(folder: Path, readme: Callable[[str], str] | None = None) -> None:
    """Write the `readme` for the fingerprint, then the manifest, which makes `folder` a bundle."""
    files = list_files(folder)
    manifest = Manifest(fingerprint(folder, files), files)
    if readme:
        write_text(folder / README, text := readme(manifest.fingerprint))
        manifest = manifest.with_file(README, text.encode())
    write_manifest(folder, manifest)


def attach(
    folder: Path,
    name: str,
    document: Any,
    new: Mapping[str, bytes] | None = None,
    obsolete: Collection[str] = (),
) -> None:
    """Add a JSON file to a finished bundle or replace it, with the `new` files that it names.

    A file that the manifest lists cannot change, so the document first joins under a spare name.
    After each step the bundle is whole, and has the old document or the new one. The `obsolete`
    files are those that only the old one names.
    """
    spare = f"new.{name}"
    with exclusive(folder.with_name(f".{folder.name}.lock"), f"writing to {folder.name}"):
        manifest = read_manifest(folder)
        gone = {name, spare, *obsolete}
        files = {file: entry for file, entry in manifest.files.items() if file not in gone}
        others = Manifest(manifest.fingerprint, files)
        for file, content in (new or {}).items():
            write_bytes(folder / file, content)
            others = others.with_file(file, content)
        for file in [spare, name] if name in manifest.files else [name]:
            write_json(folder / file, document)
            write_manifest(folder, others.with_file(file, (folder / file).read_bytes()))
        for file in gone - {name}:
            (folder / file).unlink(missing_ok=True)


def attached_name(manifest: Manifest, name: str) -> str | None:
    """Return the name under which `attach` has left a document, even if it was stopped."""
    return next((file for file in (name, f"new.{name}") if file in manifest.files), None)


def credited(bundle: Bundle, card: Card) -> Bundle:
    """Return `bundle` with the authors and the citation of `card`, which it then keeps."""
    credit = {key: getattr(card, key) for key in sorted(CREDIT_KEYS)}
    if all(getattr(bundle.card, key) == value for key, value in credit.items()):
        return bundle
    attach(bundle.path, CREDIT, {"format_version": 1, **credit})
    return open_bundle(bundle.path)


def _credit(folder: Path, manifest: Manifest) -> dict[str, Any]:
    if not (name := attached_name(manifest, CREDIT)):
        return {}
    format_version(document := read_json(folder / name, CREDIT), 1, CREDIT)
    return {key: document[key] for key in CREDIT_KEYS}


def open_bundle(folder: Path, name: str | None = None) -> Bundle:
    """Verify every file of the bundle in `folder`, which errors call `name`."""
    name = name or str(folder)
    manifest = read_manifest(folder, name)
    faults = damaged_files(folder, manifest)
    for required in {README, CONFIG, DATA, TRUTH, EVIDENCE} - manifest.files.keys():
        faults[required] = f"is not listed in {MANIFEST}"
    if faults:
        listed = "; ".join(f"{file} {fault}" for file, fault in sorted(faults.items())[:5])
        raise IntegrityError(
            f"The bundle {name} is damaged: {listed}. Delete it, then build or download it again."
        )
    try:
        card = Card.parse(read_yaml(folder / CONFIG) | _credit(folder, manifest), CONFIG)
        intact = fingerprint(folder, manifest.files) == manifest.fingerprint
    except (ConfigError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise IntegrityError(
            f"Cannot read the bundle {name}; a newer tdahub may have built it. {error}"
        ) from error
    if not intact:
        raise IntegrityError(f"The bundle {name} does not match the fingerprint in its {MANIFEST}.")
    # Nothing in a bundle may name a local path.
    return Bundle(folder.absolute(), manifest, card.model_copy(update={"bench_save_dir": None}))
