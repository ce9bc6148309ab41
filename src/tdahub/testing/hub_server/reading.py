"""Routes that read repos."""

import hashlib
import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs, urlencode

import yaml

from tdahub.testing.hub_server.state import (
    API,
    REPO,
    Commit,
    Hub,
    Refusal,
    Request,
    Response,
    ServedRepo,
    reply,
    route,
)

LICENSES = """
afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m
bigscience-bloom-rail-1.0 bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear
bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0
cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0
cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2
fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research
intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4
lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openmdw-1.1 openrail openrail++
osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib
""".split()  # noqa: SIM905
PAGE = 50


def card_metadata(readme: str) -> Any:
    front = re.match(r"\s*---\r?\n(.*?)\r?\n---", readme, re.DOTALL)
    return (yaml.safe_load(front[1]) if front else None) or {}


def check_card(readme: str) -> None:
    if fault := _fault(readme):
        raise Refusal(400, fault, errors=[{"message": fault}])


@route("POST", "/api/validate-yaml")
def validate_yaml(hub: object, request: Request) -> Any:
    readme = request.json()["content"]
    if request.headers["Accept"] == "text/plain" and (fault := _fault(readme)):
        return Response(400, f"- Error: {fault}".encode())
    check_card(readme)
    return {"errors": [], "warnings": []}


def _fault(readme: str) -> str | None:
    try:
        card = card_metadata(readme)
    except yaml.YAMLError:
        card = None
    if not isinstance(card, dict):
        return "the metadata must be a YAML mapping"
    if not isinstance(card.get("tags", []), list):
        return '"tags" must be an array'
    given = card.get("license", [])
    if any(name not in LICENSES for name in (given if isinstance(given, list) else [given])):
        return f'"license" must be one of [{", ".join(LICENSES)}]'
    return None


@route("GET", "/api/whoami-v2")
def whoami(hub: Hub, request: Request) -> Any:
    user = hub.user(request)
    role = "read" if request.headers["Authorization"].endswith(":read") else "write"
    orgs = [{"name": name} for name in hub.organizations if hub.belongs(user, name)]
    token: dict[str, Any] = {"displayName": "local", "role": role}
    if request.headers["Authorization"].endswith(":files"):
        scoped = [{"entity": {"name": user}, "permissions": ["repo.content.read", "repo.write"]}]
        token |= {"role": "fineGrained", "fineGrained": {"global": [], "scoped": scoped}}
    return {"type": "user", "name": user, "orgs": orgs, "auth": {"accessToken": token}}


@route("GET", API + "/auth-check(?P<write>/write)?")
def auth_check(hub: Hub, request: Request, repo: ServedRepo, write: str = "") -> Any:
    if write:
        hub.writer(request, repo.namespace)
    return {}


@route("GET", API + "(?:/revision/(?P<revision>[^/]+))?")
def info(hub: Hub, request: Request, repo: ServedRepo, revision: str = "main") -> Any:
    commit = repo.at(revision)
    readme = commit.files.get("README.md")
    card = card_metadata(readme.content.decode()) if readme else {}
    return {
        "id": repo.id,
        "author": repo.namespace,
        "sha": commit.sha,
        "lastModified": commit.date,
        "private": repo.private,
        "sdk": repo.sdk,
        "tags": card.get("tags", []),
        "cardData": card,
        "siblings": [{"rfilename": name} for name in sorted(commit.files)],
    }


@route("GET", "/api/(?P<kind>dataset|space|model)s")
def search(hub: Hub, request: Request, kind: str) -> Response:
    shown = [repo for repo in hub.repos.values() if repo.kind == kind and hub.shows(request, repo)]
    found = [
        each
        for each in (info(hub, request, repo) for repo in shown)
        if request.option("author") in (None, each["author"])
        and (request.option("search") or "") in each["id"]
        and all(tag in each["tags"] for tag in request.query.get("filter", []))
    ]
    return _page(request, found)


@route("GET", API + "/refs")
def refs(hub: Hub, request: Request, repo: ServedRepo) -> Any:
    groups = {"branches": "heads", "tags": "tags", "converts": "convert", "pullRequests": "pr"}
    return {
        group: [
            {"name": ref.split("/", 2)[2], "ref": ref, "targetCommit": commit.sha}
            for ref, commit in repo.refs.items()
            if ref.startswith(f"refs/{folder}/")
        ]
        for group, folder in groups.items()
    }


@route("GET", API + "/commits/(?P<revision>[^/]+)")
def commits(hub: Hub, request: Request, repo: ServedRepo, revision: str) -> Response:
    history = [
        {
            "id": commit.sha,
            "title": commit.title,
            "message": commit.description,
            "date": commit.date,
            "authors": [{"user": commit.author}],
        }
        for commit in repo.at(revision).ancestry()
    ]
    return _page(request, history)


@route("GET", API + "/tree/(?P<revision>[^/]+)(?:/(?P<folder>.*))?")
def tree(hub: Hub, request: Request, repo: ServedRepo, revision: str, folder: str = "") -> Response:
    entries, root = _entries(repo.at(revision)), PurePosixPath(folder)
    if folder and entries.get(str(root), {}).get("type") != "directory":
        raise Refusal(404, f"{folder} does not exist on {revision}", "EntryNotFound")
    depth = None if request.flag("recursive") else 1
    inside = [entries[name] for name in entries if root in PurePosixPath(name).parents[:depth]]
    return _page(request, inside)


@route("POST", API + "/paths-info/(?P<revision>[^/]+)")
def paths_info(hub: Hub, request: Request, repo: ServedRepo, revision: str) -> Any:
    entries = _entries(repo.at(revision))
    asked = parse_qs(request.body.decode()).get("paths", [])
    return [entries[name] for name in asked if name in entries]


@route("GET", REPO + "/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
def resolve(hub: Hub, request: Request, repo: ServedRepo, revision: str, name: str) -> Response:
    commit = repo.at(revision)
    if name not in commit.files:
        missing = Refusal(404, "Entry not found", "EntryNotFound").response
        missing.headers["X-Repo-Commit"] = commit.sha
        return missing
    blob = commit.files[name]
    size = len(blob.content)
    headers = {"X-Repo-Commit": commit.sha, "ETag": f'"{blob.oid}"', "Accept-Ranges": "bytes"}
    if blob.in_lfs:
        headers |= {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": str(size)}
    if span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
        first, last = int(span[1]), min(int(span[2] or size), size - 1)
        if first >= size:
            raise Refusal(416, "Range not satisfiable")
        headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        return Response(206, blob.content[first : last + 1], headers)
    return Response(200, blob.content, headers)


def _entries(commit: Commit) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for name, blob in sorted(commit.files.items()):
        for folder in map(str, PurePosixPath(name).parents[:-1]):
            oid = hashlib.sha1(f"{commit.sha}/{folder}".encode()).hexdigest()
            entries[folder] = {"type": "directory", "path": folder, "oid": oid, "size": 0}
        size = len(blob.content)
        entries[name] = {"type": "file", "path": name, "oid": blob.oid, "size": size}
        if blob.in_lfs:
            pointer = {"oid": blob.sha256, "size": size, "pointerSize": len(blob.in_git)}
            entries[name]["lfs"] = pointer
    return entries


def _page(request: Request, items: list[Any]) -> Response:
    start = int(request.option("cursor") or 0)
    response = reply(items[start : start + PAGE])
    if start + PAGE < len(items):
        query = urlencode(request.query | {"cursor": [str(start + PAGE)]}, doseq=True)
        response.headers["Link"] = f'<{request.origin}{request.path}?{query}>; rel="next"'
    return response
