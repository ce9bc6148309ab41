"""Users, repos and their history."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import Message
from functools import cached_property
from typing import Any

NAME = r"\w[\w.-]*"


@dataclass
class Request:
    method: str
    path: str  # still percent-encoded: a revision may hold a slash
    query: dict[str, list[str]]
    headers: Message
    body: bytes

    @property
    def origin(self) -> str:
        return f"http://{self.headers['Host']}"

    def json(self) -> Any:
        return json.loads(self.body or "{}")

    def option(self, name: str) -> str | None:
        return self.query.get(name, [None])[0]

    def flag(self, name: str) -> bool:
        return self.option(name) in ("1", "true", "True")


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


def reply(content: Any, status: int = 200) -> Response:
    return Response(status, json.dumps(content).encode(), {"Content-Type": "application/json"})


class Refusal(Exception):
    """An error as the Hub sends it. The client chooses its exception by `code`."""

    def __init__(self, status: int, message: str, code: str | None = None, **fields: Any) -> None:
        self.response = reply({"error": message, **fields}, status)
        self.response.headers["X-Error-Message"] = message.encode("unicode_escape").decode()
        if code:
            self.response.headers["X-Error-Code"] = code


Handler = Callable[..., Any]
ROUTES: list[tuple[str, re.Pattern[str], Handler]] = []
REPO = r"/(?:(?P<kind>dataset|space|model)s/)?(?P<repo_id>[^/]+/[^/]+?)"
API = r"/api/(?P<kind>dataset|space|model)s/(?P<repo_id>[^/]+/[^/]+)"


def route(method: str, pattern: str) -> Callable[[Handler], Handler]:
    """Register ``handler(hub, request, **groups)``, which returns a `Response` or JSON content.

    The groups of `REPO` and `API` arrive as one ``repo`` that the user may read.
    """

    def register(handler: Handler) -> Handler:
        ROUTES.append((method, re.compile(pattern), handler))
        return handler

    return register


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


@dataclass(frozen=True)
class Blob:
    content: bytes
    in_lfs: bool = False

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def in_git(self) -> bytes:
        pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"
        if self.in_lfs:
            return pointer.format(self.sha256, len(self.content)).encode()
        return self.content

    @cached_property
    def oid(self) -> str:
        return hashlib.sha1(b"blob %d\0" % len(self.in_git) + self.in_git).hexdigest()

    @property
    def etag(self) -> str:
        return self.sha256 if self.in_lfs else self.oid


@dataclass
class Commit:
    files: dict[str, Blob]
    parent: "Commit | None"
    title: str
    author: str
    description: str = ""
    date: str = field(default_factory=now)
    sha: str = field(default_factory=lambda: hashlib.sha1(uuid.uuid4().bytes).hexdigest())

    def ancestry(self) -> Iterator["Commit"]:
        commit: Commit | None = self
        while commit:
            yield commit
            commit = commit.parent


@dataclass
class Discussion:
    number: int
    title: str
    author: str
    base: Commit | None  # where a pull request left main; None for a plain discussion
    status: str = "open"
    date: str = field(default_factory=now)
    events: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ref(self) -> str:
        return f"refs/pr/{self.number}"

    def record(self, kind: str, author: str, **data: Any) -> dict[str, Any]:
        event = {"id": uuid.uuid4().hex[:24], "type": kind, "createdAt": now(), "data": data}
        self.events.append(event | {"author": {"name": author}})
        return self.events[-1]

    def comment(self, author: str, text: str) -> dict[str, Any]:
        return self.record("comment", author, edited=False, hidden=False, latest={"raw": text})


@dataclass
class ServedRepo:
    kind: str
    id: str
    private: bool
    sdk: str | None = None
    commits: dict[str, Commit] = field(default_factory=dict)
    refs: dict[str, Commit] = field(default_factory=dict)
    lfs: dict[str, bytes] = field(default_factory=dict)
    discussions: list[Discussion] = field(default_factory=list)

    @property
    def namespace(self) -> str:
        return self.id.split("/")[0]

    def url(self, request: Request) -> str:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{request.origin}/{prefix}{self.id}"

    def at(self, revision: str) -> Commit:
        for ref in (revision, f"refs/tags/{revision}", f"refs/heads/{revision}"):
            if ref in self.refs:
                return self.refs[ref]
        for sha, commit in self.commits.items():
            if len(revision) >= 5 and sha.startswith(revision):
                return commit
        raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")

    def advance(self, ref: str, commit: Commit) -> None:
        self.commits[commit.sha] = self.refs[ref] = commit

    def discuss(self, title: str, author: str, text: str, *, pull: bool) -> Discussion:
        if not 3 <= len(title) <= 200:
            raise Refusal(400, "A title has 3 to 200 characters")
        base = self.at("main") if pull else None
        discussion = Discussion(len(self.discussions) + 1, title, author, base)
        discussion.comment(author, text)
        self.discussions.append(discussion)
        if base:
            self.refs[discussion.ref] = base
        return discussion


@dataclass
class Hub:
    organizations: Mapping[str, Collection[str]]
    repos: dict[tuple[str, str], ServedRepo] = field(default_factory=dict)
    # By their signed address.
    uploads: dict[str, tuple[ServedRepo, str]] = field(default_factory=dict)

    def visitor(self, request: Request) -> str | None:
        """Return the owner of the request's token, if it has one."""
        if "Authorization" not in request.headers:
            return None
        token = re.fullmatch(rf"Bearer ({NAME})(:read|:files)?", request.headers["Authorization"])
        if not token:
            raise Refusal(401, "Invalid credentials in Authorization header")
        return token[1]

    def user(self, request: Request) -> str:
        if user := self.visitor(request):
            return user
        raise Refusal(401, "Invalid username or password.")

    def belongs(self, user: str | None, namespace: str) -> bool:
        return user in self.organizations.get(namespace, [namespace])

    def writer(self, request: Request, namespace: str | None = None) -> str:
        """Return the user, if their token may write, and under `namespace` if that is given."""
        user = self.user(request)
        if request.headers["Authorization"].endswith(":read"):
            raise Refusal(403, "This action needs a token with write access")
        if namespace and not self.belongs(user, namespace):
            raise Refusal(403, f"You have no right to write under the namespace {namespace}")
        return user

    def discussant(self, request: Request, namespace: str | None = None) -> str:
        """Return the `writer`, if their token may also open and answer pull requests."""
        if request.headers.get("Authorization", "").endswith(":files"):
            raise Refusal(403, "This token may not interact with discussions")
        return self.writer(request, namespace)

    def shows(self, request: Request, repo: ServedRepo) -> bool:
        return self.belongs(self.visitor(request), repo.namespace) or not repo.private

    def repo(self, request: Request, kind: str, repo_id: str) -> ServedRepo:
        """Return a repo. To a stranger, a private one is just like one that does not exist."""
        repo = self.repos.get((kind, repo_id))
        if repo and self.shows(request, repo):
            return repo
        raise Refusal(404 if self.visitor(request) else 401, "Repository not found", "RepoNotFound")
