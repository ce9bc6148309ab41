"""Where a card's pretrained model is: on the Hub or in a folder, whole or as an adapter."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

from tdahub._progress import notice
from tdahub.config.card import LOCAL_PREFIX, ModelSpec
from tdahub.config.dataset import HUB_NAME, NAME
from tdahub.errors import ConfigError
from tdahub.models.lora import base_of
from tdahub.models.transformer import CONFIG
from tdahub.models.transformer_args import TransformerArgs
from tdahub.store.manifest import hash_file, hash_json

_FLOATS = ("F64", "F32", "F16", "BF16")


def folder_hash(folder: Path) -> str:
    """Hash the files of a local model that are read, with those of an adapter's local base."""
    files = [
        f for kind in ("json", "txt", "model", "safetensors") for f in folder.glob(f"*.{kind}")
    ]
    hashes = {file.name: hash_file(file) for file in files if file.is_file()}
    base = base_of(folder)
    if base and Path(base[0]).is_dir() and not base_of(Path(base[0])):
        hashes["/base"] = folder_hash(Path(base[0]))
    return hash_json(hashes)


@dataclass(frozen=True)
class ModelFiles:
    """The `folder` of a whole model, and that of an `adapter` on top of it.

    `versions` are Hub commits or hashes of folders: of what the card calls ``pretrained`` and,
    for an adapter whose model is on the Hub, of that ``base``.
    """

    folder: Path
    versions: dict[str, str]
    adapter: Path | None = None

    @classmethod
    def of(
        cls, spec: ModelSpec, args: TransformerArgs, offline: bool, pins: dict[str, str]
    ) -> Self:
        """Find the files. `pins` are earlier `versions`, which overrule any other revision."""
        if args.pretrained.startswith(LOCAL_PREFIX) or (spec.folder and not spec.folder.is_dir()):
            raise ConfigError(
                f"model.args.pretrained, {args.pretrained}, is not a folder here. Give the folder "
                "that save_pretrained wrote, or a model on the Hub as org/name."
            )
        if folder := spec.folder:
            found = cls(folder, {"pretrained": folder_hash(folder)})
        else:
            revision = pins.get("pretrained", args.revision)
            folder = _downloaded(args.pretrained, revision, offline, "model.args.revision")
            found = cls(folder, {"pretrained": folder.name})
        if not (base := base_of(folder)):
            return found
        name, revision = base
        if spec.folder and Path(name).is_dir():
            found = replace(found, folder=Path(name), adapter=folder)
        elif re.fullmatch(f"{HUB_NAME}|{NAME}", name):
            whole = _downloaded(name, pins.get("base", revision), offline, "the adapter's revision")
            found = cls(whole, found.versions | {"base": whole.name}, folder)
        if not found.adapter or base_of(found.folder):
            raise ConfigError(
                f"The adapter {args.pretrained} is for {name!r:.200}, which is no whole model here "
                "or on the Hub. Mend base_model_name_or_path in its adapter_config.json."
            )
        return found

    def with_file(self, name: str) -> Path:
        """Return the folder whose file `name` counts: an adapter may bring its own tokenizer."""
        return self.adapter if self.adapter and (self.adapter / name).is_file() else self.folder

    def settings(self) -> dict[str, Any]:
        return json.loads((self.folder / CONFIG).read_bytes())

    def is_quantized(self) -> bool:
        """Say whether the weights mean nothing without scales, which loading would leave out."""
        for path in self.folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                matrices = (name for name in file.offset_keys() if name.endswith("weight"))
                if any(file.get_slice(name).get_dtype() not in _FLOATS for name in matrices):
                    return True
        return bool(self.settings().get("quantization_config"))


def _downloaded(name: str, revision: str | None, offline: bool, key: str) -> Path:
    from tdahub.hub.models import download_model

    folder = download_model(name, revision, offline=offline)
    if revision != folder.name:
        notice(f"Using {name} at {folder.name}. Pin it with {key}.")
    return folder
