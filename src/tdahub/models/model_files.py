"""Where a card's pretrained model is: on the Hub or in a folder, whole or as an adapter."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

from tdahub._progress import notice
from tdahub.config.card import LOCAL_PREFIX, ModelSpec
from tdahub.config.dataset import HUB_NAME, NAME
from tdahub.config.documents import read_json
from tdahub.errors import ConfigError
from tdahub.models.lora import ADAPTER_CONFIG, base_of
from tdahub.models.transformer import CONFIG
from tdahub.models.transformer_args import TransformerArgs
from tdahub.store.manifest import hash_file, hash_json

_FLOATS = ("F64", "F32", "F16", "BF16")
# A bundle of format 1 or 2 may hold a hash of the first kinds of file alone.
_FIRST_KINDS = ("*.json", "*.txt", "*.model", "*.safetensors")
_KINDS = (*_FIRST_KINDS, "*.jinja", "additional_chat_templates/*", "*.tiktoken", "*.spm", "*.codes")


def folder_hash(folder: Path, kinds: Sequence[str] = _KINDS) -> str:
    """Hash the files of a local model that are read, with those of an adapter's local base."""
    files = [file for kind in kinds for file in folder.glob(kind) if file.is_file()]
    hashes = {file.relative_to(folder).as_posix(): hash_file(file) for file in files}
    base = base_of(folder)
    if base and Path(base[0]).is_dir() and not base_of(Path(base[0])):
        hashes["/base"] = folder_hash(Path(base[0]), kinds)
    return hash_json(hashes)


def has_hash(folder: Path, digest: str) -> bool:
    """Return whether `folder` is as it was when a bundle recorded `digest`."""
    return any(folder_hash(folder, kinds) == digest for kinds in (_KINDS, _FIRST_KINDS))


def require_own_base(adapter: Path, model: str | None) -> None:
    """Refuse the `adapter` in a folder if it names another base than `model`, a name or folder."""
    settings = adapter / ADAPTER_CONFIG
    base = settings.is_file() and read_json(settings).get("base_model_name_or_path")
    if not (base and model):
        return
    places = [Path(name).expanduser() for name in (base, model)]
    if all(place.is_dir() for place in places):
        weights = [folder_hash(place, ["*.safetensors", "*.bin"]) for place in places]
        same = weights[0] == weights[1]
    else:  # A copy on another machine, or in the Hub's cache, keeps the model's name.
        names = [re.sub(r".*--(.+)/snapshots/.*", r"\1", place.as_posix()) for place in places]
        same = len({name.rpartition("/")[2].casefold() for name in names}) == 1
    if not same:
        raise ConfigError(
            f"The adapter in {adapter} was trained on the base model {base!r:.200}, and would be "
            f"put on {model}. Give that base or, if the two are one model, mend "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}."
        )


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
            folder = downloaded(args.pretrained, revision, offline, "model.args.revision")
            found = cls(folder, {"pretrained": folder.name})
        if not (base := base_of(folder)):
            return found
        name, revision = base
        if spec.folder and Path(name).is_dir():
            found = replace(found, folder=Path(name), adapter=folder)
        elif re.fullmatch(f"{HUB_NAME}|{NAME}", name):
            whole = downloaded(name, pins.get("base", revision), offline, "the adapter's revision")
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


def downloaded(name: str, revision: str | None, offline: bool, key: str) -> Path:
    from tdahub.hub.resources import download_model

    folder = download_model(name, revision, offline=offline)
    if revision != folder.name:
        notice(f"Using {name} at {folder.name}. Pin it with {key}.")
    return folder
