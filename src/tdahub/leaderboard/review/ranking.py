"""Ranks that tie within noise, on one benchmark and on a suite of them."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy.spatial.distance import cdist

from tdahub.leaderboard.review.scoring import Score, Scores
from tdahub.leaderboard.storage.formats import BASELINE
from tdahub.leaderboard.storage.ledger import Interval, Ranking, Row
from tdahub.metrics.intervals import paired_interval

# Each further digit of a sealed score would tell a submitter more about the sealed truth.
SEALED_DIGITS = 3
# No 95 % interval is as narrow as this many standard errors, so such gaps need no resampling.
_SURELY_NOISE = 1.4


def rank(
    benchmarks: Sequence[Mapping[str, Scores]],
    *,
    ranked: bool = True,
    hashes: Mapping[str, str] | None = None,
) -> Ranking:
    """Rank by the mean score those names that every one of `benchmarks` has."""
    names = [name for name in benchmarks[0] if all(name in each for each in benchmarks)]
    results = {name: [each[name] for each in benchmarks] for name in names}
    scores = {name: [each.ranked for each in results[name]] for name in names}
    order = sorted(names, key=lambda name: (-_mean(scores[name])[0] if ranked else 0, name))
    rows: list[Row] = []
    points = np.array([_point(scores[name]) for name in order])
    totals = np.array([sum(score.value for score in scores[name]) for name in order])
    first = 0  # of those that hold the current rank
    for index, name in enumerate(order):
        # As in a Comparison: a name shares the current rank unless one that holds it is better.
        errors = cdist(points[index, None], points[first:index])[0]
        rivals = first + np.flatnonzero(
            totals[first:index] - totals[index] > _SURELY_NOISE * errors
        )
        better = (order[rival] for rival in rivals if _beats(scores[order[rival]], scores[name]))
        beaten_by = next(better, None) if ranked else None
        first = index if beaten_by else first
        place = first + 1 if ranked else None
        rows.append(_row(name, place, beaten_by, results[name], (hashes or {}).get(name)))
    ceilings = [score.ceiling for name in order[:1] for score in scores[name]]
    known = [ceiling for ceiling in ceilings if ceiling is not None]
    ceiling = round(fmean(known), SEALED_DIGITS) if known and known == ceilings else None
    return Ranking(rows=rows, noise_ceiling=ceiling)


def _row(
    name: str,
    place: int | None,
    beaten_by: str | None,
    results: Sequence[Scores],
    sha256: str | None,
) -> Row:
    score, ci = _mean([each.ranked for each in results])
    public, public_ci = None, None
    if results[0].sealed:
        public, public_ci = _mean([each.public for each in results])
        score = round(score, SEALED_DIGITS)
        ci = ci and (round(ci[0], SEALED_DIGITS), round(ci[1], SEALED_DIGITS))
    return Row(
        name=name,
        rank=place,
        score=score,
        ci=ci,
        public_score=public,
        public_ci=public_ci,
        flagged=any(each.flagged for each in results),
        baseline=name.endswith(BASELINE),
        sha256=sha256,
        beaten_by=beaten_by,
        constant=all(each.constant for each in results) or None,
        arguments=None if results[1:] else results[0].arguments,
    )


def _mean(scores: Sequence[Score]) -> tuple[float, Interval | None]:
    values, intervals = [score.value for score in scores], [score.ci for score in scores]
    return _combine(values, intervals, [score.values for score in scores])


def _combine(
    values: Sequence[float], intervals: Sequence[Interval | None], by_query: Sequence[np.ndarray]
) -> tuple[float, Interval | None]:
    """Return the mean of estimates, whose margins on each side add as their queries correlate."""
    known = [(value, ends) for value, ends in zip(values, intervals, strict=True) if ends]
    if len(values) == 1 or len(known) < len(values):
        return fmean(values), intervals[0] if len(values) == 1 else None
    correlations = np.eye(len(values))
    for i, j in combinations(range(len(values)), 2):
        correlations[i, j] = correlations[j, i] = _correlation(by_query[i], by_query[j])
    margins = np.abs([np.subtract(ends, value) for value, ends in known]).T
    below, above = (math.sqrt(side @ correlations @ side) for side in margins)
    return fmean(values), (fmean(values) - below / len(values), fmean(values) + above / len(values))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Benchmarks often share their queries. For those that do not, this is near 0 anyway."""
    if len(first) != len(second) or not (first.std() and second.std()):
        return 0.0
    return max(float(np.corrcoef(first, second)[0, 1]), 0.0)


def _beats(first: Sequence[Score], second: Sequence[Score]) -> bool:
    pairs = list(zip(first, second, strict=True))
    if any(a.ci is None or b.ci is None for a, b in pairs):
        return False
    gaps = [a.value - b.value for a, b in pairs]
    intervals = [_gap_interval(a, b) for a, b in pairs]
    interval = _combine(gaps, intervals, [a.values - b.values for a, b in pairs])[1]
    return interval is not None and interval[0] > 0


def _point(scores: Sequence[Score]) -> np.ndarray:
    """Place scores so that distance is the standard error of a paired difference, less subsets'."""
    samples: list[np.ndarray] = []
    for score in scores:
        samples += (
            score.noise.parts if score.noise and score.noise.kind != "subsets" else [score.values]
        )
    return np.concatenate([(sample - sample.mean()) / len(sample) for sample in samples])


@lru_cache(maxsize=2**16)
def _gap_interval(a: Score, b: Score) -> Interval | None:
    if a.noise and b.noise:
        return (a.noise - b.noise).interval(a.values - b.values, paired=True)
    return paired_interval(a.values, b.values)
