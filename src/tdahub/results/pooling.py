"""One mean and 95 % interval from the scores under several card seeds, or on several benchmarks."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tdahub.metrics.intervals import UNLIMITED, Interval, within

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A score or a paired difference.

    If its noise is that of its queries, it has their `ids` and `values`, both ``[Q]``.
    """

    value: float
    interval: Interval | None
    ids: np.ndarray = np.empty(0)
    values: np.ndarray = np.empty(0)


def over_seeds(seeds: Sequence[Estimate], limits: Interval = UNLIMITED) -> Estimate:
    """Return the mean of `seeds`, with an interval for the mean over all seeds.

    Their spread shows all noise but that of the queries which they share. So that is added.
    The interval ends at the `limits` of what the score can be.
    """
    count, centre = len(seeds), fmean(seed.value for seed in seeds)
    widths = [seed.interval[1] - seed.interval[0] for seed in seeds if seed.interval]
    if len(widths) < count:
        return Estimate(centre, None)
    own = fmean((width / 2 / _Z) ** 2 for width in widths)
    between = variance(seed.value for seed in seeds) / count
    shared = own  # Without values by query, all of a seed's noise may be shared.
    if all(len(seed.ids) > 1 for seed in seeds):
        shared = max(fmean(_covariance(*pair) for pair in combinations(seeds, 2)), 0.0)
    # With so few seeds Welch's interval covers as little as 92 %, and Banerjee's up to 98 %.
    freedom = (count - 1) * (1 + shared / max(between, 1e-30)) ** 2
    welch = float(stdtrit(min(freedom, 1e9), 0.975)) * math.sqrt(between + shared)
    banerjee = math.sqrt(float(stdtrit(count - 1, 0.975)) ** 2 * between + _Z**2 * shared)
    # Seeds that agree by luck must not make a noisy score look exact.
    half = max(math.sqrt(welch * banerjee), _Z / 2 * math.sqrt(own / count))
    return seeds[0]._replace(value=centre, interval=within((centre - half, centre + half), limits))


def over_benchmarks(scores: Sequence[Estimate]) -> Estimate:
    """Return the mean of `scores`, whose margins on each side add as their queries correlate."""
    count, centre = len(scores), fmean(score.value for score in scores)
    margins = [np.subtract(score.interval, score.value) for score in scores if score.interval]
    if len(margins) < count:
        return Estimate(centre, None)
    correlations = np.eye(count)
    for (i, a), (j, b) in combinations(enumerate(scores), 2):
        if scale := math.sqrt(_covariance(a, a) * _covariance(b, b)):
            correlations[i, j] = correlations[j, i] = max(_covariance(a, b) / scale, 0.0)
    below, above = (math.sqrt(side @ correlations @ side) / count for side in np.abs(margins).T)
    return Estimate(centre, (centre - below, centre + above))


def _covariance(a: Estimate, b: Estimate) -> float:
    """Return the covariance of two means that comes from the queries which both have."""
    m, n = len(a.ids), len(b.ids)
    if min(m, n) < 2:
        return 0.0
    _, in_a, in_b = np.intersect1d(a.ids, b.ids, return_indices=True)
    products = (a.values[in_a] - a.values.mean()) * (b.values[in_b] - b.values.mean())
    return math.fsum(products.tolist()) / math.sqrt(m * (m - 1) * n * (n - 1))
