"""Weighted sums of one layer's gradients, which need not be formed to be compared with others."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from tdahub.gradients.batch import Deferred
from tdahub.gradients.factors import Matrices, piece
from tdahub.gradients.inner_products import add_dots, windows


@dataclass
class Sums(Deferred):
    """``Q`` sums. A term is its weights ``[Q, B]`` and the ``B`` matrices that they multiply."""

    terms: list[tuple[Tensor, Matrices]]

    def cheaper_as_terms(self, rows: int) -> bool:
        """Whether inner products cost less through the terms of that many `rows` like the first."""
        weights, matrices = self.terms[0]
        size, height, width = matrices.shape
        numbers = matrices.nbytes / size / weights.itemsize
        pair = min(height * width, numbers**2 / (height + width))
        return rows * (pair + len(weights)) < 2 * len(weights) * height * width

    def add_dots(self, scores: Tensor, other: Matrices) -> None:
        if any(other is matrices for _, matrices in self.terms):
            scores += self._own_dots[id(other)]
            return
        for weights, matrices in self.terms:
            scores.addmm_(weights, _dots(matrices, other, scores))

    @cached_property
    def _own_dots(self) -> dict[int, Tensor]:
        """The inner products with each term's own matrices. Their kernel is symmetric."""
        found = {id(matrices): torch.zeros_like(weights) for weights, matrices in self.terms}
        for (ours, a), (theirs, b) in combinations_with_replacement(self.terms, 2):
            products = _dots(a, b, ours)
            found[id(b)].addmm_(ours, products)
            if a is not b:
                found[id(a)].addmm_(theirs, products.T)
        return found

    def dense(self, total: Tensor | None = None) -> Tensor:
        """Return ``[Q, O, I]``, added to `total` in place if there is one."""
        for weights, matrices in self.terms:
            if total is None:
                total = weights.new_zeros(len(weights), *matrices.shape[1:])
            for window in windows(matrices, sum(weights.shape)):
                part = piece(total, window)
                part += (weights @ piece(matrices, window).flatten(1)).view(part.shape)
        assert total is not None
        return total


def _dots(a: Matrices, b: Matrices, like: Tensor) -> Tensor:
    products = like.new_zeros(len(a), len(b))
    add_dots(products, a, b)
    return products
