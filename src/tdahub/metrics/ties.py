"""Orderings in which tied values count at their expected place under a random order."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.errors import MetricError, whole_number
from tdahub.metrics.base import UndefinedScore


def centred_ranks(values: np.ndarray) -> np.ndarray:
    """Return, along the last axis, how many values lie below each one less how many lie above.

    That is twice the centred mean rank, and a whole number, so sums of products are exact.
    """
    n = values.shape[-1]
    rows = values.reshape(-1, n)
    offsets = np.arange(0, rows.size, n)[:, None]
    order = (_argsort(rows) + offsets).ravel()
    ordered = rows.ravel().take(order)
    starts = np.ones(rows.size + 1, dtype=bool)
    starts[1:-1] = ordered[1:] != ordered[:-1]
    starts[::n] = True
    edges = np.flatnonzero(starts)
    ranks = np.empty(rows.size)
    ranks[order] = np.repeat(edges[:-1] + edges[1:], np.diff(edges))
    return (ranks.reshape(rows.shape) - (2 * offsets + n)).reshape(values.shape)


def _argsort(rows: np.ndarray) -> np.ndarray:
    if rows.dtype != np.float32 or rows.shape[1] > 2**29:
        return np.argsort(rows)
    # Widening leaves 29 zero bits to carry each value's column, and sort is faster than argsort.
    # Adding 0 turns -0.0 into 0.0.
    keys = (rows + np.float64(0)).view(np.int64)
    keys ^= (keys >> 63) & (2**63 - 2**29)
    keys |= np.arange(rows.shape[1])
    keys.sort()
    return keys & (2**29 - 1)


def cosine(product: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return ``product / sqrt(first * second)``, and 0 where either squared length is 0."""
    scale = np.sqrt(first * second)
    return np.divide(product, scale, out=np.zeros_like(scale), where=scale > 0)


def spearman(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the rank correlation of each pair of rows of two ``[B, N]`` arrays, 0 if constant."""
    sums = np.empty((3, len(first)))
    for row in range(len(first)):
        a, b = centred_ranks(first[row]), centred_ranks(second[row])
        sums[:, row] = a @ b, a @ a, b @ b
    return cosine(*sums)


def ranking(row: np.ndarray, seed: int, *purpose: str | int) -> Tensor:
    """Return the examples from the highest down. Ties are in a random order, never the rows'."""
    shuffle = permutation(len(row), seed, "ties", *purpose)
    return shuffle[np.argsort(-row[shuffle.numpy()], kind="stable")]


def top_k(row: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns above the k-th largest value of `row`, and those that tie with it."""
    check_fits(k, len(row))
    # The least of k runs' maxima is a bound that leaves few values to sort.
    bound = row[: len(row) // k * k].reshape(k, -1).max(1).min()
    columns = np.flatnonzero(row >= bound)
    values = row[columns]
    threshold = np.sort(values)[-k]
    return columns[values > threshold], columns[values == threshold]


def top_k_chances(row: np.ndarray, k: int) -> np.ndarray:
    """Return each column's chance of being in the top `k` of `row`."""
    above, tied = top_k(row, k)
    chances = np.zeros(len(row))
    chances[above], chances[tied] = 1, (k - len(above)) / len(tied)
    return chances


def first_hits(
    attributions: np.ndarray, relevant: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield for each row the ranks ``[R]`` that its first relevant example may have.

    With them come ``[R + 1]`` chances that it is still to come: before those ranks, and after each.
    """
    for query, (row, flags) in enumerate(zip(attributions, relevant, strict=True)):
        if not flags.any():
            raise UndefinedScore("no training example is relevant to it", query)
        level = row[flags].max()
        tied = flags[row == level]
        misses = int((~tied).sum())
        places = np.arange(misses + 1)
        missed = np.cumprod((misses - places) / (len(tied) - places))
        yield (row > level).sum() + 1 + places, np.concatenate(([1.0], missed))


def check_fits(k: int, n_train: int) -> None:
    if k > n_train:
        raise MetricError(f"k = {k} is more than the {n_train} training examples. Lower k.")


def checked_k(k: int) -> int:
    return whole_number("k", k, 1, MetricError)


def rows_of(attributions: Tensor, metric: str) -> np.ndarray:
    """Return one pass of attributions as a ``[B, N]`` array."""
    if attributions.ndim != 2:
        raise MetricError(
            f"{metric} scores attributions of shape [Q, N], not {list(attributions.shape)}."
        )
    return attributions.detach().cpu().numpy()
