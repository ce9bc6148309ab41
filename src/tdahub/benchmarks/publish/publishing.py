"""Bundles to the Hub."""

import hashlib
import inspect
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tdahub._progress import notice
from tdahub.benchmarks.core.devices import usable_device
from tdahub.benchmarks.core.registry import class_for, task_for
from tdahub.benchmarks.core.user_objects import Own
from tdahub.benchmarks.load.locating import save_folder
from tdahub.config.card import CardLike
from tdahub.config.documents import JSON_BYTES, parse_json
from tdahub.errors import ConfigError, HubError
from tdahub.hub.datasets import tagged
from tdahub.hub.repo import Content, Hashed, Repo, holds_all, own_repo
from tdahub.hub.versions import Listing, check_version, publish
from tdahub.store.bundle import CONFIG, EVIDENCE, README, Bundle, open_bundle
from tdahub.store.manifest import MANIFEST, FileEntry, Manifest

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark

# What the evidence says of the run that built a bundle, as opposed to the bundle.
_CIRCUMSTANCES = ("seconds", "device", "versions")


def published_benchmarks(namespace: str | None = None, token: str | None = None) -> dict[str, bool]:
    """Return the benchmarks on the Hub by repo id, each with whether it is private."""
    return tagged("tdahub", namespace=namespace, token=token)


def push_to_hub(bench: "Benchmark", repo_id: str, **options: Any) -> str:
    return push_bundle(bench.path, repo_id, **options)


def push_bundle(
    folder: Path,
    repo_id: str,
    *,
    version: str | None = None,
    private: bool | None = None,
    token: str | None = None,
) -> str:
    """Verify the bundle in `folder` as it is now, publish it, and return the commit's sha."""
    bundle = open_bundle(folder, folder.name)
    return _publish(bundle, _destination(repo_id, version, private, token), version)


def train_and_push_to_hub(
    cls: type["Benchmark"],
    config: CardLike,
    *,
    repo_id: str | None = None,
    version: str | None = None,
    private: bool | None = None,
    token: str | None = None,
    device: str | torch.device = "cpu",
    use_pid: bool = False,
    **options: Any,
) -> "Benchmark":
    inspect.signature(cls.train).bind(config, **options)
    datasets = {role: options.get(f"{role}_dataset") for role in ("train", "eval")}
    given = {role: rows for role, rows in datasets.items() if rows is not None}
    card = Own(options.get("model"), given, options.get("train_fn")).card(config)
    if not (repo_id := repo_id or card.repo_id):
        raise ConfigError(f"Where is {card.id} to go? Pass repo_id, or put one in its card.")
    # What is wrong with the request itself should not leave an empty repo behind.
    folder, kind = save_folder(card, use_pid), class_for(card, cls)
    task_for(card)
    usable_device(device)
    repo = _destination(repo_id, version, private, token)
    if version in repo.tags() and not folder.exists():
        notice(f"{repo.id}@{version} exists: the push will fail unless this build is the same.")
    bench = kind.train(config, device=device, use_pid=use_pid, **options)
    try:
        bench.repo_id, bench.commit = repo.id, _publish(bench._bundle, repo, version)
    except HubError as error:
        command = ["tdahub", "push", str(folder), repo.id]
        command += ["--version", version] if version else []
        command += ["--private"] if private else []
        raise HubError(
            f"{error}\nThe bundle is built and kept. To finish, run: {shlex.join(command)}"
        ) from None
    return bench


def _destination(
    repo_id: str, version: str | None, private: bool | None, token: str | None
) -> Repo:
    """Return a repo that the token may write to, and whose files a new version may replace."""
    check_version(version)
    repo = own_repo(repo_id, token)
    repo.prepare(private)
    present = repo.files(repo.resolve()).keys()
    if (others := present - {".gitattributes", README}) and not {MANIFEST, CONFIG} <= present:
        raise HubError(
            f"{repo.id} is not a benchmark, and a push would remove its files, such as "
            f"{min(others)!r}. Choose a new or empty repo."
        )
    return repo


def _publish(bundle: Bundle, repo: Repo, version: str | None) -> str:
    files = _files_for(bundle, repo.id)
    stable = {name: files[name] for name in files.keys() - {MANIFEST, EVIDENCE}}

    def obsolete(listing: Listing) -> list[str]:
        return sorted(listing.keys() - files.keys() - {".gitattributes"})

    def is_same(commit: str, listing: Listing) -> bool:
        """A second build of a card is the same content, though it took another time."""
        if obsolete(listing) or not files.keys() <= listing.keys():
            return False
        if not holds_all(listing, stable) or (listed := listing[EVIDENCE]).size > JSON_BYTES:
            return False
        if listed.holds(files[EVIDENCE]):
            return listing[MANIFEST].holds(files[MANIFEST])
        ignored = dict.fromkeys(_CIRCUMSTANCES)
        try:
            theirs = parse_json(repo.read(commit, EVIDENCE, listed), EVIDENCE) | ignored
        except (ConfigError, TypeError):
            return False
        return bool(theirs == bundle.read_json(EVIDENCE) | ignored)

    return publish(repo, files, version, is_same=is_same, obsolete=obsolete)


def _files_for(bundle: Bundle, repo_id: str) -> dict[str, Content]:
    """Return the manifest's files and no others, with a README whose example loads `repo_id`."""
    readme = re.sub(
        rb'(?m)^(bench = Benchmark\.load_pretrained)\("[^"]*"([^)\n]*\)).*$',
        b'\\1("%s"\\2' % repo_id.encode(),
        bundle.file(README).read_bytes(),
    )
    listed = bundle.manifest.files
    entries = listed | {README: FileEntry(hashlib.sha256(readme).hexdigest(), len(readme))}
    return {
        **{name: Hashed(bundle.file(name), entry.sha256) for name, entry in listed.items()},
        README: readme,
        MANIFEST: Manifest(bundle.fingerprint, entries).to_bytes(),
    }
