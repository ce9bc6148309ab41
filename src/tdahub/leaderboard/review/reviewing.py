"""Review: each pull request is read at one commit, scored, and copied onto the board.

It is never merged, since a merge takes whatever its author has pushed by then. An entry's files
and scores land in one commit on a known parent, so of two reviewers one starts over.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeVar

from tdahub._progress import notice, progress
from tdahub.errors import HubError, IntegrityError
from tdahub.hub.pulls import Pull
from tdahub.hub.repo import Content
from tdahub.hub.transport import Conflict, Unreachable
from tdahub.leaderboard.display.standings import report_withheld
from tdahub.leaderboard.review.inspection import inspect
from tdahub.leaderboard.review.scorekeeper import Scorekeeper
from tdahub.leaderboard.storage.base import PathLike, Place, Proposal
from tdahub.leaderboard.storage.formats import (
    ENTRY,
    SCORES,
    Accepted,
    Ledger,
    NewerFormat,
    Refusal,
    Submission,
)
from tdahub.leaderboard.storage.state import State, read_state
from tdahub.report.escaping import one_line
from tdahub.report.tables import number

_T = TypeVar("_T")
_ATTEMPTS = 20
_LONGEST_REASON = 1000


@dataclass(frozen=True)
class Verdict:
    """What became of a pull request. One that is ``postponed`` stays open for the next review."""

    pull: int
    author: str
    status: Literal["accepted", "refused", "postponed"]
    reason: str


def review(place: Place, sealed: Sequence[PathLike], token: str | None) -> list[Verdict]:
    board = read_state(place).board
    place.prepare()
    reviewer = _Reviewer(place, Scorekeeper(place, board, sealed, token))
    pulls, verdicts = place.pulls(), []
    with progress("Reviewing", len(pulls)) as advance:
        for pull in pulls:
            try:
                verdict = _until_unopposed(reviewer.settle, pull)
            except Unreachable:
                raise
            except (HubError, NewerFormat, OSError, RecursionError) as error:
                # One pull request that cannot be read must not hold up those behind it.
                verdict = Verdict(pull.number, pull.author, "postponed", _short(error))
            verdicts += [verdict] if verdict else []
            advance(1)
    _until_unopposed(reviewer.recompute)
    return verdicts


def _until_unopposed(step: Callable[..., _T], *arguments: object) -> _T:
    for _ in range(_ATTEMPTS - 1):
        try:
            return step(*arguments)
        except Conflict:
            continue
    return step(*arguments)


def _short(error: Exception) -> str:
    text = one_line(str(error))
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}…"


@dataclass(frozen=True)
class _Reviewer:
    place: Place
    keeper: Scorekeeper

    def settle(self, pull: Pull) -> Verdict | None:
        """Accept or refuse `pull`. None if it is still empty, or another reviewer has answered."""
        # In this order, no commit of the pull request that is on the board is newer than ours.
        state = self._state()
        if all(pull.number != each.number for each in self.place.pulls()):
            return None
        revision = self.place.revision_of(pull)
        try:
            proposal = self.place.proposal(pull, revision)
            if not proposal.changed:
                return None
            verdict = Verdict(
                pull.number, pull.author, "accepted", self._accept(pull, proposal, state)
            )
        except Refusal as error:
            verdict = Verdict(pull.number, pull.author, "refused", _short(error))
        # What was pushed in the meantime has no score yet, and waits for the next review.
        if self.place.revision_of(pull) == revision:
            self.place.close(pull, f"{verdict.status.title()} at {revision}.\n{verdict.reason}")
        return verdict

    def _accept(self, pull: Pull, proposal: Proposal, state: State) -> str:
        submission, revision = inspect(proposal, pull.author, state), proposal.tree.revision
        folder = submission.folder
        held = state.entries.get(folder)
        if held and held.pull > pull.number:
            raise Refusal(f"The later pull request {held.pull} has replaced this one.")
        if (
            held
            and held.submission == submission
            and folder in state.intact
            and ((held.pull, held.commit) == (pull.number, revision))
        ):
            return _summary(submission.name, state.ledger)
        with tempfile.TemporaryDirectory(prefix="tdahub-") as scratch:
            files: dict[str, Content] = {f"{folder}/{ENTRY}": submission.to_bytes()}
            for name in map(submission.file, submission.attributions):
                files[name] = Path(scratch, name)
                proposal.tree.fetch(name, Path(scratch, name))
            self.keeper.examine(submission, Path(scratch))
            entry = Accepted(
                submission=submission,
                author=pull.author,
                pull=pull.number,
                commit=revision,
                date=datetime.now(UTC).date().isoformat(),
                attempts=held.attempts + 1 if held else 1,
                since=_since(submission, pull.number, held),
            )
            entries, scored = state.entries | {folder: entry}, {*state.intact, folder}
            ledger = self.keeper.ledger(entries, sorted(scored), state.tree)
            files[SCORES] = ledger.to_bytes()
            old = [n for n in state.tree.sizes if n.startswith(f"{folder}/") and n not in files]
            self.place.commit(files, f"Score {folder} (#{pull.number})", state.tree, old)
        return _summary(submission.name, ledger)

    def recompute(self) -> None:
        """Bring the ledger into line with the files, whoever else has changed either."""
        state = self._state()
        report_withheld(state)
        ledger = self.keeper.ledger(state.entries, sorted(state.intact), state.tree)
        if ledger != state.ledger:
            self.place.commit({SCORES: ledger.to_bytes()}, "Recompute the scores", state.tree)
            notice(f"{SCORES} did not agree with the attributions, and has been recomputed.")

    def _state(self) -> State:
        state = read_state(self.place)
        if state.board.key != self.keeper.board.key:
            raise IntegrityError(f"The benchmarks of {self.place.name} changed during review.")
        return state


def _since(submission: Submission, pull: int, held: Accepted | None) -> dict[str, int]:
    """Keep the age of unchanged files, or a new description would make the original the copy."""
    old = held.submission.attributions if held else {}
    return {
        key: held.since[key] if held and key in old and old[key].sha256 == part.sha256 else pull
        for key, part in submission.attributions.items()
    }


def _summary(name: str, ledger: Ledger) -> str:
    lines = [f"{name} is on the board."]
    for bench_id, ranking in ledger.benchmarks.items():
        for row in (row for row in ranking.rows if row.name == name):
            line = f"{bench_id}: {number(row.score)}"
            if row.public_score is not None:
                line += f" sealed, {number(row.public_score)} public"
            lines.append(line + ", flagged" * row.flagged)
    return "\n".join(lines)
