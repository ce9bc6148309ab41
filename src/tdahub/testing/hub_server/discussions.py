"""Routes for discussions and pull requests."""

from typing import Any

from tdahub.testing.hub_server.reading import PAGE
from tdahub.testing.hub_server.state import (
    API,
    Blob,
    Commit,
    Discussion,
    Hub,
    Refusal,
    Request,
    ServedRepo,
    route,
)

ONE = API + r"/discussions/(?P<number>\d+)"


@route("GET", API + "/discussions")
def listing(hub: Hub, request: Request, repo: ServedRepo) -> Any:
    found = [
        _summary(repo, each)
        for each in reversed(repo.discussions)
        if request.option("author") in (None, each.author)
        and request.option("type") in (None, "all", "pull_request" if each.base else "discussion")
        and request.option("status") in (None, "all", "open" if _is_open(each) else "closed")
    ]
    start = int(request.option("p") or 0) * PAGE
    return {"discussions": found[start : start + PAGE], "count": len(found), "start": start}


@route("POST", API + "/discussions")
def start(hub: Hub, request: Request, repo: ServedRepo) -> Any:
    asked = request.json()
    pull = asked.get("pullRequest", False)
    discussion = repo.discuss(
        asked["title"], hub.discussant(request), asked["description"], pull=pull
    )
    if pull:
        discussion.status = "draft"
    return {"num": discussion.number}


@route("GET", ONE)
def details(hub: Hub, request: Request, repo: ServedRepo, number: str) -> Any:
    discussion = _find(repo, number)
    return _summary(repo, discussion) | {
        "events": discussion.events,
        "changes": {"base": "refs/heads/main"},
        "filesWithConflicts": _merged(repo, discussion)[1] if _is_open(discussion) else [],
    }


@route("POST", ONE + "/comment")
def comment(hub: Hub, request: Request, repo: ServedRepo, number: str) -> Any:
    text = request.json()["comment"]
    return {"newMessage": _find(repo, number).comment(hub.discussant(request), text)}


@route("POST", ONE + "/status")
def status(hub: Hub, request: Request, repo: ServedRepo, number: str) -> Any:
    discussion = _find(repo, number)
    user = hub.discussant(
        request, None if hub.user(request) == discussion.author else repo.namespace
    )
    wanted = request.json()["status"]
    if discussion.status in ("merged", wanted):
        raise Refusal(400, f"The discussion is already {discussion.status}")
    return {"newStatus": _conclude(request, discussion, user, wanted)}


@route("POST", ONE + "/merge")
def merge(hub: Hub, request: Request, repo: ServedRepo, number: str) -> Any:
    pull, user = _find(repo, number), hub.discussant(request, repo.namespace)
    if not pull.base or pull.status != "open":
        raise Refusal(400, "Only an open pull request can be merged")
    files, conflicts = _merged(repo, pull)
    if conflicts:
        raise Refusal(409, f"There are merge conflicts in {', '.join(conflicts)}")
    title = f"{pull.title} (#{pull.number})"
    repo.advance("refs/heads/main", Commit(files, repo.at("main"), title, user))
    _conclude(request, pull, user, "merged")
    return {}


def _find(repo: ServedRepo, number: str) -> Discussion:
    if not 1 <= int(number) <= len(repo.discussions):
        raise Refusal(404, f"No discussion found matching num #{number}")
    return repo.discussions[int(number) - 1]


def _is_open(discussion: Discussion) -> bool:
    return discussion.status in ("open", "draft")


def _summary(repo: ServedRepo, discussion: Discussion) -> dict[str, Any]:
    return {
        "num": discussion.number,
        "title": discussion.title,
        "author": {"name": discussion.author},
        "createdAt": discussion.date,
        "status": discussion.status,
        "isPullRequest": discussion.base is not None,
        "repo": {"name": repo.id, "type": repo.kind},
    }


def _conclude(request: Request, discussion: Discussion, user: str, status: str) -> dict[str, Any]:
    if text := request.json().get("comment"):
        discussion.comment(user, text)
    discussion.status = status
    return discussion.record("status-change", user, status=status)


def _merged(repo: ServedRepo, pull: Discussion) -> tuple[dict[str, Blob], list[str]]:
    """Return main with the pull request's changes, and the files that both have changed."""
    files, conflicts = dict(repo.at("main").files), []
    base, theirs = (pull.base.files, repo.refs[pull.ref].files) if pull.base else ({}, {})
    for name in sorted(base | theirs):
        if theirs.get(name) in (base.get(name), files.get(name)):
            continue
        if files.get(name) != base.get(name):
            conflicts.append(name)
        elif name in theirs:
            files[name] = theirs[name]
        else:
            del files[name]
    return files, conflicts
