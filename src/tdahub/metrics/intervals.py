"""95 % intervals for a mean over queries, and for a paired difference of two means."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np
import scipy  # loads scipy.stats, which is slow to import, when it is first used

Interval = tuple[float, float]
UNLIMITED: Interval = (-math.inf, math.inf)

_NORMAL = NormalDist()
_Z = _NORMAL.inv_cdf(0.975)
_RESAMPLES = 2000


def mean(values: np.ndarray) -> float:
    """Return the mean, to the same last digit in any order, and exactly if all values agree."""
    if values.min() == values.max():
        return float(values[0])
    return math.fsum(values.tolist()) / len(values)


def mean_interval(values: np.ndarray) -> Interval | None:
    """Return Wilson's interval for 0/1 values, and else a bootstrap's. One value has none."""
    if len(values) < 2:
        return None
    if is_binary(values):
        return wilson(int(values.sum()), len(values))
    return bootstrap(mean(values), values)


def paired_interval(first: np.ndarray, second: np.ndarray) -> Interval | None:
    """Return the interval of ``mean(first - second)``: Tango's for 0/1 values, else bootstrap."""
    if len(first) < 2:
        return None
    if is_binary(first) and is_binary(second):
        wins, losses, n = int((first > second).sum()), int((first < second).sum()), len(first)
        return -_tango_upper(losses, wins, n), _tango_upper(wins, losses, n)
    return bootstrap(mean(first - second), first - second)


def within(interval: Interval | None, limits: Interval) -> Interval | None:
    return interval and (max(interval[0], limits[0]), min(interval[1], limits[1]))


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


@lru_cache(maxsize=2**12)
def wilson(hits: int, n: int) -> Interval:
    low, high = scipy.stats.binomtest(hits, n).proportion_ci(method="wilson")
    return float(low), float(high)


@lru_cache(maxsize=2**16)  # a large board has many pairs with the same counts
def _tango_upper(wins: int, losses: int, n: int) -> float:
    """Return the largest difference that the score test for paired shares does not reject."""
    low, high = (wins - losses) / n, 1.0
    for _ in range(60):
        gap = (low + high) / 2
        linear = (2 * n - wins + losses) * gap - wins - losses
        root = math.sqrt(max(0.0, linear**2 + 8 * n * losses * gap * (1 - gap)))
        variance = n * ((root - linear) / (2 * n) + gap * (1 - gap))
        if (n * gap - wins + losses) ** 2 <= _Z**2 * variance:
            low = gap
        else:
            high = gap
    return low


def bootstrap(estimate: float, *strata: np.ndarray) -> Interval:
    """Return the BCa interval of an `estimate` that moves as the sum of the strata's means.

    Sorting and a fixed stream of draws make it a function of the values alone. scipy's draws
    would move the ends of published intervals, and cannot be shared between the pairs of a table.
    """
    deviations = [np.sort(values) - mean(values) for values in strata]
    influence = np.concatenate([values / len(values) for values in deviations])
    if not influence.any():
        return estimate, estimate
    shifts = np.zeros(_RESAMPLES)
    for stratum, values in enumerate(deviations):
        n, step = len(values), max(1, 2**19 // len(values))
        for start in range(0, _RESAMPLES, step):
            part = shifts[start : start + step]
            part += np.einsum("rn,n->r", _resamples(n, stratum, start, len(part)), values) / n
    influence /= np.abs(influence).max()
    skew = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5)
    # For a mean, BCa's bias term equals its acceleration to second order, without resampling noise.
    levels = [_NORMAL.cdf(skew + (skew + z) / (1 - skew * (skew + z))) for z in (-_Z, _Z)]
    low, high = np.quantile(shifts, levels)
    return estimate + min(float(low), 0.0), estimate + max(float(high), 0.0)


@lru_cache(maxsize=32)  # ranking a table needs the same draws for every pair
def _resamples(n: int, stratum: int, start: int, count: int) -> np.ndarray:
    """Return ``[count, n]``: how often each of `n` values is drawn, in resamples from `start`."""
    draws = (np.random.PCG64([stratum, start]).random_raw((count, n)) >> 32) * n >> 32
    cells = draws.view(np.int64) + np.arange(0, count * n, n)[:, None]
    return np.bincount(cells.ravel(), minlength=count * n).astype(np.uint8).reshape(count, n)
