"""Weighted sums of one layer's gradients: as matrices, or left as their terms."""

from dataclasses import dataclass, field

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
        for weights, block in self.terms:
            products = scores.new_zeros(len(block), len(other))
            add_block_dots(products, block, other)
            scores.addmm_(weights, products)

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
