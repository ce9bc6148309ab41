"""Where the bundle for an id or a card is: in a folder, on the Hub, shipped, or yet to be built."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tdahub._progress import notice
from tdahub.benchmarks.build.builder import build_bundle, built_bundle
from tdahub.benchmarks.core.registry import recipe_differences
from tdahub.benchmarks.core.stages import BuildOptions
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards, builtin_folder, builtin_suites
from tdahub.config.card import Card, load_card
from tdahub.errors import ConfigError, HubError, IntegrityError, suggest
from tdahub.hub.snapshots import Snapshot, pinned
from tdahub.store import manifest
from tdahub.store.bundle import CONFIG, Bundle, open_bundle
from tdahub.store.catalog import shipped_names, unpacked
from tdahub.store.manifest import MANIFEST, hash_file, read_manifest
from tdahub.training.workers import Workers

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Located:
    """A verified bundle, where it was published if it was, and how to reach its data."""

    bundle: Bundle
    repo_id: str | None = None
    commit: str | None = None
    offline: bool = False
    token: str | None = field(default=None, repr=False)


def locate(
    bench_id: PathLike,
    *,
    cache_dir: PathLike | None = None,
    offline: bool = False,
    revision: str | None = None,
    token: str | None = None,
    build_on: str | torch.device | None = None,
    workers: Workers | None = None,
) -> Located:
    """Find a folder, a Hub repo or a built-in name. The last is built if `build_on` is a device."""
    name, folder = os.fspath(bench_id), Path(bench_id).expanduser()
    base, at, _ = name.partition("@")
    # A built-in name means the same in every working directory; ./name is the folder.
    is_builtin = isinstance(bench_id, str) and base in builtin_cards()
    if is_builtin and settings.namespace():
        name = f"{settings.namespace()}/{name}"
    elif is_builtin or folder.is_dir():
        if revision or (is_builtin and at):
            raise ConfigError(
                f"{base} is local, and only a published benchmark has revisions. "
                "Give its repo as org/name, or set TDAHUB_NAMESPACE."
            )
        if not is_builtin:
            return Located(open_bundle(folder), offline=offline, token=token)
        bundle = _builtin(name, cache_dir, offline, build_on, workers or Workers())
        return Located(bundle, offline=offline, token=token)
    elif name in (suites := builtin_suites()):
        raise ConfigError(
            f"{name} is a suite, and one benchmark is needed here: {', '.join(suites[name])}. "
            "`tdahub evaluate` and compare_suite take a whole suite."
        )
    elif folder.is_file():
        raise ConfigError(
            f"{name} is a file, not a bundle. If it is a card, run `tdahub build` on it."
        )
    elif not isinstance(bench_id, str) or base.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise ConfigError(
            f"{name} is no bundle folder, Hub repo (org/name) or built-in benchmark. "
            + ("" if "/" in name else suggest(base, [*builtin_cards(), *suites]))
        )
    with pinned(name, revision=revision, cache_dir=cache_dir, offline=offline, token=token) as copy:
        return Located(_downloaded(copy), copy.repo.id, copy.commit, offline, token)


def _builtin(
    name: str,
    cache_dir: PathLike | None,
    offline: bool,
    device: str | torch.device | None,
    workers: Workers,
) -> Bundle:
    if name in shipped_names():
        return unpacked(name, cache_dir)
    card, folder = load_card(builtin_cards()[name]), builtin_folder(name, cache_dir)
    if bundle := built_bundle(card, folder):
        return bundle
    command = f"`tdahub build {name}{f' --out {folder.parent}' if cache_dir else ''}`"
    if not card.auto_build:
        raise ConfigError(f"{name} takes too long to build unasked. Run {command} first.")
    if device is None:
        raise ConfigError(f"{name} is not built yet. Run {command}.")
    if offline and card.model.head:
        raise ConfigError(
            f"{name} is not built yet, and its pretrained model is on the Hub. Run {command}."
        )
    if offline and not settings.data_mirror() and not card.train_dataset.is_builtin:
        raise ConfigError(
            f"{name} is not built yet, and its data is on the Hub. Run {command} while online, "
            "or set TDAHUB_DATA_MIRROR."
        )
    notice(f"{name} is not shipped. It is built here, so its scores are local.")
    return build_bundle(card, BuildOptions(folder, device, workers=workers))


def save_folder(card: Card, use_pid: bool = False) -> Path:
    """Return ``<bench_save_dir>/<id>``, where `train` writes the bundle of `card`."""
    if card.bench_save_dir is None:
        raise ConfigError(
            f"The card {card.id} has no bench_save_dir. Name a folder for the bundle to go in."
        )
    return card.bench_save_dir.expanduser() / (f"{card.id}_{os.getpid()}" if use_pid else card.id)


def build_target(card_or_id: str, out: Path | None = None) -> tuple[Card, Path]:
    """Return the card that `tdahub build` is given, and the folder for its bundle."""
    cards = builtin_cards()
    if card_or_id not in cards and not Path(card_or_id).expanduser().exists():
        raise ConfigError(
            f"{card_or_id} is neither a card's file nor a built-in benchmark. "
            + (suggest(card_or_id, cards) if "." not in card_or_id else "")
        )
    card = load_card(cards.get(card_or_id, card_or_id))
    if out:
        return card, out.expanduser() / card.id
    return card, builtin_folder(card_or_id) if card_or_id in cards else save_folder(card)


def locate_built(card: Card) -> Located:
    """Find the bundle that `card` built: in its folder, else in its repo. Nothing is trained."""
    folders = [save_folder(card, use_pid) for use_pid in (False, True) if card.bench_save_dir]
    if card.id in builtin_cards() and not card.differences(load_card(builtin_cards()[card.id])):
        is_shipped = card.id in shipped_names()
        folders.append(unpacked(card.id).path if is_shipped else builtin_folder(card.id))
    refusal = None
    for folder in folders:
        try:
            if bundle := built_bundle(card, folder):
                return Located(bundle)
        except ConfigError as error:  # another card's bundle; ours may be in the next place
            refusal = refusal or error
    if not card.repo_id:
        place = f" in {card.bench_save_dir}" if card.bench_save_dir else ""
        raise refusal or ConfigError(
            f"{card.id} has not been built{place}, and its card has no repo_id. "
            "Build it with Benchmark.train or `tdahub build`."
        )
    with pinned(card.repo_id) as copy:
        bundle, repo_id = _downloaded(copy), copy.repo.id
    if differences := recipe_differences(card, bundle.card):
        raise ConfigError(
            f"{repo_id} was built from a card that differs in {', '.join(differences)}. "
            "Load it with load_pretrained, or build this card with Benchmark.train."
        )
    return Located(bundle, repo_id, copy.commit)


def _downloaded(snapshot: Snapshot) -> Bundle:
    """Return the verified bundle of a commit. A copy that is whole already costs no request."""
    try:
        return open_bundle(snapshot.folder, str(snapshot))
    except IntegrityError:
        if snapshot.offline and (snapshot.folder / MANIFEST).exists():
            raise
    _complete(snapshot)
    return open_bundle(snapshot.folder, str(snapshot))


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
