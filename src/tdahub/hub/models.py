"""Pretrained models on the Hub."""

from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache

from tdahub.errors import HubError
from tdahub.hub.repo import BY_HAND, check_download
from tdahub.hub.transport import call

# Settings, vocabularies and weights: no code, and no pickle.
_FILES = [
    *("*.json", "*.txt", "*.model", "chat_template.jinja", "adapter_model.safetensors"),
    *("model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors"),
]


def download_model(repo_id: str, revision: str | None, *, offline: bool = False) -> Path:
    """Return a model's folder in the Hub client's cache. Its name is the commit."""
    action = f"download the model {repo_id}"
    download = partial(
        snapshot_download, repo_id, revision=revision, allow_patterns=_FILES, ignore_patterns="*/*"
    )
    try:
        if offline:
            return Path(download(local_files_only=True))
        # One that the cache holds was checked before, and must load with no network.
        cached = any(
            isinstance(try_to_load_from_cache(repo_id, name, revision=revision), str)
            for name in ("config.json", "adapter_config.json")
        )
        if not cached:
            planned: Any = call(action, lambda: download(dry_run=True))
            check_download(repo_id, sum(file.file_size or 0 for file in planned), BY_HAND)
        return Path(call(action, download))  # which is the cached one, if the Hub is down
    except (OSError, ValueError) as error:
        raise HubError(f"Cannot download the model {repo_id}: {error}") from None
