"""Random projections that keep inner products on average, and apply to factors directly."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.gradients.factors import Factors, Matrices, Term

_POSITIONS = 128  # transformed at once
_Hash = tuple[Tensor, Tensor]  # buckets and signs


def sketch(layers: Sequence[Matrices], features: Tensor, seed: int) -> Tensor:
    """Add the TensorSketch (Pham and Pagh, 2013) of `layers` to `features`, ``[B, size]``.

    Entry ``(o, i)`` of a matrix goes, with a random sign, to coordinate ``h(o) + h(i)``. For an
    outer product that is a circular convolution, which costs one FFT for each factor.
    """
    random, size = generator(seed, "sketch"), features.shape[1]

    def draw(length: int) -> _Hash:
        # Buckets are dealt out evenly, so two entries of a short factor never share one.
        rounds = [torch.randperm(size, generator=random) for _ in range(-(-length // size))]
        signs = torch.randint(2, (length,), generator=random) * 2 - 1
        return torch.cat(rounds)[:length].to(features.device), signs.to(features)

    spectra = features.new_zeros(len(features), size // 2 + 1, 2)
    for matrices in layers:
        rows, columns = map(draw, matrices.shape[1:])
        if isinstance(matrices, Factors):
            for term in matrices.terms:
                for own, tile in term.tiles(_POSITIONS):
                    spectra[own].add_(tile.summed(_spectra(tile, rows, columns, size)))
        else:
            buckets = (rows[0][:, None] + columns[0]).flatten() % size
            signs = torch.outer(rows[1], columns[1]).flatten()
            features += _counted(matrices.flatten(1), buckets, signs, size)
    return features.add_(torch.fft.irfft(torch.view_as_complex(spectra), size))


def _spectra(term: Term, rows: _Hash, columns: _Hash, size: int) -> Tensor:
    """Return the Fourier transform of each position's sketch, as pairs of reals."""
    left = term.left
    if term.one_hot:
        left, rows = term.right.new_ones(len(left), 1), (rows[0][left, None], rows[1][left, None])
    if not len(left):  # of which MKL takes no transform
        return term.right.new_zeros(0, size // 2 + 1, 2)
    lefts = torch.fft.rfft(_counted(left, *rows, size))
    return torch.view_as_real(lefts.mul_(torch.fft.rfft(_counted(term.right, *columns, size))))


def _counted(values: Tensor, buckets: Tensor, signs: Tensor, size: int) -> Tensor:
    counts = values.new_zeros(len(values), size)
    return counts.scatter_add_(1, buckets.expand_as(values), values * signs)


def from_both_sides(matrices: Matrices, rank: int, seed: int, layer: str, like: Tensor) -> Tensor:
    """Return ``Lᵀ G R`` of each matrix ``G``, with each side projected before their product."""
    left, right = (
        _side(length, rank, seed, layer, name).to(like, non_blocking=True)
        for length, name in zip(matrices.shape[1:], ("left", "right"), strict=True)
    )
    if isinstance(matrices, Tensor):
        return left.T @ (matrices @ right)
    found = like.new_zeros(len(matrices), left.shape[1], right.shape[1])
    for term in matrices.terms:
        lefts = left[term.left] if term.one_hot else term.left @ left
        projected = Term(lefts, term.right @ right, term.counts)
        projected.write(found, (slice(None), slice(None)), add=True)
    return found


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _side(length: int, rank: int, seed: int, *purpose: str) -> Tensor:
    """Return ``[length, rank]`` of random signs. A side that is no longer stays as it is."""
    if length <= rank:
        return torch.eye(length)
    bits = torch.randint(2, (length, rank), generator=generator(seed, "sides", *purpose))
    return (2 * bits - 1) / rank**0.5
