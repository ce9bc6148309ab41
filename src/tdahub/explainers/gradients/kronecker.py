"""One layer's curvature, as a diagonal in the eigenbasis of its two Kronecker factors."""

from typing import TypeGuard

import torch
from torch import Tensor

from tdahub.explainers.gradients.blocks import (
    Block,
    Outer,
    add_block_dots,
    dense,
    dense_parts,
    is_rank_one,
)
from tdahub.explainers.gradients.ridge import add_outer_products
from tdahub.explainers.gradients.tokens import Tokens, add_dots, windows
from tdahub.explainers.network import in_float64


def has_factors(block: Block) -> bool:
    return not isinstance(block, Tensor) and not block.one_hot


def _is_sparse(block: Block) -> TypeGuard[Tokens]:
    return isinstance(block, Tokens) and block.sparse


class KroneckerCurvature:
    """Fitted in order: `add_covariances`, `diagonalise`, `add_eigenvalues`, `invert`.

    A layer without factors keeps the plain basis, so its curvature is the diagonal.
    """

    def __init__(self, shape: tuple[int, int], factored: bool, like: Tensor) -> None:
        self._covariances = [like.new_zeros(side, side) for side in shape] if factored else []
        self._bases: list[Tensor] = []
        self._terms: tuple[Tensor, Tensor] | None = None
        self.eigenvalues = like.new_zeros(shape)

    def add_covariances(self, block: Block) -> None:
        if not self._covariances or isinstance(block, Tensor):
            return
        for term in block.terms if isinstance(block, Tokens) else [block]:
            for matrix, factor in zip(self._covariances, (term.left, term.right), strict=True):
                add_outer_products(matrix, factor.flatten(0, -2))

    def diagonalise(self) -> None:
        while self._covariances:
            matrix = self._covariances.pop(0)
            self._bases.append(torch.linalg.eigh(in_float64(matrix), "U").eigenvectors.to(matrix))

    def add_eigenvalues(self, block: Block) -> None:
        rotated = self._rotate(block)
        if is_rank_one(rotated):
            self.eigenvalues.addmm_(rotated.left[:, 0].square().T, rotated.right[:, 0].square())
        elif isinstance(rotated, Tokens) and rotated.single:
            left, right = rotated.terms[0].left, rotated.right
            self.eigenvalues.addmm_(left.square().T, right.square())
        elif _is_sparse(rotated):
            self.eigenvalues.index_add_(0, *rotated.squared_rows()[1:])
        elif isinstance(rotated, Tokens):
            for window in windows(rotated, len(rotated)):
                self.eigenvalues[window] += rotated.piece(window).square_().sum(0)
        else:
            for _, matrices in dense_parts(rotated):
                self.eigenvalues += matrices.square().sum(0)

    def invert(self, shift: float, rank: int | None) -> None:
        """Invert ``eigenvalues + shift``; with a `rank`, as a sum of that many outer products."""
        damped = self.eigenvalues + shift
        self._inverse = damped.reciprocal()
        if rank is not None:
            # An entry's error counts in proportion to the gradients that it multiplies.
            rows, columns = damped.mean(1, keepdim=True), damped.mean(0, keepdim=True)
            u, s, v = torch.linalg.svd(in_float64(self._inverse * rows * columns), False)
            left, right = (u * s)[:, :rank].to(rows) / rows, v[:rank].to(rows) / columns
            self._terms, self._inverse = (left.T, right), left @ right

    def precondition(self, block: Block) -> Block:
        """Apply the inverse curvature, or do the half of that which `add_dots` leaves."""
        rotated = self._rotate(block)
        if _is_sparse(rotated):
            scales = self._inverse[rotated.terms[0].left]
            return rotated.mapped(lambda ids: ids, scales.mul)
        if isinstance(rotated, Tokens):
            if self._terms is None:
                return rotated  # applied whole, it would make every query's matrix dense
            return self._rotate(rotated.scaled(*self._terms), back=True)
        if self._terms is not None and isinstance(rotated, Outer):
            left = (rotated.left[:, :, None] * self._terms[0]).flatten(1, 2)
            right = (rotated.right[:, :, None] * self._terms[1]).flatten(1, 2)
            return self._rotate(Outer(left, right, rotated.height), back=True)
        return self._rotate(dense(rotated) * self._inverse, back=True)

    def add_dots(self, scores: Tensor, queries: Block, block: Block) -> None:
        """Add the inner products of `precondition`'s result with other gradients."""
        if not isinstance(queries, Tokens) or queries.sparse or self._terms is not None:
            add_block_dots(scores, queries, block)
            return
        rotated = self._rotate(block)
        others = dense(rotated) if isinstance(rotated, Outer) else rotated
        add_dots(scores, queries, others, self._inverse)

    def self_products(self, block: Block) -> Tensor:
        """Return each gradient's squared length under the inverse curvature, ``[B]``."""
        rotated = self._rotate(block)
        if is_rank_one(rotated):
            left, right = rotated.left[:, 0].square(), rotated.right[:, 0].square()
            return (left @ self._inverse * right).sum(1)
        if _is_sparse(rotated):
            examples, ids, squares = rotated.squared_rows()
            by_row = torch.linalg.vecdot(squares, self._inverse[ids])
            return by_row.new_zeros(len(rotated)).index_add_(0, examples, by_row)
        if isinstance(rotated, Tokens):
            sums = rotated.right.new_zeros(len(rotated))
            for window in windows(rotated, len(rotated)):
                sums.addmv_(
                    rotated.piece(window).square_().flatten(1), self._inverse[window].flatten()
                )
            return sums
        return torch.cat(
            [(m.square() * self._inverse).sum((1, 2)) for _, m in dense_parts(rotated)]
        )

    def _rotate(self, block: Block, back: bool = False) -> Block:
        if not self._bases:
            return block
        left, right = (basis.T if back else basis for basis in self._bases)
        if not isinstance(block, Tensor):
            return block.mapped(lambda factor: factor @ left, lambda factor: factor @ right)
        return left.T @ (block @ right)
