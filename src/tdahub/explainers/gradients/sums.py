"""Weighted sums of one layer's gradients: as matrices, or left as their terms."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from tdahub.explainers.gradients.blocks import Block, add_block_dots, dense_parts
from tdahub.explainers.gradients.tokens import Tokens, windows


@dataclass
class Sums:
    """``Q`` sums of ``[O, I]`` matrices. A term is its weights ``[Q, B]`` and a block of ``B``."""

    shape: tuple[int, int]
    terms: list[tuple[Tensor, Block]] = field(default_factory=list)

    def cheaper_as_terms(self, examples: int) -> bool:
        """Whether inner products cost less through `examples` terms like the first."""
        (weights, block), (height, width) = self.terms[0], self.shape
        numbers = block.nbytes / len(block) / weights.itemsize
        pair = min(height * width, numbers**2 / (height + width))
        return examples * (pair + len(weights)) < 2 * len(weights) * height * width

    def add_dots(self, scores: Tensor, other: Block) -> None:
        if any(other is block for _, block in self.terms):
            scores += self._own_dots[id(other)]
            return
        for weights, block in self.terms:
            scores.addmm_(weights, _dots(block, other, scores))

    @cached_property
    def _own_dots(self) -> dict[int, Tensor]:
        """The inner products with each term's own block. Their kernel is symmetric."""
        found = {id(block): torch.zeros_like(weights) for weights, block in self.terms}
        for (ours, a), (theirs, b) in combinations_with_replacement(self.terms, 2):
            products = _dots(a, b, ours)
            found[id(b)].addmm_(ours, products)
            if a is not b:
                found[id(a)].addmm_(theirs, products.T)
        return found

    def dense(self, total: Tensor | None = None) -> Tensor:
        """Return ``[Q, O, I]``, added to `total` in place if there is one."""
        first = self.terms[0][0]
        total = first.new_zeros(len(first), *self.shape) if total is None else total
        for weights, block in self.terms:
            if isinstance(block, Tokens):
                for window in windows(block, len(block) + len(weights)):
                    total[:, window[0], window[1]] += weights.matmul(
                        block.piece(window).flatten(1)
                    ).unflatten(1, [side.stop - side.start for side in window])
            else:
                for rows, matrices in dense_parts(block):
                    total.flatten(1).addmm_(weights[:, rows], matrices.flatten(1))
        return total


def _dots(a: Block, b: Block, like: Tensor) -> Tensor:
    products = like.new_zeros(len(a), len(b))
    add_block_dots(products, a, b)
    return products
