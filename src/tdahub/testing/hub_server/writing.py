"""Routes that create repos, take uploads, and make commits and tags."""

import base64
import hashlib
import json
import re
import uuid
from typing import Any

from tdahub.testing.hub_server.reading import check_card
from tdahub.testing.hub_server.state import (
    API,
    NAME,
    REPO,
    Blob,
    Commit,
    Hub,
    Refusal,
    Request,
    ServedRepo,
    route,
)

LFS_SUFFIXES = (".safetensors", ".parquet", ".npz", ".npy", ".bin", ".pt", ".pkl", ".png", ".zip")
LARGEST_IN_GIT = 10 * 2**20


def _needs_lfs(name: str, size: int, sample: bytes) -> bool:
    return size > 0 and (name.endswith(LFS_SUFFIXES) or size > LARGEST_IN_GIT or b"\0" in sample)


@route("POST", "/api/repos/create")
def create(hub: Hub, request: Request) -> Any:
    asked = request.json()
    namespace = asked.get("organization") or hub.user(request)
    user = hub.writer(request, namespace)
    if not re.fullmatch(NAME, asked["name"]):
        raise Refusal(400, "Invalid repo name")
    private = asked.get("visibility") == "private"
    repo = ServedRepo(
        asked.get("type", "model"), f"{namespace}/{asked['name']}", private, asked.get("sdk")
    )
    if (repo.kind, repo.id) in hub.repos:
        raise Refusal(409, f"You already created this {repo.kind} repo", url=repo.url(request))
    rules = "".join(f"*{suffix} filter=lfs diff=lfs merge=lfs -text\n" for suffix in LFS_SUFFIXES)
    files = {".gitattributes": Blob(rules.encode())}
    if repo.sdk == "static":  # the Hub starts a static Space with a sample page
        files["README.md"] = Blob(b"---\nsdk: static\n---\n")
        files["index.html"] = Blob(b"<!doctype html><title>A static Space</title>\n")
    repo.advance("refs/heads/main", Commit(files, None, "initial commit", user))
    hub.repos[repo.kind, repo.id] = repo
    return {"url": repo.url(request)}


@route("DELETE", "/api/repos/delete")
def delete(hub: Hub, request: Request) -> Any:
    asked = request.json()
    repo_id = f"{asked.get('organization') or hub.user(request)}/{asked['name']}"
    repo = hub.repo(request, asked.get("type", "model"), repo_id)
    hub.writer(request, repo.namespace)
    del hub.repos[repo.kind, repo.id]
    return {}


def _target(hub: Hub, request: Request, repo: ServedRepo, revision: str) -> tuple[str, str]:
    """Return the user and the ref that they may commit to, or open a pull request against."""
    for pull in repo.discussions:
        if pull.base and revision == pull.ref:
            user = hub.writer(request, None if hub.user(request) == pull.author else repo.namespace)
            if pull.status not in ("open", "draft"):
                raise Refusal(400, f"The pull request is {pull.status}")
            return user, revision
    pulling = request.flag("create_pr")
    user = hub.discussant(request) if pulling else hub.writer(request, repo.namespace)
    if f"refs/heads/{revision}" not in repo.refs:
        raise Refusal(404, f"{revision} is not a branch", "RevisionNotFound")
    return user, f"refs/heads/{revision}"


@route("POST", API + "/preupload/(?P<revision>[^/]+)")
def preupload(hub: Hub, request: Request, repo: ServedRepo, revision: str) -> Any:
    present = repo.refs[_target(hub, request, repo, revision)[1]].files
    answers = []
    for file in request.json()["files"]:
        name = file["path"]
        in_lfs = _needs_lfs(name, file["size"], base64.b64decode(file["sample"]))
        answers.append(
            {
                "path": name,
                "uploadMode": "lfs" if in_lfs else "regular",
                "shouldIgnore": False,
                "oid": present[name].etag if name in present else None,
            }
        )
    return {"files": answers}


@route("POST", REPO + r"\.git/info/lfs/objects/batch")
def lfs_batch(hub: Hub, request: Request, repo: ServedRepo) -> Any:
    asked = request.json()
    if "ref" in asked:
        _target(hub, request, repo, asked["ref"]["name"])
    else:  # for a pull request that is yet to be opened
        hub.writer(request)
    for each in asked["objects"]:
        if each["oid"] not in repo.lfs:
            signature = uuid.uuid4().hex
            hub.uploads[signature] = repo, each["oid"]
            each["actions"] = {"upload": {"href": f"{request.origin}/lfs/{signature}"}}
    return {"transfer": "basic", "objects": asked["objects"]}


@route("PUT", "/lfs/(?P<signature>.+)")
def lfs_upload(hub: Hub, request: Request, signature: str) -> Any:
    if signature not in hub.uploads:
        raise Refusal(403, "The upload address is not signed")
    repo, oid = hub.uploads[signature]
    if hashlib.sha256(request.body).hexdigest() != oid:
        raise Refusal(400, "The content does not have the announced SHA-256")
    repo.lfs[oid] = request.body
    return {}


@route("POST", API + "/commit/(?P<revision>[^/]+)")
def commit(hub: Hub, request: Request, repo: ServedRepo, revision: str) -> Any:
    user, ref = _target(hub, request, repo, revision)
    first, *operations = map(json.loads, request.body.splitlines())
    header, parent = first["value"], repo.refs[ref]
    if not parent.sha.startswith(header.get("parentCommit", "")):
        raise Refusal(412, "A commit has happened since. Please refresh and try again.")
    files = dict(parent.files)
    for operation in operations:
        _apply(repo, files, operation["key"], operation["value"])
    made = Commit(files, parent, header["summary"], user, header.get("description", ""))
    pull = next((each for each in repo.discussions if each.ref == ref), None)
    if request.flag("create_pr"):
        pull = repo.discuss(made.title, user, made.description, pull=True)
    repo.advance(pull.ref if pull else ref, made)
    if pull:
        pull.record("commit", user, subject=made.title, oid=made.sha)
    return {
        "commitOid": made.sha,
        "commitUrl": f"{repo.url(request)}/commit/{made.sha}",
        "pullRequestUrl": pull and f"{repo.url(request)}/discussions/{pull.number}",
    }


def _apply(repo: ServedRepo, files: dict[str, Blob], operation: str, value: dict[str, Any]) -> None:
    name = value["path"].rstrip("/")
    if {"", ".", "..", ".git"} & set(name.split("/")):
        raise Refusal(400, f"Invalid path: {name}")
    if operation == "file":
        content = base64.b64decode(value["content"])
        if _needs_lfs(name, len(content), content[:512]):
            raise Refusal(400, f"{name} is large or binary, and must be stored with LFS")
        if name == "README.md":
            check_card(content.decode())
        files[name] = Blob(content)
    elif operation == "lfsFile":
        stored = repo.lfs.get(value["oid"])
        if stored is None or value.get("size", len(stored)) != len(stored):
            raise Refusal(400, f"The LFS pointer {name} points to a file that does not exist")
        files[name] = Blob(stored, in_lfs=True)
    else:
        if operation == "deletedFolder":
            doomed = [path for path in files if path.startswith(f"{name}/")]
        else:
            doomed = [path for path in files if path == name]
        if not doomed:
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        for path in doomed:
            del files[path]


@route("POST", API + "/tag/(?P<revision>[^/]+)")
def create_tag(hub: Hub, request: Request, repo: ServedRepo, revision: str) -> Any:
    hub.writer(request, repo.namespace)
    ref = f"refs/tags/{request.json()['tag']}"
    if ref in repo.refs:
        raise Refusal(409, "Tag reference exists already")
    repo.refs[ref] = repo.at(revision)
    return {}


@route("DELETE", API + "/tag/(?P<tag>[^/]+)")
def delete_tag(hub: Hub, request: Request, repo: ServedRepo, tag: str) -> Any:
    hub.writer(request, repo.namespace)
    if repo.refs.pop(f"refs/tags/{tag}", None) is None:
        raise Refusal(404, f"Invalid rev id: {tag}", "RevisionNotFound")
    return {}
