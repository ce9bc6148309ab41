"""Damped Gram matrices, and solving with them. Only upper triangles are ever computed."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tdahub.errors import ExplainerError
from tdahub.gradients.batch import GradientBatch

_STRIP = 512


def kernel(chunks: Sequence[GradientBatch]) -> Tensor:
    """Return the inner products of all the gradients with one another, ``[M, M]``."""
    edges = [0, *accumulate(len(chunk) for chunk in chunks)]
    matrix = chunks[0].scales.new_zeros(edges[-1], edges[-1])
    for i, chunk in enumerate(chunks):
        for j in range(i, len(chunks)):
            matrix[edges[i] : edges[i + 1], edges[j] : edges[j + 1]] = chunk.dot(chunks[j])
    return matrix


def add_outer_products(matrix: Tensor, rows: Tensor) -> None:
    """Add ``rowsᵀ rows`` to `matrix`."""
    for start in range(0, len(matrix), _STRIP):
        matrix[start : start + _STRIP, start:].addmm_(
            rows[:, start : start + _STRIP].T, rows[:, start:]
        )


class Ridge:
    """The inverse of ``matrix + λI``, with ``λ = damping × trace ÷ rank``. Consumes `matrix`."""

    def __init__(self, matrix: Tensor, damping: float, rank: int) -> None:
        trace = float(matrix.diagonal().sum())
        if not trace < torch.inf:
            raise ExplainerError("The model's gradients are not finite. Check the training inputs.")
        self._mean, self._most = trace / rank, damping
        self._factorise(matrix, damping)

    def reaches(self, damping: float) -> bool:
        """Whether `damp` may go so low. The matrix has the rounding of the largest damping yet."""
        return 1000 * damping >= self._most

    def damp(self, damping: float) -> None:
        """Change the damping. The factor gives the matrix back, so that need not be kept."""
        if damping != self._damping:
            self._most = max(self._most, damping)
            matrix = self._lower @ self._lower.T
            matrix.diagonal().sub_(self.shift)
            self._factorise(matrix, damping)

    def _factorise(self, matrix: Tensor, damping: float) -> None:
        # If every gradient is 0, so is every score, whatever λ.
        shift = damping * self._mean or 1.0
        matrix.diagonal().add_(shift)
        # Transposed, it is laid out as LAPACK wants it, and is factorised without a copy.
        lower = matrix.mT
        failed = torch.zeros((), dtype=torch.int32, device=matrix.device)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if failed:
            raise ExplainerError(
                f"With damping {damping:g}, the curvature is singular in {matrix.dtype}. "
                "Raise damping, or use a float64 model."
            )
        self._lower, self._damping, self.shift = lower, damping, shift

    def whiten(self, rows: Tensor) -> Tensor:
        """Return ``[B, M]`` whose inner products are those of `rows` under the inverse."""
        return torch.linalg.solve_triangular(self._lower, rows.T, upper=False).T

    def solve(self, rows: Tensor) -> Tensor:
        """Return `rows` ``[B, M]`` times the inverse."""
        return torch.linalg.solve_triangular(self._lower.mT, self.whiten(rows).T, upper=True).T

    def leverages(self) -> Tensor:
        """Return the diagonal of ``matrix (matrix + λI)⁻¹``, ``[M]``."""
        lower, parts = self._lower, []
        for start in range(0, len(lower), _STRIP):
            units = lower.new_zeros(min(_STRIP, len(lower) - start), len(lower))
            units.diagonal(start).fill_(1)
            parts.append(1 - self.shift * self.whiten(units).square().sum(1))
        return torch.cat(parts).clamp_min(0)
