"""One mean and 95 % interval from the same score under several card seeds."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

from scipy.special import stdtrit

from tdahub.metrics.intervals import UNLIMITED, Interval

_Z = NormalDist().inv_cdf(0.975)


class SeedScore(NamedTuple):
    """A score or a paired difference under one seed, and its values by query id if it has any."""

    value: float
    interval: Interval | None
    by_query: Mapping[int, float] | None = None


def pool(seeds: Sequence[SeedScore], limits: Interval = UNLIMITED) -> tuple[float, Interval | None]:
    """Return the mean over two or more `seeds`, and an interval for that over all seeds.

    Their spread shows all noise but that of the queries which they share. So that is added.
    The interval ends at the `limits` of what the score can be.
    """
    count, centre = len(seeds), fmean(seed.value for seed in seeds)
    widths = [seed.interval[1] - seed.interval[0] for seed in seeds if seed.interval]
    if len(widths) < count:
        return centre, None
    within = fmean((width / 2 / _Z) ** 2 for width in widths)
    between, shared = variance(seed.value for seed in seeds) / count, _shared(seeds, within)
    # With so few seeds Welch's interval covers as little as 92 %, and Banerjee's up to 98 %.
    freedom = (count - 1) * (1 + shared / max(between, 1e-30)) ** 2
    welch = float(stdtrit(min(freedom, 1e9), 0.975)) * math.sqrt(between + shared)
    banerjee = math.sqrt(float(stdtrit(count - 1, 0.975)) ** 2 * between + _Z**2 * shared)
    # Seeds that agree by luck must not make a noisy score look exact.
    half = max(math.sqrt(welch * banerjee), _Z / 2 * math.sqrt(within / count))
    return centre, (max(centre - half, limits[0]), min(centre + half, limits[1]))


def _shared(seeds: Sequence[SeedScore], within: float) -> float:
    """Return the covariance of two seeds' scores. Without queries, all noise may be shared."""
    columns = [seed.by_query for seed in seeds if seed.by_query and len(seed.by_query) > 1]
    if len(columns) < len(seeds):
        return within
    covariances = []
    for a, b in combinations(columns, 2):
        mean_a, mean_b = fmean(a.values()), fmean(b.values())
        total = math.fsum((a[query] - mean_a) * (b[query] - mean_b) for query in a.keys() & b)
        covariances.append(total / math.sqrt(len(a) * (len(a) - 1) * len(b) * (len(b) - 1)))
    return max(fmean(covariances), 0.0)
