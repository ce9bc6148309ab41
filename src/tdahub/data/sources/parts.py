"""Which rows a data set's ``offset``, ``limit`` and ``part`` take."""

from collections.abc import Hashable, Iterable

import numpy as np

from tdahub._randomness import permutation
from tdahub.config.dataset import DatasetSpec
from tdahub.errors import DataError


def run_of(spec: DatasetSpec, size: int) -> slice:
    if spec.offset >= size:
        raise DataError(f"{spec} has {size:,} rows, so offset {spec.offset:,} leaves none.")
    return slice(spec.offset, min(size, spec.offset + (spec.limit or size)))


def shuffled_part(spec: DatasetSpec, size: int) -> np.ndarray:
    """Return the rows of ``spec.part``, in order."""
    if not spec.part:
        return np.arange(size)
    start, stop = (int(share * size) for share in (spec.part.start, spec.part.stop))
    return _not_empty(np.sort(permutation(size, spec.part.seed, "part").numpy()[start:stop]), spec)


def held_apart(spec: DatasetSpec, keys: Iterable[Hashable], labels: np.ndarray) -> np.ndarray:
    """Return the rows of ``spec.part`` of each class, with rows of equal `keys` kept together.

    A copy of a training row is no held-out row. A part that starts at 0 has every class.
    """
    assert spec.part
    first_with: dict[Hashable, int] = {}
    firsts = np.array([first_with.setdefault(key, row) for row, key in enumerate(keys)])
    leaders, group, sizes = np.unique(firsts, return_inverse=True, return_counts=True)
    classes = np.unique(labels[leaders], return_inverse=True)[1]
    shuffle = permutation(len(leaders), spec.part.seed, "part").numpy()
    order = shuffle[classes[shuffle].argsort(kind="stable")]
    shares = np.empty(len(leaders))
    for members in np.split(order, np.bincount(classes).cumsum()[:-1]):
        counts = sizes[members]
        shares[members] = (counts.cumsum() - counts) / counts.sum()
    # Classes of three rows reach no further than 2/3, so the furthest rows fill the stretch beyond.
    if furthest := shares.max():
        last = shuffle[shares[shuffle] == furthest]
        shares[last] = np.maximum(furthest, (len(firsts) - sizes[last].cumsum()) / len(firsts))
    inside = (spec.part.start <= shares) & (shares < spec.part.stop)
    return _not_empty(np.flatnonzero(inside[group]), spec)


def _not_empty(rows: np.ndarray, spec: DatasetSpec) -> np.ndarray:
    if spec.part and not len(rows):
        raise DataError(
            f"The part {spec.part.start} to {spec.part.stop} of {spec} is empty: it has too few "
            "different rows. Widen the part, or give more data."
        )
    return rows
