"""Data sets and pretrained models on the Hub."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import RepoCard, snapshot_download, try_to_load_from_cache

from tdahub.errors import HubError
from tdahub.hub.repo import BY_HAND, Repo, check_download, client, is_commit
from tdahub.hub.transport import call

# Settings, vocabularies and weights: no code, and no pickle.
_FILES = [
    *("*.json", "*.txt", "*.model", "chat_template.jinja", "adapter_model.safetensors"),
    *("model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors"),
]


def resolve_revision(repo_id: str, revision: str | None = None, *, token: str | None = None) -> str:
    """Return the commit sha of a data set's revision. A sha is returned without a request."""
    repo = Repo(repo_id, token)
    return revision if revision and is_commit(revision) else repo.resolve(revision)


def check_data_files(repo_id: str, commit: str, urls: Iterable[str], token: str | None) -> None:
    """Refuse the files that `datasets` would read, if they are too large or outside the commit."""
    listing, start = Repo(repo_id, token).files(commit), f"@{commit}/"
    names = {url: url.partition(start)[2] if url.startswith("hf://") else "" for url in urls}
    if outside := [url for url, name in names.items() if name not in listing]:
        raise HubError(f"{repo_id} takes data from {outside[0]:.200}, which is not in that repo.")
    size = sum(listing[name].size for name in set(names.values()))
    check_download(repo_id, size, "Save the rows that you need as a local file.")


def check_license(name: str) -> None:
    """Ask the Hub whether it knows a licence. Its list is closed, and grows."""
    card = RepoCard(f"---\nlicense: {json.dumps(name)}\n---\n")
    try:
        call("check the licence", lambda: card.validate("dataset"))
    except ValueError as error:
        raise HubError(
            f"The Hub does not take the licence {name!r}. Set the card's license to one that it "
            f"lists, or to other, and build again. It said: {str(error).strip()}"
        ) from None


def published_benchmarks(namespace: str | None = None, token: str | None = None) -> dict[str, bool]:
    """Return the data sets with the tag tdahub, by id, each with whether it is private."""
    search = partial(client(token).list_datasets, filter="tdahub", author=namespace)
    found = call("search the Hub", lambda: list(search()))
    return {info.id: bool(info.private) for info in sorted(found, key=lambda info: info.id)}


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
