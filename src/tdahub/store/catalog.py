"""The bundles that the package carries. Reading this needs neither torch nor the network.

Each has a folder of its documents and results. Tensors lie beside those folders, compressed and
named by their hashes, so that a file which cards share is there once.
"""

import lzma
from contextlib import suppress
from os import PathLike
from pathlib import Path

from tdahub.config import settings
from tdahub.config.builtin import cards_folder
from tdahub.errors import IntegrityError
from tdahub.store.bundle import Bundle, open_bundle
from tdahub.store.disk import write_bytes
from tdahub.store.manifest import MANIFEST, Manifest, hash_file, read_manifest

CATALOG = cards_folder() / "shipped"
TENSORS = "tensors"


def shipped_names() -> list[str]:
    """Return the built-in benchmarks that come with their bundles."""
    return sorted(path.parent.name for path in CATALOG.glob(f"*/{MANIFEST}"))


def is_shipped(bundle: Bundle) -> bool:
    """Return whether the package carries this benchmark, wherever `bundle` came from."""
    name = bundle.card.id
    has_name = name in shipped_names()
    return has_name and read_manifest(CATALOG / name).fingerprint == bundle.fingerprint


def packed_files(name: str, manifest: Manifest) -> dict[str, Path]:
    """Return the place in the package of each file of a bundle, with its manifest last."""
    places = {file: CATALOG / name / file for file in [*manifest.files, MANIFEST]}
    for file, entry in manifest.files.items():
        if file.endswith(".safetensors"):
            places[file] = CATALOG / TENSORS / f"{entry.sha256[:32]}.xz"
    return places


def unpacked(name: str, cache_dir: str | PathLike[str] | None = None) -> Bundle:
    """Return a verified copy of a shipped bundle. One that is missing or damaged is made anew."""
    edition = hash_file(CATALOG / name / MANIFEST)[:12]
    folder = Path(cache_dir or settings.home()).expanduser() / "benchmarks" / edition / name
    with suppress(IntegrityError):
        return open_bundle(folder)
    try:
        for file, source in packed_files(name, read_manifest(CATALOG / name)).items():
            packed, is_tensors = source.read_bytes(), source.parent.name == TENSORS
            write_bytes(folder / file, lzma.decompress(packed) if is_tensors else packed)
    except (OSError, lzma.LZMAError) as error:
        raise IntegrityError(
            f"Cannot unpack {name}: {error}. TDAHUB_HOME must be a folder that you can write to. "
            "If it is, install tdahub again."
        ) from error
    return open_bundle(folder)
