"""Bundles from the Hub."""

from os import PathLike

from tdahub.errors import HubError, IntegrityError
from tdahub.hub.snapshots import Snapshot, pinned
from tdahub.store import manifest
from tdahub.store.bundle import CONFIG, Bundle, open_bundle
from tdahub.store.manifest import MANIFEST, hash_file, read_manifest


def download_bundle(
    bench_id: str,
    *,
    cache_dir: str | PathLike[str] | None = None,
    offline: bool = False,
    revision: str | None = None,
    token: str | None = None,
) -> tuple[Bundle, str, str]:
    """Return the verified bundle of ``org/name[@revision]``, its repo id and its commit."""
    with pinned(
        bench_id, revision=revision, cache_dir=cache_dir, offline=offline, token=token
    ) as snapshot:
        try:
            bundle = open_bundle(snapshot.folder, str(snapshot))
        except IntegrityError:
            if snapshot.offline and (snapshot.folder / MANIFEST).exists():
                raise
            _complete(snapshot)
            bundle = open_bundle(snapshot.folder, str(snapshot))
    return bundle, snapshot.repo.id, snapshot.commit


def _complete(snapshot: Snapshot) -> None:
    """Download whatever is missing or damaged, and nothing that the manifest does not list."""
    listing = snapshot.listing
    if not {MANIFEST, CONFIG} <= listing.keys() or listing[MANIFEST].size > manifest.MAX_BYTES:
        raise HubError(
            f"{snapshot} is not a tdahub benchmark: it has no {MANIFEST} and {CONFIG} of a bundle. "
            "`tdahub list --hub` shows the published ones."
        )
    snapshot.fetch(MANIFEST)
    entries = read_manifest(snapshot.folder, str(snapshot)).files
    # The Hub lists the SHA-256 of its large files, so a wrong one need not be downloaded.
    for name, entry in entries.items():
        listed = listing.get(name)
        if not listed or listed.size != entry.size or listed.sha256 not in (None, entry.sha256):
            raise _damaged(snapshot, name)
    snapshot.fetch(*entries)
    for name, entry in entries.items():
        if not listing[name].sha256 and hash_file(snapshot.folder / name) != entry.sha256:
            raise _damaged(snapshot, name)


def _damaged(snapshot: Snapshot, name: str) -> IntegrityError:
    return IntegrityError(
        f"{snapshot} is damaged on the Hub: {name} is missing or does not match {MANIFEST}. "
        "Load an earlier version, or ask its owner to push it again."
    )
