"""Entries that land in one commit, so that a backlog is not ranked and written once for each."""

from datetime import UTC, datetime
from pathlib import Path
from textwrap import shorten

from tdahub.hub.pulls import Pull
from tdahub.hub.repo import Content
from tdahub.leaderboard.review.inspection import inspect
from tdahub.leaderboard.review.scorekeeper import Scorekeeper
from tdahub.leaderboard.storage.base import Place, Proposal
from tdahub.leaderboard.storage.formats import ENTRY, SCORES, Refusal, Submission
from tdahub.leaderboard.storage.ledger import Accepted
from tdahub.leaderboard.storage.state import State
from tdahub.report.tables import number

_BYTES = 2**30  # of attributions that wait in the scratch folder


class Batch:
    """Each pull request is checked against the board as those before it will leave it."""

    def __init__(self, place: Place, keeper: Scorekeeper, state: State, scratch: Path) -> None:
        self._place, self._keeper, self._state, self._scratch = place, keeper, state, scratch
        self._entries, self._intact = dict(state.entries), set(state.intact)
        self._files: dict[str, dict[str, Content]] = {}  # by folder
        self._count = self._bytes = 0
        self.pulls: list[int] = []

    @property
    def is_full(self) -> bool:
        return self._bytes >= _BYTES or self._count >= self._place.files_a_commit

    def accept(self, pull: Pull, proposal: Proposal) -> str:
        """Score and add an entry, and return the answer to its author, or raise a `Refusal`."""
        submission = inspect(proposal, pull.author, self._state.board, self._entries)
        folder, revision = submission.folder, proposal.tree.revision
        held = self._entries.get(folder)
        if held and held.pull > pull.number:
            raise Refusal(f"The later pull request {held.pull} has replaced this one.")
        landed = held and (held.submission, held.pull, held.commit)
        if folder in self._intact and landed == (submission, pull.number, revision):
            return self._answer(folder)
        root = self._scratch / str(pull.number)
        files: dict[str, Content] = {f"{folder}/{ENTRY}": submission.to_bytes()}
        for name in map(submission.file, submission.attributions):
            self._bytes += proposal.tree.sizes[name]
            files[name] = root / name
            proposal.tree.fetch(name, root / name)
        self._keeper.examine(submission, root)
        self._entries[folder] = Accepted(
            submission=submission,
            author=pull.author,
            pull=pull.number,
            commit=revision,
            date=datetime.now(UTC).date().isoformat(),
            attempts=held.attempts + 1 if held else 1,
            since=_since(submission, pull.number, held),
        )
        self._intact.add(folder)
        self._files[folder] = files
        self._count += len(files)
        self.pulls.append(pull.number)
        return self._answer(folder)

    def commit(self) -> None:
        """Put the entries and the new ranks on the board, or raise `Conflict` if it has changed."""
        if not self.pulls:
            return
        tree = self._state.tree
        files = {name: each[name] for each in self._files.values() for name in each}
        files[SCORES] = self._keeper.ledger(self._entries, sorted(self._intact), tree).to_bytes()
        others = tree.sizes.keys() - files.keys()
        old = [name for name in others if "/".join(name.split("/")[:2]) in self._files]
        title = "Score " + ", ".join(f"#{pull}" for pull in self.pulls)
        self._place.commit(files, shorten(title, 100), tree, old)

    def _answer(self, folder: str) -> str:
        name = self._entries[folder].submission.name
        alone = self._keeper.ledger({folder: self._entries[folder]}, [folder], self._state.tree)
        lines = [f"{name} is on the board."]
        for bench_id, ranking in alone.benchmarks.items():
            for row in (row for row in ranking.rows if row.name == name):
                line = f"{bench_id}: {number(row.score)}"
                if row.public_score is not None:
                    line += f" sealed, {number(row.public_score)} public"
                lines.append(line + ", flagged" * row.flagged)
        return "\n".join(lines)


def _since(submission: Submission, pull: int, held: Accepted | None) -> dict[str, int]:
    """Keep the age of unchanged files, or a new description would make the original the copy."""
    old = held.submission.attributions if held else {}
    return {
        key: held.since[key] if held and key in old and old[key].sha256 == part.sha256 else pull
        for key, part in submission.attributions.items()
    }
