"""The scores of a board's attributions, and the ledger that a reviewer makes of them.

No score is ever read back from the board. Those of single queries and subsets would let a
submitter climb the sealed truth, so they are never published, only cached by the reviewer.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from scipy.special import stdtrit

from tdahub._progress import notice
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.evaluate import baselines, evaluation
from tdahub.benchmarks.evaluate.compare import stored_for
from tdahub.benchmarks.evaluate.evaluation import Options
from tdahub.benchmarks.evaluate.stored_results import STORED
from tdahub.errors import ConfigError, IntegrityError, MetricError
from tdahub.hub.transport import Conflict
from tdahub.leaderboard.formats import (
    BASELINE,
    Accepted,
    Board,
    Ledger,
    LedgerRow,
    Pin,
    Ranking,
    Rejection,
    Submission,
    Tree,
)
from tdahub.leaderboard.pins import load_pinned
from tdahub.leaderboard.place import PathLike, Place
from tdahub.leaderboard.sealed import find_sealed, private_folder
from tdahub.metrics.blocks import check_shape
from tdahub.metrics.outputs import CEILING, SCORE
from tdahub.metrics.suite import Metrics, MetricSuite
from tdahub.metrics.truth import SubsetTruth
from tdahub.results.result import BenchmarkResult
from tdahub.results.standings import Standings
from tdahub.results.stored import write_json
from tdahub.store.code_hash import hash_code
from tdahub.store.code_pickler import hash_package
from tdahub.store.manifest import hash_file, hash_json
from tdahub.training.workers import Workers

# A flag accuses someone, and a board may hold hundreds of honest entries.
FALSE_FLAG_RATE = 1e-4
# Each further digit of a sealed score would tell a submitter more about the sealed truth.
SEALED_DIGITS = 3


@dataclass(frozen=True)
class Marks:
    """The results of one matrix against the public truth and, if there is one, the sealed."""

    public: BenchmarkResult
    sealed: BenchmarkResult | None = None
    constant: bool = False  # It tells no rows apart.

    @property
    def ranked(self) -> BenchmarkResult:
        return self.sealed or self.public

    @cached_property
    def flagged(self) -> bool:
        """Whether the public score exceeds the sealed one by more than the draw of subsets can.

        For attributions that saw neither, the two are scores of the same queries on two samples
        of subsets. So this is a one-sided, two-sample t test, with jackknife variances.
        """
        if self.sealed is None:
            return False
        (m, first), (n, second) = _jackknife(self.public), _jackknife(self.sealed)
        # The variance of a correlation over m subsets falls as 1 / (m - 1).
        pooled = ((m - 1) ** 2 * first + (n - 1) ** 2 * second) / (m + n - 2)
        error = math.sqrt(pooled * (1 / (m - 1) + 1 / (n - 1)))
        gap = self.public[SCORE] - self.sealed[SCORE]
        return bool(gap > stdtrit(m + n - 2, 1 - FALSE_FLAG_RATE) * error + 1e-9)

    def save(self, path: Path) -> None:
        results = [result.to_dict() for result in (self.public, self.sealed) if result]
        write_json({"results": results, "constant": self.constant}, path)

    @classmethod
    def load(cls, path: Path) -> "Marks | None":
        """Return what `save` wrote, or None if that is missing or damaged."""
        with suppress(OSError, ValueError, TypeError, KeyError, IntegrityError):
            saved = json.loads(path.read_bytes())
            public, *sealed = map(BenchmarkResult.from_dict, saved["results"])
            return cls(public, next(iter(sealed), None), saved["constant"])
        return None


def _jackknife(result: BenchmarkResult) -> tuple[int, float]:
    """Return the number of subsets, and the variance of the score over their draw."""
    noise = result.outputs[SCORE].noise
    assert noise is not None
    changes = np.sum(noise.parts, 0) / result.n_queries
    return len(changes), (len(changes) - 1) * float(changes.var())


def stored_marks(pin: Pin, bench: LoadedBenchmark) -> dict[str, Marks]:
    """Return the benchmark's stored results by their names on a board, if they answer its queries.

    They have no score against sealed truth, and so no place beside entries that are ranked by it.
    """
    if pin.seal:
        return {}
    try:
        held, _ = stored_for(bench, {"max_eval_n": pin.max_eval_n, "eval_seed": pin.eval_seed})
    except (ConfigError, MetricError):
        return {}
    return {
        name + (BASELINE if name in held.baselines else STORED): Marks(result)
        for name, result in held.results.items()
    }


class _Official(LoadedBenchmark):
    """A benchmark with its official metric alone, whatever else this process has registered."""

    def suite(self, metrics: Metrics = None) -> MetricSuite:
        suite = super().suite()
        if suite._official is None:
            raise ConfigError(f"The official metric of {self.card.task} is not registered.")
        suite._leave_out([m for m in suite._metrics if m is not suite._official], None)
        return suite


class Judge:
    """Scores on a pinned benchmark. A submitter's has no `sealed` truth."""

    def __init__(
        self, pin: Pin, bench: LoadedBenchmark, queries: Queries, sealed: SubsetTruth | None = None
    ) -> None:
        self.pin, self.queries = pin, queries
        self.bench = replace(_Official(**vars(bench)), queries=cache(bench.queries))
        self._options, self._sealed = Options(Draw(pin.max_eval_n, pin.eval_seed)), sealed

    def score_file(self, path: Path) -> Marks:
        try:
            _check_matrix(path, self.pin)
            draw = self._options.draw
            return self._marks(lambda bench: evaluation.score(bench, path, None, draw, None))
        except (Rejection, MetricError) as error:
            raise Rejection(f"{path.name}: {error}") from None

    def score_baseline(self, family: baselines.Family) -> Marks:
        best = family.best(self.bench, self._options)
        return self._marks(lambda bench: best.run(bench, self._options))

    def _marks(self, score: Callable[[LoadedBenchmark], BenchmarkResult]) -> Marks:
        public, sealed = score(self.bench), None
        if self._sealed is not None:
            sealed = score(replace(self.bench, ground_truth=self._sealed_truth))
            sealed._sample = None
        rows, public._sample = public._sample.rows, None  # A board may have many entries.
        return Marks(public, sealed, constant=bool(rows.min() == rows.max()))

    def _sealed_truth(self, queries: Queries) -> SubsetTruth:
        assert self._sealed is not None
        wanted = torch.isin(self.queries.ids, queries.ids)
        return SubsetTruth(self._sealed.masks, self._sealed.outcomes[:, :, wanted])

    @cached_property
    def stored(self) -> dict[str, Marks]:
        return stored_marks(self.pin, self.bench)

    @cached_property
    def families(self) -> list[baselines.Family]:
        """The baselines that can run here. A reviewer need not have the code of the model."""
        families = baselines.families(self.bench)
        others = [family for family in families if family.name != "query_blind"]
        try:
            if others != families:
                self.bench.model()
        except ConfigError:
            notice(
                f"{self.pin.id} gets no query_blind baseline, which needs its author's own code."
            )
            return others
        return families

    @cached_property
    def key(self) -> str:
        """A hash of the pin and of the code that scores, which may not all be tdahub's."""
        code = [self.bench.suite()._official, type(self.bench.task), self.bench.objective.given]
        return hash_json([self.pin.key, hash_package("tdahub"), *map(hash_code, code)])


class Scorekeeper:
    """Scores each matrix once, and ranks the entries."""

    def __init__(
        self, place: Place, board: Board, sealed: Sequence[PathLike], workers: Workers
    ) -> None:
        self.board = board
        self._judges = {}
        for pin in board.benchmarks:
            bench, queries = load_pinned(place, pin, workers=workers)
            read = partial(bench.sealed_truth, queries)
            truth = find_sealed(pin, read, sealed, place.token) if pin.seal else None
            self._judges[pin.id] = Judge(pin, bench, queries, truth)
        self._known: dict[str, Marks] = {}

    def examine(self, submission: Submission, root: Path) -> None:
        """Score the files of `submission` under `root`, or raise a `Rejection`."""
        for bench_id, part in submission.attributions.items():
            path, judge = root / submission.file(bench_id), self._judges[bench_id]
            if hash_file(path) != part.sha256:
                raise Rejection(
                    f"{path.name} is not the file whose hash entry.json gives. Submit it again."
                )
            self._once(judge, part.sha256, partial(judge.score_file, path))

    def marks(self, submission: Submission, bench_id: str, tree: Tree) -> Marks:
        """Return those of an entry that has been examined, or else whose files are in `tree`."""
        judge, name = self._judges[bench_id], submission.file(bench_id)
        sha256 = submission.attributions[bench_id].sha256

        def score() -> Marks:
            with tree.copy_of(name) as path:
                if hash_file(path) != sha256:
                    raise Conflict(f"{name} changed while it was being read. Try again.")
                return judge.score_file(path)

        try:
            return self._once(judge, sha256, score)
        except Rejection as error:  # not the fault of the pull request that is being reviewed
            raise IntegrityError(f"{error} Delete {submission.folder} from the board.") from None

    def ledger(self, entries: Mapping[str, Accepted], scored: Sequence[str], tree: Tree) -> Ledger:
        """Return the ledger of `entries`, in which the folders `scored` are ranked."""
        submissions = [entries[folder].submission for folder in scored]
        rankings = {}
        for bench_id, judge in self._judges.items():
            taking_part = [each for each in submissions if bench_id in each.attributions]
            marks = judge.stored | (self._baselines(judge) if submissions else {})
            marks |= {each.name: self.marks(each, bench_id, tree) for each in taking_part}
            hashes = {each.name: each.attributions[bench_id].sha256 for each in taking_part}
            if marks:
                rankings[bench_id] = ranking(marks, hashes)
        ordered = dict(sorted(entries.items()))
        return Ledger(board=self.board.key, entries=ordered, benchmarks=rankings)

    def _baselines(self, judge: Judge) -> dict[str, Marks]:
        """Return none if the benchmark has stored its own, as a comparison with results does."""
        if any(name.endswith(BASELINE) for name in judge.stored):
            return {}
        found = {}
        for family in judge.families:
            with suppress(*evaluation.REFUSALS):  # as a constant has no rank correlation
                score = partial(judge.score_baseline, family)
                found[family.name + BASELINE] = self._once(judge, family.name, score)
        return found

    def _once(self, judge: Judge, source: str, score: Callable[[], Marks]) -> Marks:
        if (key := hash_json([judge.key, source])) not in self._known:
            path = private_folder() / f"{key}.json"
            if (marks := Marks.load(path)) is None:
                marks = score()
                marks.save(path)
            self._known[key] = marks
        return self._known[key]


def ranking(marks: Mapping[str, Marks], hashes: Mapping[str, str]) -> Ranking:
    """Return the table of one benchmark. `hashes` are those of the entries' files."""
    standings = Standings([{name: each.ranked for name, each in marks.items()}])
    rows, ceiling = [], None
    for name in standings.ranks or sorted(marks):
        own, places = marks[name], standings.places.get(name)
        score, ci = own.ranked[SCORE], own.ranked.ci[SCORE]
        if own.sealed:
            score = round(score, SEALED_DIGITS)
            ci = ci and (round(ci[0], SEALED_DIGITS), round(ci[1], SEALED_DIGITS))
        if CEILING in own.ranked:
            ceiling = round(own.ranked[CEILING], SEALED_DIGITS)
        row = LedgerRow(
            name=name,
            rank=places.best if places else None,
            worst_place=places.worst if places else None,
            score=score,
            ci=ci,
            public_score=own.public[SCORE] if own.sealed else None,
            public_ci=own.public.ci[SCORE] if own.sealed else None,
            flagged=own.flagged,
            baseline=name.endswith(BASELINE),
            stored=own.public.tdahub_version if own.public.stored else None,
            sha256=hashes.get(name),
            constant=own.constant or None,
            arguments=own.public.expl_kwargs or None,
            caveats=own.ranked.caveats or None,
        )
        rows.append(row)
    return Ranking(rows=rows, noise_ceiling=ceiling)


def _check_matrix(path: Path, pin: Pin) -> None:
    """Refuse a file that `submit` could not have written. Scoring checks its values."""
    try:
        with safe_open(path, framework="pt") as file:
            if (keys := sorted(file.keys())) != ["attributions", "query_ids"]:
                raise Rejection(
                    f"It must hold attributions and query_ids alone, not {keys!r:.100}."
                )
            matrix, ids = file.get_slice("attributions"), file.get_slice("query_ids")
            check_shape(matrix.get_shape(), pin.shape)
            if matrix.get_dtype() not in ("F32", "F64"):
                raise Rejection(
                    f"Attributions must be float32 or float64, not {matrix.get_dtype()}."
                )
            if (ids.get_dtype(), ids.get_shape()) != ("I64", [len(pin.query_ids)]) or (
                ids[:].tolist() != pin.query_ids
            ):
                raise Rejection("Its query_ids are not the board's, as int64 in the board's order.")
    except SafetensorError as error:
        raise Rejection(
            f"It is not a safetensors file ({error}). Pickles and other formats are never loaded."
        ) from None
