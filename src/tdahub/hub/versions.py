"""Versions: one commit each, under a tag that is never moved.

A commit and its tag are two requests, so the commit's title names its version. Whoever finds the
head untagged, after a crash or during a race, can then finish that version before adding another.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from tdahub._progress import notice
from tdahub.errors import HubError
from tdahub.hub.repo import Content, RemoteFile, Repo, own_repo
from tdahub.hub.transport import Conflict

Listing = Mapping[str, RemoteFile]
_TITLE = "Publish version "


class Destination(NamedTuple):
    """Where a version is to be published, and with which token."""

    repo_id: str
    version: str | None = None
    private: bool | None = None
    token: str | None = None

    def open(self) -> tuple[Repo, set[str]]:
        """Return the repo, if the token may write to it, and the files that are its content."""
        _check_version(self.version)
        repo = own_repo(self.repo_id, self.token)
        repo.prepare(self.private)
        return repo, repo.files(repo.resolve()).keys() - {".gitattributes", "README.md"}


def _check_version(version: str | None) -> None:
    if version is not None and (
        not isinstance(version, str)
        or not re.fullmatch(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*", version)
        or re.fullmatch(r"main|HEAD|[0-9a-f]{7,}|.*\.lock|.{65,}", version)
    ):
        raise HubError(
            f"{version!r} cannot name a version. Use a name such as 'v2' or 'v1.1': up to 64 "
            "letters, digits, '.', '-' and '_' that do not look like a branch or a commit."
        )


def publish(
    repo: Repo,
    files: Mapping[str, Content],
    version: str | None,
    *,
    is_same: Callable[[str, Listing], bool],
    obsolete: Callable[[Listing], list[str]],
) -> str:
    """Commit `files` as `version`, by default the next vN, and return the commit's sha.

    ``is_same(commit, listing)`` tells whether a commit has this content already, and
    ``obsolete(listing)`` which files of the head are to go.
    """
    head, title = next(iter(repo.history().items()))
    tags = repo.tags()
    if title.startswith(_TITLE) and (unfinished := title.removeprefix(_TITLE)) not in tags:
        with suppress(Conflict):
            repo.tag(unfinished, head)
        tags.append(unfinished)
    for tag in tags if version is None else {version} & set(tags):
        commit = repo.resolve(tag)
        if is_same(commit, repo.files(commit)):
            later = "" if commit == head else " To make it the latest again, name a new version."
            notice(f"{repo.id}@{tag} has this content already, so nothing was pushed.{later}")
            return commit
    if version in tags:
        raise HubError(
            f"{repo.id}@{version} exists with other content, and a version is never moved. "
            f"Choose another, or leave the version out to get {_next_version(tags)}."
        )
    version, listing, commit = version or _next_version(tags), repo.files(head), head
    if not is_same(head, listing):
        try:
            commit = repo.commit(files, _TITLE + version, parent=head, delete=obsolete(listing))
        except Conflict:
            commit = repo.resolve()
            if not is_same(commit, repo.files(commit)):
                raise Conflict(
                    f"Someone else pushed to {repo.id} at the same time, so nothing was published. "
                    "Look at their version, then push again to add yours after it."
                ) from None
    repo.tag(version, commit)
    notice(f"Published {repo.id}@{version}")
    return commit


def _next_version(tags: list[str]) -> str:
    numbers = [int(match[1]) for tag in tags if (match := re.match(r"v(\d+)(\.|$)", tag))]
    return f"v{max(numbers, default=0) + 1}"
