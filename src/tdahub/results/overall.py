"""The overall standing: each method's mean place over benchmarks whose scores share no scale."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Two perfect scores may differ by this much, on every query alike.
ROUNDING = 1e-12


class Standing(NamedTuple):
    """A score, signed so that more is better, and the places that the paired tests leave open."""

    merit: float
    best: int
    worst: int


class MeanPlace(NamedTuple):
    mean: float
    best: float
    worst: float


def mean_places(
    benchmarks: Sequence[Mapping[str, Standing]], not_run: Collection[str] = ()
) -> dict[str, MeanPlace]:
    """Return the mean place of each method that any of `benchmarks` has, from the first down.

    Equal scores share their places. The methods that a benchmark lacks share its last places, so
    that nobody gains by leaving one out. A stored method that was `not_run` on one has no mean
    place, since a last place there would be untrue.
    """
    names = sorted({name for standings in benchmarks for name in standings})
    places = [_places(standings, names) for standings in benchmarks]
    means = np.mean(places, 0).tolist() if names else []
    found = zip(names, (MeanPlace(*row) for row in means), strict=True)
    return dict(sorted((item for item in found if item[0] not in not_run), key=lambda x: x[1]))


def _places(standings: Mapping[str, Standing], names: Sequence[str]) -> list[list[float]]:
    """Return the place, the best place and the worst place of each of `names`."""
    merits = np.array([standing.merit for standing in standings.values()])
    found = {}
    for name, (merit, best, worst) in standings.items():
        tied = np.isclose(merits, merit, rtol=ROUNDING, atol=0)
        place = (merits[~tied] > merit).sum() + (tied.sum() + 1) / 2
        # A board rounds its sealed scores, and may have lost entries since it tested them.
        found[name] = [place, min(best, place), max(min(worst, len(merits)), place)]
    last = (len(merits) + 1 + len(names)) / 2
    return [found.get(name, [last] * 3) for name in names]
