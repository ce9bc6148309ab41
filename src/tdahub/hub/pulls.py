"""Pull requests."""

from collections.abc import Mapping
from dataclasses import dataclass

from tdahub.errors import HubError
from tdahub.hub.repo import Content, Repo, account, accounts, holds_all
from tdahub.hub.transport import call


@dataclass(frozen=True)
class Pull:
    number: int
    title: str
    author: str
    url: str

    @property
    def ref(self) -> str:
        """The revision that `Repo.resolve` turns into the pull request's latest commit."""
        return f"refs/pr/{self.number}"


def open_pulls(repo: Repo, *, author: str | None = None) -> list[Pull]:
    """Return the open pull requests, the oldest first. The Hub counts drafts as open; we do not."""
    found = call(
        f"list the pull requests of {repo.id}",
        lambda: list(
            repo.api.get_repo_discussions(
                repo.id,
                repo_type=repo.kind,
                author=author,
                discussion_type="pull_request",
                discussion_status="open",
            )
        ),
    )
    ready = (each for each in found if each.status == "open")
    pulls = [Pull(each.num, each.title, each.author, each.url) for each in ready]
    return sorted(pulls, key=lambda pull: pull.number)


def propose(repo: Repo, add: Mapping[str, Content], title: str, description: str = "") -> Pull:
    """Open one pull request that adds files, or return the user's open one that is the same."""
    user = repo.user()

    def opened() -> Pull | None:
        for pull in open_pulls(repo, author=user):
            if pull.title == title and holds_all(repo.files(repo.resolve(pull.ref)), add):
                return pull
        return None

    def send() -> Pull:
        info = repo.send(add, (), title, pull_description=description)
        if info.pr_num is None:
            raise HubError(f"{repo.id} already holds these files, so there is nothing to propose.")
        return Pull(info.pr_num, title, user, str(info.pr_url))

    return opened() or call(f"open a pull request on {repo.id}", send, opened)


def base(repo: Repo, commit: str) -> str:
    """Return the commit of ``main`` that a pull request's `commit` grew from."""
    main = repo.history()
    return next(sha for sha in repo.history(commit) if sha in main)


def is_open(repo: Repo, number: int) -> bool:
    details = call(
        f"read pull request {number} of {repo.id}",
        lambda: repo.api.get_discussion_details(repo.id, number, repo_type=repo.kind),
    )
    return details.status == "open"


def check_may_close(repo: Repo) -> None:
    """Refuse a fine-grained token without that right, which does not come with that to write."""
    token = account(repo.api, repo.id).get("auth", {}).get("accessToken", {})
    if not (granted := token.get("fineGrained")):
        return
    names = {repo.id.lower(), repo.id.lower().partition("/")[0]}
    scopes = [s for s in granted.get("scoped", []) if s["entity"].get("name", "").lower() in names]
    rights = [granted.get("global", []), *(scope["permissions"] for scope in scopes)]
    if not any("discussion.write" in each for each in rights):
        accounts.clear()  # so that a token which is then mended counts at once
        raise HubError(
            f"Cannot review {repo.id}: the token may not close its pull requests. In the token's "
            "settings on the Hub, allow it to interact with that repo's discussions."
        )


def close(repo: Repo, number: int, text: str) -> None:
    """Answer a pull request. One that is no longer open stays as it is."""
    try:
        call(
            f"close pull request {number} of {repo.id}",
            lambda: bool(
                repo.api.change_discussion_status(
                    repo.id, number, "closed", comment=text, repo_type=repo.kind
                )
            ),
            lambda: not is_open(repo, number) or None,
        )
    except HubError:
        if is_open(repo, number):
            raise
