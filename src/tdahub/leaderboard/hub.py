"""A board in a Hub dataset repo."""

from collections.abc import Mapping
from pathlib import Path

from tdahub.errors import HubError
from tdahub.hub.repo import Content, Repo, holds_all
from tdahub.hub.transport import call
from tdahub.leaderboard.formats import Pull, Tree
from tdahub.results.escaping import markdown
from tdahub.store.manifest import hash_file


class HubTree(Tree):
    def __init__(self, repo: Repo, commit: str) -> None:
        self._repo, self.revision, self.files = repo, commit, repo.files(commit)
        self.sizes = {name: file.size for name, file in self.files.items()}

    def sha256(self, name: str) -> str:
        if digest := self.files[name].sha256:
            return digest
        with self.copy_of(name) as path:
            return hash_file(path)

    def fetch(self, name: str, target: Path) -> None:
        self._repo.download(self.revision, name, self.files[name], target)

    def url(self, name: str) -> str:
        return self._repo.url(self.revision, name)


class HubPlace(Repo):
    folder = None
    files_a_commit = 80  # the Hub advises under 100

    def __init__(self, repo_id: str, token: str | None) -> None:
        super().__init__(repo_id, token)
        self.name, self.token = repo_id, token

    def head(self) -> Tree:
        return HubTree(self, self.resolve())

    def propose(self, add: Mapping[str, Content], title: str, text: str) -> Pull:
        """Open one pull request that adds files, or return the user's open one that has them."""
        user = self.user()

        def opened() -> Pull | None:
            same = self.pulls(user, title)
            return next((p for p in same if holds_all(self.files(self.revision_of(p)), add)), None)

        def send() -> Pull:
            info = self.send(add, (), title, commit_description=text, create_pr=True)
            if info.pr_num is None:
                raise HubError(f"{self.id} already holds these files, so there is nothing to add.")
            return Pull(info.pr_num, user, str(info.pr_url))

        return opened() or call(f"open a pull request on {self.id}", send, opened)

    def pulls(self, author: str | None = None, title: str | None = None) -> list[Pull]:
        """Return the open ones, the oldest first. The Hub counts drafts as open; we do not."""
        action = f"list the pull requests of {self.id}"
        wanted = {"author": author, "discussion_type": "pull_request", "discussion_status": "open"}
        found = self.ask(action, self.api.get_repo_discussions, **wanted)
        ready = (each for each in found if each.status == "open" and title in (None, each.title))
        return sorted(Pull(each.num, each.author, each.url) for each in ready)

    def revision_of(self, pull: Pull) -> str:
        return self.resolve(f"refs/pr/{pull.number}")

    def proposal(self, pull: Pull, revision: str) -> Tree:
        """Compare a pull request with the commit of ``main`` that it grew from."""
        tree, main = HubTree(self, revision), self.history()
        base = next(sha for sha in self.history(revision) if sha in main)
        before, after = self.files(base), tree.files
        tree.changed = [name for name in before | after if before.get(name) != after.get(name)]
        return tree

    def close(self, pull: Pull, text: str) -> None:
        """Answer a pull request. One that is no longer open stays as it is."""
        # A reason may quote a submitter, whose words must not become a link or a mention.
        comment = "\n\n".join(map(markdown, text.splitlines()))

        def send() -> object:
            return self.api.change_discussion_status(
                self.id, pull.number, "closed", comment=comment, repo_type=self.kind
            )

        def closed() -> bool | None:
            return pull.number not in {each.number for each in self.pulls()} or None

        try:
            call(f"close pull request {pull.number} of {self.id}", send, closed)
        except HubError:
            if not closed():
                raise
