"""The official score of a matrix, against the public truth and the sealed."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.queries import Queries
from tdahub.errors import ConfigError
from tdahub.leaderboard.storage.formats import Pin
from tdahub.leaderboard.storage.ledger import Interval
from tdahub.metrics.blocks import row_blocks
from tdahub.metrics.noise import Noise
from tdahub.metrics.outputs import CEILING, SCORE
from tdahub.metrics.suite import Metrics, MetricSuite
from tdahub.metrics.summary import summarise
from tdahub.metrics.truth import SubsetTruth
from tdahub.store.atomic import write_text

# A flag accuses someone, and a board may hold hundreds of honest entries.
FALSE_FLAG_RATE = 1e-4


@dataclass(frozen=True, eq=False)
class Score:
    """A score with what a paired difference needs: `values` ``[Q]`` and the truth's `noise`."""

    value: float
    ci: Interval | None
    values: np.ndarray
    noise: Noise | None = None
    ceiling: float | None = None


@dataclass(frozen=True)
class Scores:
    public: Score
    sealed: Score | None = None
    constant: bool = False  # all the attributions are equal
    arguments: dict[str, Any] | None = None  # of a baseline

    @property
    def ranked(self) -> Score:
        return self.sealed or self.public

    @property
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
        gap = self.public.value - self.sealed.value
        return bool(gap > stdtrit(m + n - 2, 1 - FALSE_FLAG_RATE) * error + 1e-9)

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self), default=np.ndarray.tolist))

    @classmethod
    def load(cls, path: Path) -> "Scores | None":
        """Return what `save` wrote, or None if that is missing or damaged."""
        try:
            saved = json.loads(path.read_bytes())
            scores = {key: _from_plain(saved[key]) for key in ("public", "sealed") if saved[key]}
            return cls(**saved | scores)
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None


def _from_plain(score: dict[str, Any]) -> Score:
    if noise := score["noise"]:
        noise = Noise(noise["kind"], [np.array(part) for part in noise["parts"]], noise["counts"])
    ci = score["ci"] and tuple(score["ci"])
    return Score(score["value"], ci, np.array(score["values"]), noise, score["ceiling"])


def _jackknife(score: Score) -> tuple[int, float]:
    """Return the number of subsets, and the variance of the score over their draw."""
    assert score.noise is not None
    changes = np.sum(score.noise.parts, 0) / len(score.values)
    return len(changes), (len(changes) - 1) * float(changes.var())


class _Official(LoadedBenchmark):
    """A benchmark with its official metric alone, whatever else this process has registered."""

    def suite(self, metrics: Metrics = None) -> MetricSuite:
        suite = super().suite()
        if suite._official is None:
            raise ConfigError(f"The official metric of {self.card.task} is not registered.")
        suite._leave_out([m for m in suite._metrics if m is not suite._official], None)
        return suite


@dataclass(frozen=True)
class Judge:
    """A pinned benchmark. A submitter's has no `sealed` truth."""

    pin: Pin
    bench: LoadedBenchmark
    queries: Queries
    sealed: SubsetTruth | None = None

    def score(self, blocks: Iterable[Tensor]) -> Scores:
        """Score `blocks`, which are the runs of queries that `row_blocks` gives."""
        public, sealed, extremes = self.official.suite(), self.official.suite(), set()
        for run, block in zip(row_blocks(*self.pin.shape[-2:]), blocks, strict=True):
            ids = self.pin.query_ids[run]
            public.update(block, self.bench.ground_truth(self.queries[run]), query_ids=ids)
            if self.sealed is not None:
                sealed.update(block, self.sealed[run], query_ids=ids)
            extremes |= {block.min().item(), block.max().item()}
        on_sealed = None if self.sealed is None else _summary(sealed)
        return Scores(_summary(public), on_sealed, constant=len(extremes) == 1)

    @property
    def official(self) -> LoadedBenchmark:
        return _Official(**vars(self.bench))


def _summary(suite: MetricSuite) -> Score:
    summary = summarise([suite._outputs()])
    output, values = summary.outputs[SCORE], summary.values
    return Score(values[SCORE], summary.ci[SCORE], output.values, output.noise, values.get(CEILING))
