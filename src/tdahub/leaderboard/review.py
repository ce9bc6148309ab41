"""Review: each pull request is read at one commit, scored, and copied onto the board.

It is never merged, since a merge takes whatever its author has pushed by then. Entries' files
and scores land in one commit on a known parent, so of two reviewers one starts over.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path, PurePosixPath
from textwrap import shorten
from typing import Literal, TypeVar

from tdahub._progress import notice, progress
from tdahub.benchmarks.evaluate.stored_results import STORED
from tdahub.errors import HubError, IntegrityError
from tdahub.hub.repo import Content
from tdahub.hub.transport import Conflict, Unreachable
from tdahub.leaderboard.formats import (
    ENTRY,
    SCORES,
    Accepted,
    Board,
    Description,
    Pull,
    Rejection,
    Submission,
    Tree,
)
from tdahub.leaderboard.place import BoardState, PathLike, Place, read_state
from tdahub.leaderboard.scorekeeper import Scorekeeper
from tdahub.leaderboard.views import report_withheld
from tdahub.metrics.outputs import SCORE
from tdahub.results.escaping import one_line
from tdahub.results.layout import number
from tdahub.store.manifest import NewerFormat
from tdahub.training.workers import Workers

_T = TypeVar("_T")
_ATTEMPTS = 20
_BYTES = 2**30  # of attributions that wait in the scratch folder
_LONGEST_REASON = 1000
# A pull request that meets one of these waits, and must not hold up those behind it.
_SETBACKS = (HubError, NewerFormat, OSError, RecursionError)
Entries = Mapping[str, Accepted]  # by folder
_NO_CLAIMS = "Scores are recomputed by review, never claimed."


@dataclass(frozen=True)
class Decision:
    """What became of the request with the number `pull`, which `author` sent, and the `reason`.

    Its `status` is ``accepted``, ``refused`` or ``postponed``: left open for the next review.
    """

    pull: int
    author: str
    status: Literal["accepted", "refused", "postponed"]
    reason: str


def review(place: Place, sealed: Sequence[PathLike], workers: Workers) -> list[Decision]:
    board = read_state(place).board
    place.prepare()
    reviewer = _Reviewer(place, Scorekeeper(place, board, sealed, workers))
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


def _postponed(pull: Pull, error: Exception) -> Decision:
    if isinstance(error, Unreachable):
        raise error
    return Decision(pull.number, pull.author, "postponed", _short(error))


def _short(error: Exception) -> str:
    text = one_line(str(error))
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}…"


class _NextCommit:
    """Entries that land together, so that a backlog is not ranked and written once for each.

    Each pull request is checked against the board as those before it will leave it.
    """

    def __init__(self, place: Place, keeper: Scorekeeper, state: BoardState, scratch: Path) -> None:
        self._place, self._keeper, self._state, self._scratch = place, keeper, state, scratch
        self._entries, self._intact = dict(state.entries), set(state.intact)
        self._files: dict[str, dict[str, Content]] = {}  # by folder
        self._count = self._bytes = 0
        self.pulls: list[int] = []

    @property
    def is_full(self) -> bool:
        return self._bytes >= _BYTES or self._count >= self._place.files_a_commit

    def accept(self, pull: Pull, proposal: Tree) -> str:
        """Score and add an entry, and return the answer to its author, or raise a `Rejection`."""
        submission = inspect(proposal, pull.author, self._state.board, self._entries)
        folder, revision = submission.folder, proposal.revision
        held = self._entries.get(folder)
        if held and held.pull > pull.number:
            raise Rejection(f"The later pull request {held.pull} has replaced this one.")
        landed = held and (held.submission, held.pull, held.commit)
        if folder in self._intact and landed == (submission, pull.number, revision):
            return self._answer(folder)
        root = self._scratch / str(pull.number)
        files: dict[str, Content] = {f"{folder}/{ENTRY}": submission.to_bytes()}
        for name in map(submission.file, submission.attributions):
            self._bytes += proposal.sizes[name]
            files[name] = root / name
            proposal.fetch(name, root / name)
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

    def write(self) -> None:
        """Put the entries and the new ranks on the board, or raise `Conflict` if it has changed."""
        if not self.pulls:
            return
        tree = self._state.tree
        files = {name: each[name] for each in self._files.values() for name in each}
        files[SCORES] = self._keeper.ledger(self._entries, sorted(self._intact), tree).to_bytes()
        others = tree.sizes.keys() - files.keys()
        old = [name for name in others if "/".join(name.split("/")[:2]) in self._files]
        title = "Score " + ", ".join(f"#{pull}" for pull in self.pulls)
        self._place.commit(files, shorten(title, 100), parent=tree.revision, delete=old)

    def _answer(self, folder: str) -> str:
        submission = self._entries[folder].submission
        lines = [f"{submission.name} is on the board."]
        for bench_id in submission.attributions:
            marks = self._keeper.marks(submission, bench_id, self._state.tree)
            line = f"{bench_id}: {number(marks.ranked[SCORE])}"
            if marks.sealed:
                line += f" sealed, {number(marks.public[SCORE])} public"
            lines.append(line + ", flagged" * marks.flagged)
            lines += [f"‡ {one_line(caveat)}." for caveat in marks.public.caveats]
        return "\n".join(lines)


def _since(submission: Submission, pull: int, held: Accepted | None) -> dict[str, int]:
    """Keep the age of unchanged files, or a new description would make the original the copy."""
    old = held.submission.attributions if held else {}
    return {
        key: held.since[key] if held and key in old and old[key].sha256 == part.sha256 else pull
        for key, part in submission.attributions.items()
    }


@dataclass(frozen=True)
class _Reviewer:
    place: Place
    keeper: Scorekeeper

    def settle(self, pulls: Sequence[Pull]) -> list[Decision | None]:
        """Accept or refuse as many of `pulls`, from the first, as one commit holds.

        None stands for one that is still empty, or that another reviewer has answered.
        """
        # In this order, no commit of a pull request that is on the board is newer than ours.
        state, still_open = self._state(), self._open()
        found: list[tuple[Decision | None, str]] = []
        with (
            tempfile.TemporaryDirectory(prefix="tdahub-") as scratch,
            progress("Reviewing", len(pulls)) as advance,
        ):
            commit = _NextCommit(self.place, self.keeper, state, Path(scratch))
            for pull in takewhile(lambda _: not commit.is_full, pulls):
                found.append(self._judge(pull, commit) if pull.number in still_open else (None, ""))
                advance(1)
            if not (still_open := self._open()).issuperset(commit.pulls):
                raise Conflict("A pull request was closed during its review. Try again.")
            commit.write()
        return [
            self._answer(pull, verdict, revision) if verdict and pull.number in still_open else None
            for pull, (verdict, revision) in zip(pulls, found, strict=False)
        ]

    def _judge(self, pull: Pull, commit: _NextCommit) -> tuple[Decision | None, str]:
        """Return the verdict, and the revision of `pull` that it is about."""
        try:
            revision = self.place.revision_of(pull)
            proposal = self.place.proposal(pull, revision)
            if not proposal.changed:
                return None, revision
            answer = commit.accept(pull, proposal)
        except Rejection as error:
            return Decision(pull.number, pull.author, "refused", _short(error)), revision
        except Conflict:
            raise
        except _SETBACKS as error:
            return _postponed(pull, error), ""
        return Decision(pull.number, pull.author, "accepted", answer), revision

    def _answer(self, pull: Pull, verdict: Decision, revision: str) -> Decision:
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
            files = {SCORES: ledger.to_bytes()}
            self.place.commit(files, "Recompute the scores", parent=state.tree.revision)
            notice(f"{SCORES} was out of step with the entries or baselines, and is recomputed.")

    def _state(self) -> BoardState:
        state = read_state(self.place)
        if state.board.key != self.keeper.board.key:
            raise IntegrityError(f"The benchmarks of {self.place.name} changed during review.")
        return state


def inspect(tree: Tree, author: str, board: Board, entries: Entries) -> Submission:
    """Return what a pull request submits. Only its description is read, none of its tensors."""
    folder = _only_folder(tree)
    _check_owner(folder, author, entries)
    if f"{folder}/{ENTRY}" not in tree.sizes:
        raise Rejection(f"{folder} has no {ENTRY}. Make the pull request with `tdahub submit`.")
    try:
        submission = tree.read(f"{folder}/{ENTRY}", Submission)
    except NewerFormat:
        raise
    except IntegrityError as error:
        claimed = "unknown key 'score" in str(error)
        raise Rejection(f"{error} {_NO_CLAIMS}" if claimed else str(error)) from None
    if submission.folder != folder:
        raise Rejection(f"An entry named {submission.name!r} belongs in {submission.folder}.")
    check_name(submission, author, entries)
    if strays := sorted((tree.sizes.keys() & tree.changed) - set(submission.files)):
        raise Rejection(
            f"{strays[0]} does not belong in an entry, which holds {ENTRY} and the .safetensors "
            f"files that it lists. Nothing else is ever loaded. {_NO_CLAIMS}"
        )
    for bench_id, part in submission.attributions.items():
        name, pin = submission.file(bench_id), board.pins.get(bench_id)
        if pin is None:
            raise Rejection(f"{bench_id} is not on this board.")
        if part.fingerprint != pin.fingerprint:
            raise Rejection(pin.other_version(part.fingerprint, name))
        if name not in tree.sizes:
            raise Rejection(f"{ENTRY} lists {bench_id}, but {name} is missing.")
        if tree.sizes[name] > pin.max_bytes:
            raise Rejection(
                f"{name} has {tree.sizes[name]:,} bytes, over the limit of {pin.max_bytes:,}."
            )
    return submission


def _only_folder(proposal: Tree) -> str:
    folders = set()
    for name in sorted(proposal.changed):
        parts = PurePosixPath(name).parts
        if parts[0] != "entries" or len(parts) < 3:
            raise Rejection(
                f"It changes {name}, and may change only its own folder in entries/."
                + (f" {_NO_CLAIMS}" if name == SCORES else "")
            )
        folders.add("/".join(parts[:2]))
    if len(folders) > 1:
        first, second, *_ = sorted(folders)
        raise Rejection(f"It changes both {first} and {second}, and may change only its own entry.")
    return folders.pop()


def _check_owner(folder: str, author: str, entries: Entries) -> None:
    if (held := entries.get(folder)) and held.author != author:
        raise Rejection(
            f"The entry {held.submission.name!r} belongs to {held.author}, not to {author}. "
            "Submit under another name."
        )


def check_name(entry: Description, author: str, entries: Entries) -> None:
    """Refuse a name that is another's, or that would replace an entry spelt otherwise."""
    _check_owner(entry.folder, author, entries)
    if STORED.strip() in entry.name.casefold():
        raise Rejection(f"{STORED.strip()} is kept for the results that benchmarks hold.")
    if (held := entries.get(entry.folder)) and held.submission.name != entry.name:
        raise Rejection(
            f"{entry.name!r} is too like your entry {held.submission.name!r}. Use that name to "
            "replace it, or one that differs in more than case."
        )
