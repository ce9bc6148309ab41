"""Review: each pull request is read at one commit, scored, and copied onto the board.

It is never merged, since a merge takes whatever its author has pushed by then. Entries' files
and scores land in one commit on a known parent, so of two reviewers one starts over.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal, TypeVar

from tdahub._progress import notice, progress
from tdahub.errors import HubError, IntegrityError
from tdahub.hub.pulls import Pull
from tdahub.hub.transport import Conflict, Unreachable
from tdahub.leaderboard.display.standings import report_withheld
from tdahub.leaderboard.review.batch import Batch
from tdahub.leaderboard.review.scorekeeper import Scorekeeper
from tdahub.leaderboard.storage.base import PathLike, Place
from tdahub.leaderboard.storage.formats import (
    SCORES,
    NewerFormat,
    Refusal,
)
from tdahub.leaderboard.storage.state import State, read_state
from tdahub.report.escaping import one_line
from tdahub.training.plan import Workers

_T = TypeVar("_T")
_ATTEMPTS = 20
_LONGEST_REASON = 1000
# A pull request that meets one of these waits, and must not hold up those behind it.
_SETBACKS = (HubError, NewerFormat, OSError, RecursionError)


@dataclass(frozen=True)
class Verdict:
    """What became of a pull request. One that is ``postponed`` stays open for the next review."""

    pull: int
    author: str
    status: Literal["accepted", "refused", "postponed"]
    reason: str


def review(
    place: Place, sealed: Sequence[PathLike], token: str | None, workers: Workers
) -> list[Verdict]:
    board = read_state(place).board
    place.prepare()
    place.check_may_close()
    reviewer = _Reviewer(place, Scorekeeper(place, board, sealed, token, workers))
    waiting, verdicts, singly = place.pulls(), [], False
    while waiting:
        try:
            found = _until_unopposed(reviewer.settle, waiting[:1] if singly else waiting)
        except _SETBACKS as error:
            # Any entry may be why their commit failed, so from here on each has its own.
            postponed = _postponed(waiting[0], error)
            found, singly = [postponed] if singly else [], True
        verdicts += [verdict for verdict in found if verdict]
        waiting = waiting[len(found) :]
    _until_unopposed(reviewer.recompute)
    return verdicts


def _until_unopposed(step: Callable[..., _T], *arguments: object) -> _T:
    for _ in range(_ATTEMPTS - 1):
        try:
            return step(*arguments)
        except Conflict:
            continue
    return step(*arguments)


def _postponed(pull: Pull, error: Exception) -> Verdict:
    if isinstance(error, Unreachable):
        raise error
    return Verdict(pull.number, pull.author, "postponed", _short(error))


def _short(error: Exception) -> str:
    text = one_line(str(error))
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}…"


@dataclass(frozen=True)
class _Reviewer:
    place: Place
    keeper: Scorekeeper

    def settle(self, pulls: Sequence[Pull]) -> list[Verdict | None]:
        """Accept or refuse as many of `pulls`, from the first, as one commit holds.

        None stands for one that is still empty, or that another reviewer has answered.
        """
        # In this order, no commit of a pull request that is on the board is newer than ours.
        state, still_open = self._state(), self._open()
        found: list[tuple[Verdict | None, str]] = []
        with (
            tempfile.TemporaryDirectory(prefix="tdahub-") as scratch,
            progress("Reviewing", len(pulls)) as advance,
        ):
            batch = Batch(self.place, self.keeper, state, Path(scratch))
            for pull in takewhile(lambda _: not batch.is_full, pulls):
                found.append(self._judge(pull, batch) if pull.number in still_open else (None, ""))
                advance(1)
            if not (still_open := self._open()).issuperset(batch.pulls):
                raise Conflict("A pull request was closed during its review. Try again.")
            batch.commit()
        return [
            self._answer(pull, verdict, revision) if verdict and pull.number in still_open else None
            for pull, (verdict, revision) in zip(pulls, found, strict=False)
        ]

    def _judge(self, pull: Pull, batch: Batch) -> tuple[Verdict | None, str]:
        """Return the verdict, and the revision of `pull` that it is about."""
        try:
            revision = self.place.revision_of(pull)
            proposal = self.place.proposal(pull, revision)
            if not proposal.changed:
                return None, revision
            answer = batch.accept(pull, proposal)
        except Refusal as error:
            return Verdict(pull.number, pull.author, "refused", _short(error)), revision
        except Conflict:
            raise
        except _SETBACKS as error:
            return _postponed(pull, error), ""
        return Verdict(pull.number, pull.author, "accepted", answer), revision

    def _answer(self, pull: Pull, verdict: Verdict, revision: str) -> Verdict:
        try:
            # What was pushed in the meantime has no score yet, and waits for the next review.
            if verdict.status != "postponed" and self.place.revision_of(pull) == revision:
                self.place.close(pull, f"{verdict.status.title()} at {revision}.\n{verdict.reason}")
        except _SETBACKS as error:
            return _postponed(pull, error)
        return verdict

    def _open(self) -> set[int]:
        return {pull.number for pull in self.place.pulls()}

    def recompute(self) -> None:
        """Bring the ledger into line with the files, whoever else has changed either."""
        state = self._state()
        report_withheld(state)
        ledger = self.keeper.ledger(state.entries, sorted(state.intact), state.tree)
        if ledger != state.ledger:
            self.place.commit({SCORES: ledger.to_bytes()}, "Recompute the scores", state.tree)
            notice(f"{SCORES} was out of step with the entries or baselines, and is recomputed.")

    def _state(self) -> State:
        state = read_state(self.place)
        if state.board.key != self.keeper.board.key:
            raise IntegrityError(f"The benchmarks of {self.place.name} changed during review.")
        return state
