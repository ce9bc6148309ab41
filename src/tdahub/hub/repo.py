"""A Hub repo: read at a commit, written one commit at a time."""

import errno
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    get_token,
    hf_hub_url,
)
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from tdahub._progress import notice
from tdahub._version import __version__
from tdahub.config.documents import JSON_BYTES
from tdahub.errors import HubError
from tdahub.hub.transport import LOG_IN, Conflict, NotFound, call
from tdahub.store import disk

BY_HAND = "If you trust it, get it with `hf download` and give that folder."
accounts: dict[tuple[str, object], str] = {}  # the owner's name, by Hub and token


@dataclass(frozen=True)
class Hashed:
    """A file whose SHA-256 is known, so that comparing it with the Hub's need not read it."""

    path: Path
    sha256: str

    def __fspath__(self) -> str:
        return str(self.path)


Content = Path | Hashed | bytes


def is_commit(revision: str) -> bool:
    """Return whether `revision` is a full commit sha, the only name that cannot move."""
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision) is not None


def client(token: str | None) -> HfApi:
    """Return the client. With no `token` it uses ``HF_TOKEN`` or that of ``hf auth login``."""
    if isinstance(token, str):
        token = token.strip() or None
        if token and not re.fullmatch(r"[!-~]+", token):  # the HTTP library would quote it
            raise HubError("The token has spaces or characters that no token has. Copy it again.")
    return HfApi(token=token, library_name="tdahub", library_version=__version__)


@dataclass(frozen=True)
class RemoteFile:
    size: int
    digest: str  # SHA-256 of a file in LFS, else git's SHA-1 of the blob

    @property
    def sha256(self) -> str | None:
        return self.digest if len(self.digest) == 64 else None

    def holds(self, content: Content) -> bool:
        """Return whether this file has exactly that content, without downloading it."""
        if self.size != (len(content) if isinstance(content, bytes) else os.path.getsize(content)):
            return False
        if self.sha256 and isinstance(content, Hashed):
            return content.sha256 == self.sha256
        digest = hashlib.sha256() if self.sha256 else hashlib.sha1(b"blob %d\0" % self.size)
        if isinstance(content, bytes):
            digest.update(content)
        else:
            with open(content, "rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest() == self.digest


def holds_all(listing: Mapping[str, RemoteFile], files: Mapping[str, Content]) -> bool:
    return all(name in listing and listing[name].holds(files[name]) for name in files)


def check_download(what: str, size: int, advice: str) -> None:
    if size > disk.MAX_BYTES:
        raise HubError(
            f"{what} asks for a download of {size:,} bytes, over the limit of "
            f"{disk.MAX_BYTES >> 30} GiB. {advice}"
        )


class Repo:
    """A ``dataset`` or a static ``space``. Every method raises `HubError` on failure."""

    def __init__(self, repo_id: str, token: str | None = None, *, kind: str = "dataset") -> None:
        try:
            validate_repo_id(repo_id)
            valid = "/" in repo_id and repo_id.isascii() and repo_id.isprintable()
        except HFValidationError:
            valid = False
        if not valid:
            raise HubError(
                f"{repo_id!r} is not the name of a Hub repo. Write it as namespace/name, with "
                "letters, digits, '-', '_' and '.'."
            )
        self.id, self.kind, self.api = repo_id, kind, client(token)

    def ask(self, action: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`call` a `method` of the client on this repo. A listing is read to its last page."""

        def request() -> Any:
            answer = method(self.id, *args, repo_type=self.kind, **kwargs)
            return list(answer) if isinstance(answer, Iterator) else answer

        return call(action, request)

    def resolve(self, revision: str | None = None) -> str:
        """Return the sha of a tag, a branch or ``refs/pr/N``; by default of ``main``."""
        action = f"read {self.id}@{revision}" if revision else f"read {self.id}"
        info = self.ask(action, self.api.repo_info, revision=revision)
        if not is_commit(info.sha or ""):
            raise HubError(f"The Hub names no commit for {self.id}. Check HF_ENDPOINT.")
        return str(info.sha)

    def files(self, commit: str) -> dict[str, RemoteFile]:
        """Return every file of a commit, by its path."""
        action = f"list the files of {self.id}@{commit}"
        tree = self.ask(action, self.api.list_repo_tree, recursive=True, revision=commit)
        return {
            file.path: RemoteFile(file.size, file.lfs.sha256 if file.lfs else file.blob_id)
            for file in tree
            if isinstance(file, RepoFile)
        }

    def url(self, commit: str, name: str) -> str:
        """Return where a browser gets a file."""
        where = {"repo_type": self.kind, "revision": commit, "endpoint": self.api.endpoint}
        return hf_hub_url(self.id, name, **where)

    def download(self, commit: str, name: str, listed: RemoteFile, target: Path) -> None:
        """Write one file to `target`, atomically, if it arrives as `files` has `listed` it."""
        action = f"download {name} of {self.id}"
        target.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(2):
            with tempfile.TemporaryDirectory(prefix=".download-", dir=target.parent) as scratch:
                if (path := self._fetch(action, commit, name, scratch)) and listed.holds(path):
                    path.replace(target)
                    return
        raise HubError(
            f"Cannot {action}: it arrived damaged twice. Check any proxy on the way, or try later."
        )

    def _fetch(self, action: str, commit: str, name: str, scratch: str) -> Path | None:
        try:
            download = self.api.hf_hub_download
            path = self.ask(action, download, name, revision=commit, cache_dir=scratch)
        except (OSError, ValueError) as error:
            if "Consistency check failed" in str(error):  # the client's word for a wrong size
                return None
            advice = " Make room, and try again." * (getattr(error, "errno", 0) == errno.ENOSPC)
            raise HubError(f"Cannot {action}: {error}.{advice}") from None
        return Path(path).resolve()

    def read(self, commit: str, name: str, listed: RemoteFile) -> bytes:
        """Return the content of a small file."""
        if listed.size > JSON_BYTES:
            raise HubError(f"{name} of {self.id} is over the limit of {JSON_BYTES >> 20} MiB.")
        with tempfile.TemporaryDirectory() as scratch:
            self.download(commit, name, listed, Path(scratch, "file"))
            return Path(scratch, "file").read_bytes()

    def history(self, revision: str = "main") -> dict[str, str]:
        """Return the title of each commit by its sha, the newest first."""
        action = f"read the history of {self.id}"
        commits = self.ask(action, self.api.list_repo_commits, revision=revision)
        return {commit.commit_id: commit.title for commit in commits}

    def tags(self) -> list[str]:
        refs = self.ask(f"list the versions of {self.id}", self.api.list_repo_refs)
        return [tag.name for tag in refs.tags]

    def user(self) -> str:
        """Return the name of the token's owner."""
        return _user(self.api, self.id)

    def is_private(self) -> bool:
        return bool(self.ask(f"read {self.id}", self.api.repo_info).private)

    def prepare(self, private: bool | None = None) -> None:
        """Create the repo if it is missing, and make sure that the token may write to it."""
        self.user()
        try:
            hidden = self.is_private()
        except NotFound:
            sdk = "static" if self.kind == "space" else None
            settings = {"private": private, "space_sdk": sdk, "exist_ok": True}
            self.ask(f"create {self.id}", self.api.create_repo, **settings)
            hidden = self.is_private()
        self.ask(f"write to {self.id}", self.api.auth_check, write=True)
        if private and not hidden:
            raise HubError(
                f"{self.id} exists and is public, but a private repo was asked for. Make it "
                "private in its settings on the Hub, or choose another name."
            )
        if private is False and hidden:
            notice(f"{self.id} is private and stays so. Its settings on the Hub can change that.")

    def commit(
        self, add: Mapping[str, Content], message: str, *, parent: str, delete: Collection[str] = ()
    ) -> str:
        """Make exactly one commit on `parent` and return its sha; `Conflict` if ``main`` moved.

        If nothing would change, no commit is made and `parent` is returned.
        """

        def done_in(commit: str) -> bool:
            listing = self.files(commit)
            return holds_all(listing, add) and not any(name in listing for name in delete)

        def landed() -> str | None:
            commits = list(self.history())
            later = commits[: commits.index(parent)] if parent in commits else []
            return later[-1] if later and done_in(later[-1]) else None

        action = f"commit to {self.id}"
        commit = call(
            action, lambda: self.send(add, delete, message, parent_commit=parent).oid, landed
        )
        if not done_in(commit):
            raise HubError(
                f"The Hub left files out of the commit to {self.id}. Remove the repo's .gitignore."
            )
        return commit

    def send(
        self, add: Mapping[str, Content], delete: Collection[str], message: str, **options: Any
    ) -> CommitInfo:
        """Send a commit once, inside a `call`. `options` are those of the client's commits."""
        plain = {name: c.path if isinstance(c, Hashed) else c for name, c in add.items()}
        try:
            changes: list[Any] = [CommitOperationAdd(name, c) for name, c in plain.items()]
            changes += [CommitOperationDelete(name, is_folder=False) for name in delete]
            return self.api.create_commit(
                self.id, changes, commit_message=message, repo_type=self.kind, **options
            )
        except JSONDecodeError:
            raise
        except ValueError as error:  # invalid card metadata, a bad path, or a refusal by LFS
            raise HubError(f"Cannot commit to {self.id}: {error}") from None

    def tag(self, name: str, commit: str) -> None:
        """Give `commit` a tag. A tag is never moved: `Conflict` if another commit has it."""
        action = f"tag {self.id} as {name}"
        self.ask(action, self.api.create_tag, tag=name, revision=commit, exist_ok=True)
        if self.resolve(name) != commit:
            raise Conflict(f"{self.id}@{name} already names other content. Choose another version.")


def own_repo(repo_id: str, token: str | None = None) -> Repo:
    """Return a repo to write to. As on the Hub, a bare name is one of the token's owner."""
    if "@" in str(repo_id):
        raise HubError(f"Give the repo without '@', and the version apart from it: {repo_id!r}.")
    if isinstance(repo_id, str) and repo_id and "/" not in repo_id:
        repo_id = f"{_user(client(token), repo_id)}/{repo_id}"
    return Repo(repo_id, token)


def _user(api: HfApi, repo_id: str) -> str:
    """Return the token's owner. The Hub's rate limit on this is strict, so it is asked once."""
    if not (token := api.token or get_token()):
        raise HubError(f"Cannot write to {repo_id}: you have no Hub token. {LOG_IN}")
    if (key := (api.endpoint, token)) not in accounts:
        accounts[key] = call(f"write to {repo_id}", api.whoami)["name"]
    return accounts[key]
