"""Sealed truth: subsets drawn from a secret and kept outside the bundle, which holds their hash.

A sealed folder holds ``secret.json``, a ``cache`` of finished jobs, and the truth as
``<sha256>.safetensors``. With that name, no later build can overwrite what a bundle refers to.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from filelock import FileLock

from tdahub.config.documents import read_json
from tdahub.errors import ConfigError, IntegrityError
from tdahub.store.bundle import Bundle, write_json
from tdahub.store.manifest import format_version, hash_file
from tdahub.store.tensors import load_tensors, save_tensors

Folder = str | os.PathLike[str]

SEAL = "seal.json"
FORMAT_VERSION = 1
_SECRET = "secret.json"


@dataclass(frozen=True)
class Vault:
    folder: Path
    secret: int = field(repr=False)

    @property
    def cache_root(self) -> Path:
        """Sealed jobs stay out of the shared cache, where others could read or recognise them."""
        return self.folder / "cache"

    def seal(self, truth: Mapping[str, torch.Tensor], bundle_folder: Path) -> None:
        """Keep `truth` here, and write its hash into the bundle."""
        # Few rows have few subsets. With the salt, trying them all against the hash finds nothing.
        salt = torch.tensor(list(hashlib.sha256(b"salt%x" % self.secret).digest())).byte()
        scratch = self.folder / f".{secrets.token_hex(4)}.part"
        save_tensors(scratch, {**truth, "salt": salt})
        sha256 = hash_file(scratch)
        scratch.replace(self.folder / f"{sha256}.safetensors")
        write_json(bundle_folder / SEAL, {"format_version": FORMAT_VERSION, "sha256": sha256})


def open_vault(destination: Path, sealed_dir: Folder | None, *, create: bool) -> Vault:
    """Return the vault of the bundle at `destination`; shards and resumed builds share its secret.

    Without `create`, a vault that does not exist yet gets a secret that is never written.
    """
    folder = Path(sealed_dir).expanduser() if sealed_dir else _beside(destination)
    places = (destination, destination.with_name(f".{destination.name}.building"))
    if any(folder.resolve().is_relative_to(place.resolve()) for place in places):
        raise ConfigError(
            f"sealed_dir {folder} is inside the bundle, which gets published. Put it elsewhere."
        )
    path = folder / _SECRET
    if create:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not path.exists():
                secret = secrets.token_hex(32)
                write_json(path, {"format_version": FORMAT_VERSION, "secret": secret})
                path.chmod(0o600)
    elif not path.exists():
        return Vault(folder, secrets.randbits(256))
    return Vault(folder, int(_read_hex(path, "secret"), 16))


def read_seal(bundle: Bundle) -> str:
    return _read_hex(bundle.file(SEAL), "sha256")


def unseal(bundle: Bundle, sealed_dir: Folder | None) -> dict[str, torch.Tensor]:
    """Return the sealed masks and logits of `bundle`, after checking them against its hash."""
    sha256, bench_id = read_seal(bundle), bundle.card.id
    root = Path(sealed_dir).expanduser() if sealed_dir else _beside(bundle.path)
    name = f"{sha256}.safetensors"
    path = next(iter([*root.glob(name), *root.glob(f"*.sealed/{name}")]), None)
    if path is None:
        raise IntegrityError(
            f"{root} does not hold the sealed truth of this build of {bench_id}, the file {name}. "
            "Give the sealed_dir that the bundle was built with."
        )
    if hash_file(path) != sha256:
        raise IntegrityError(
            f"The sealed truth {path} does not match the hash in the bundle {bench_id}. "
            "Restore it from a copy."
        )
    return load_tensors(path)


def _beside(bundle_folder: Path) -> Path:
    return bundle_folder.with_name(f"{bundle_folder.name}.sealed")


def _read_hex(path: Path, key: str) -> str:
    """Return the 256 bits under `key`. No error quotes the file, which may hold the secret."""
    try:
        document = read_json(path)
        format_version(document, FORMAT_VERSION, str(path))
        if re.fullmatch("[0-9a-f]{64}", document[key]):
            return document[key]
    except (ConfigError, KeyError, TypeError):
        pass
    raise IntegrityError(f"{path} is damaged. Restore it from a copy.")
