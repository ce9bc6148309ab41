"""Bundles to the Hub."""

import re
import shlex
from pathlib import Path

from tdahub._progress import notice
from tdahub.benchmarks.build.hub_card import with_credit, with_verdict
from tdahub.benchmarks.core.verdict import saved_verdict
from tdahub.config.card import Card
from tdahub.config.documents import JSON_BYTES, parse_json
from tdahub.errors import ConfigError, HubError
from tdahub.hub.repo import Content, Hashed, Repo, holds_all
from tdahub.hub.resources import check_license
from tdahub.hub.versions import Destination, Listing, publish
from tdahub.store.bundle import CONFIG, EVIDENCE, README, Bundle, open_bundle
from tdahub.store.manifest import MANIFEST

# What the evidence says of the run that built a bundle, as opposed to the bundle.
_CIRCUMSTANCES = ("seconds", "device", "versions", "arithmetic", "untrained")


def push_bundle(folder: Path, destination: Destination) -> str:
    """Verify the bundle in `folder` as it is now, publish it, and return the commit's sha."""
    bundle = open_bundle(folder, folder.name)
    return _publish(bundle, _repo_for(destination), destination.version)


def reserve(card: Card, folder: Path, destination: Destination) -> Repo:
    """Return the repo for the bundle that `card` is about to build in `folder`."""
    if card.license:
        check_license(card.license)
    repo, version = _repo_for(destination), destination.version
    if version in repo.tags() and not folder.exists():
        notice(f"{repo.id}@{version} exists: the push will fail unless this build is the same.")
    return repo


def push_built(bundle: Bundle, repo: Repo, destination: Destination) -> str:
    """Publish a bundle that was just built, and say how to go on if that fails."""
    try:
        return _publish(bundle, repo, destination.version)
    except HubError as error:
        command = ["tdahub", "push", str(bundle.path), repo.id]
        command += ["--version", destination.version] if destination.version else []
        command += ["--private"] if destination.private else []
        raise HubError(
            f"{error}\nThe bundle is built and kept. To finish, run: {shlex.join(command)}"
        ) from None


def _repo_for(destination: Destination) -> Repo:
    """Return a repo that the token may write to, and whose files a new version may replace."""
    repo, present = destination.open()
    if present and not {MANIFEST, CONFIG} <= present:
        raise HubError(
            f"{repo.id} is not a benchmark, and a push would remove its files, such as "
            f"{min(present)!r}. Choose a new or empty repo."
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
    """Return the manifest's files and no others, with a README for `repo_id`, credit and audit."""
    readme = re.sub(
        rb'(?m)^(bench = Benchmark\.load_pretrained)\("[^"]*"([^)\n]*\)).*$',
        b'\\1("%s"\\2' % repo_id.encode(),
        bundle.file(README).read_bytes(),
    )
    readme = with_credit(readme.decode(), bundle.card).encode()
    if verdict := saved_verdict(bundle):
        readme = with_verdict(readme.decode(), verdict).encode()
    listed = bundle.manifest.files
    return {
        **{name: Hashed(bundle.file(name), entry.sha256) for name, entry in listed.items()},
        README: readme,
        MANIFEST: bundle.manifest.with_file(README, readme).to_bytes(),
    }
