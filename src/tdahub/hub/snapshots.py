"""Local copies of a repo, each of exactly one commit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from urllib.parse import quote

from tdahub._progress import notice
from tdahub.config import settings
from tdahub.errors import ConfigError, HubError
from tdahub.hub.repo import BY_HAND, RemoteFile, Repo, check_download, is_commit
from tdahub.hub.transport import Unreachable, host, is_offline
from tdahub.store import disk
from tdahub.store.disk import scratch_folder, write_text


@dataclass
class Snapshot:
    """A commit, and the `folder` for its files. Only `listing` and `fetch` make requests."""

    repo: Repo
    commit: str
    folder: Path
    offline: bool

    def __str__(self) -> str:
        return f"{self.repo.id}@{self.commit[:12]}"

    @cached_property
    def listing(self) -> dict[str, RemoteFile]:
        if self.offline:
            raise _not_downloaded(str(self))
        return self.repo.files(self.commit)

    def fetch(self, *names: str) -> None:
        """Download the files of which no good copy is in place. They must be inside the folder."""
        check_download(str(self), sum(self.listing[name].size for name in names), BY_HAND)
        with scratch_folder(self.folder.parent, self.commit, f"downloading {self}") as scratch:
            lacking = {name: self.listing[name] for name in names if not self._has(name)}
            disk.check_room(scratch, sum(listed.size for listed in lacking.values()))
            for name, listed in lacking.items():
                self.repo.download(self.commit, name, listed, scratch / "file")
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / "file").replace(self.folder / name)

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file() and self.listing[name].holds(self.folder / name)


@contextmanager
def pinned(
    name: str,
    *,
    revision: str | None = None,
    cache_dir: str | PathLike[str] | None = None,
    offline: bool = False,
    token: str | None = None,
) -> Iterator[Snapshot]:
    """Resolve ``org/name[@revision]`` to a commit, once, for the block to fetch its files.

    If the block succeeds, the revision means that commit for as long as there is no network.
    """
    repo_id, at, suffix = name.partition("@")
    if at and not suffix:
        raise ConfigError(f"{name} has no version after its @. Write it as {repo_id}@v1.")
    if suffix and revision and suffix != revision:
        raise ConfigError(f"{name} and revision={revision!r} name two versions. Give one.")
    repo, revision = Repo(repo_id, token), suffix or revision or "main"
    root = Path(cache_dir or settings.home()).expanduser() / "downloads"
    root /= repo_id.replace("/", "--")
    # A name means something else on every Hub; only a sha means the same on all.
    record = root / "revisions" / f"{quote(revision, safe='')}.hubs" / quote(host(), safe="")
    known = _recorded(record)
    offline, commit = offline or is_offline(), revision if is_commit(revision) else None
    if offline and cache_dir and not known:  # a folder that was filled elsewhere, and handed over
        for other in sorted(record.parent.glob("[!.]*"))[:1]:
            notice(f"Using {repo_id}@{revision} as it was loaded from {other.name}, not {host()}.")
            known = _recorded(other)
    if not commit and not offline:
        try:
            commit = repo.resolve(None if revision == "main" else revision)
        except Unreachable as error:
            if not known:
                raise
            notice(f"{error} Using the copy downloaded earlier, at commit {known[:12]}.")
            offline = True
    if not (commit := commit or known):
        raise _not_downloaded(f"{repo_id}@{revision}")
    if known and known != commit and revision != "main":
        notice(f"{repo_id}@{revision} has moved since it was last loaded, from commit {known}.")
    try:
        yield Snapshot(repo, commit, root / commit, offline)
        if commit not in (known, revision):
            write_text(record, commit)
    except OSError as error:
        raise HubError(
            f"Cannot store the download of {repo_id}: {error.strerror or error}. "
            "Make room, or choose another cache_dir or TDAHUB_HOME."
        ) from error


def _recorded(record: Path) -> str | None:
    with suppress(OSError, ValueError):
        return text if is_commit(text := record.read_text("ascii")) else None
    return None


def _not_downloaded(name: str) -> HubError:
    return HubError(
        f"{name} is not in the download cache, and the Hub cannot be asked. Load it once while "
        "online (no offline=True or HF_HUB_OFFLINE), with the same cache_dir and HF_ENDPOINT."
    )
