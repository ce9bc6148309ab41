"""A reviewer's judges, and the ledger that they compute from the attributions on the board.

No score is ever read back from the board. Those of single queries and subsets would let a
submitter climb the sealed truth, so they are never published, only cached by the reviewer.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tdahub.benchmarks.evaluate.evaluation import REFUSALS
from tdahub.config import settings
from tdahub.errors import IntegrityError
from tdahub.hub.transport import Conflict
from tdahub.leaderboard.pinning import load_pinned
from tdahub.leaderboard.review.baselines import families_of, score_best
from tdahub.leaderboard.review.inspection import score_file
from tdahub.leaderboard.review.ranking import rank
from tdahub.leaderboard.review.scoring import Judge, Scores
from tdahub.leaderboard.review.sealed import find_sealed
from tdahub.leaderboard.storage.base import PathLike, Place, Tree
from tdahub.leaderboard.storage.formats import BASELINE, RANKED_KINDS, Board, Refusal, Submission
from tdahub.leaderboard.storage.ledger import Accepted, Ledger
from tdahub.store.code_hash import hash_code
from tdahub.store.manifest import hash_file, hash_json
from tdahub.store.packages import hash_package
from tdahub.training.plan import Workers


class Scorekeeper:
    def __init__(
        self,
        place: Place,
        board: Board,
        sealed: Sequence[PathLike],
        token: str | None,
        workers: Workers,
    ) -> None:
        self.board = board
        self._judges = {}
        for pin in board.benchmarks:
            bench, queries = load_pinned(place, pin, token, workers=workers)
            truth = find_sealed(pin, bench, queries, sealed, token) if pin.seal else None
            self._judges[pin.id] = Judge(pin, bench, queries, truth)
        self._code: dict[str, list[str]] = {}
        self._known: dict[str, Scores] = {}
        self._trivial: dict[str, dict[str, Scores]] = {}
        self._cache = settings.home() / "reviews"
        self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)

    def examine(self, submission: Submission, root: Path) -> None:
        """Score the files of `submission` under `root`, or raise a `Refusal`."""
        for bench_id, part in submission.attributions.items():
            path, judge = root / submission.file(bench_id), self._judges[bench_id]
            if hash_file(path) != part.sha256:
                raise Refusal(
                    f"{path.name} is not the file whose hash entry.json gives. Submit it again."
                )
            self._once(judge, part.sha256, score_file, path)

    def ledger(self, entries: Mapping[str, Accepted], scored: Sequence[str], tree: Tree) -> Ledger:
        """Return the ledger of `entries`, in which the folders `scored` are ranked."""
        submissions = [entries[folder].submission for folder in scored]
        results, rankings = {}, {}
        for bench_id, judge in self._judges.items() if submissions else ():
            taking_part = [each for each in submissions if bench_id in each.attributions]
            hashes = {each.name: each.attributions[bench_id].sha256 for each in taking_part}
            results[bench_id] = self._baselines(judge) | {
                each.name: self._once(judge, hashes[each.name], _score_stored, each, tree)
                for each in taking_part
            }
            ranked = judge.pin.kind != "diagnostic"
            rankings[bench_id] = rank([results[bench_id]], ranked=ranked, hashes=hashes)
        suites = {
            kind: rank(members)
            for kind in RANKED_KINDS
            if (members := [results[i] for i in results if self._judges[i].pin.kind == kind])
        }
        ordered = dict(sorted(entries.items()))
        return Ledger(board=self.board.key, entries=ordered, benchmarks=rankings, suites=suites)

    def _baselines(self, judge: Judge) -> dict[str, Scores]:
        if judge.pin.id not in self._trivial:
            found = {}
            for each in families_of(judge):
                with suppress(*REFUSALS):  # as a constant has no rank correlation
                    found[each.name + BASELINE] = self._once(judge, each.name, score_best, each)
            self._trivial[judge.pin.id] = found
        return self._trivial[judge.pin.id]

    def _once(
        self, judge: Judge, source: str, compute: Callable[..., Scores], *arguments: object
    ) -> Scores:
        if judge.pin.id not in self._code:
            self._code[judge.pin.id] = _scoring_code(judge)
        key = hash_json([self._code[judge.pin.id], judge.pin.key, source])
        if key not in self._known:
            path = self._cache / f"{key}.json"
            if (scores := Scores.load(path)) is None:
                scores = compute(judge, *arguments)
                scores.save(path)
            self._known[key] = scores
        return self._known[key]


def _scoring_code(judge: Judge) -> list[str]:
    """Return hashes of tdahub, and of the metric, task and objective, which may be others'."""
    bench = judge.bench
    scoring = [bench.suite()._official, type(bench.task), bench.objective.given]
    return [hash_package("tdahub"), *map(hash_code, scoring)]


def _score_stored(judge: Judge, submission: Submission, tree: Tree) -> Scores:
    name = submission.file(judge.pin.id)
    with tempfile.TemporaryDirectory(prefix="tdahub-") as scratch:
        path = Path(scratch, Path(name).name)
        tree.fetch(name, path)
        if hash_file(path) != submission.attributions[judge.pin.id].sha256:
            raise Conflict(f"{name} changed while it was being read. Try again.")
        try:
            return score_file(judge, path)
        except Refusal as error:  # not the fault of the pull request that is being reviewed
            raise IntegrityError(f"{error} Delete {submission.folder} from the board.") from None
