"""A board in a Hub dataset repo."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from tdahub.hub import pulls
from tdahub.hub.pulls import Pull
from tdahub.hub.repo import Content, Repo
from tdahub.leaderboard.place import Place, Proposal, Tree
from tdahub.results.escaping import markdown
from tdahub.store.manifest import hash_file


class HubTree(Tree):
    def __init__(self, repo: Repo, commit: str) -> None:
        self._repo, self.revision, self.files = repo, commit, repo.files(commit)
        self.sizes = {name: file.size for name, file in self.files.items()}

    def sha256(self, name: str) -> str:
        if digest := self.files[name].sha256:
            return digest
        with tempfile.TemporaryDirectory(prefix="tdahub-") as scratch:
            self.fetch(name, Path(scratch, "file"))
            return hash_file(Path(scratch, "file"))

    def fetch(self, name: str, target: Path) -> None:
        self._repo.download(self.revision, name, self.files[name], target)

    def url(self, name: str) -> str:
        return self._repo.url(self.revision, name)


class HubPlace(Place):
    files_a_commit = 80  # the Hub advises under 100

    def __init__(self, repo_id: str, token: str | None) -> None:
        self.name, self._repo = repo_id, Repo(repo_id, token)

    def prepare(self, private: bool | None = None) -> None:
        self._repo.prepare(private)

    def check_may_close(self) -> None:
        pulls.check_may_close(self._repo)

    def is_private(self) -> bool:
        return self._repo.is_private()

    def user(self) -> str:
        return self._repo.user()

    def head(self) -> Tree:
        return HubTree(self._repo, self._repo.resolve())

    def commit(
        self, add: Mapping[str, Content], message: str, parent: Tree, delete: Collection[str] = ()
    ) -> None:
        self._repo.commit(add, message, parent=parent.revision, delete=delete)

    def propose(self, add: Mapping[str, Content], title: str, text: str) -> Pull:
        return pulls.propose(self._repo, add, title, _as_markdown(text))

    def pulls(self) -> list[Pull]:
        return pulls.open_pulls(self._repo)

    def revision_of(self, pull: Pull) -> str:
        return self._repo.resolve(pull.ref)

    def proposal(self, pull: Pull, revision: str) -> Proposal:
        tree = HubTree(self._repo, revision)
        before, after = self._repo.files(pulls.base(self._repo, revision)), tree.files
        return Proposal(tree, [n for n in before | after if before.get(n) != after.get(n)])

    def close(self, pull: Pull, text: str) -> None:
        pulls.close(self._repo, pull.number, _as_markdown(text))


def _as_markdown(text: str) -> str:
    """A reason may quote a submitter, whose words must not become a link or a mention."""
    return "\n\n".join(map(markdown, text.splitlines()))
