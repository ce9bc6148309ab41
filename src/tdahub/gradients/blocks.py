"""The gradients of a batch, one block a layer, and their inner products."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor

from tdahub.gradients.tokens import Map, Tokens, add_dots, paired_dots

# The most entries in one product of factors: small enough to stay in the processor's cache.
_PRODUCT_ENTRIES = 2**19
_EXPANDED_ENTRIES = 2**23 - 2**10  # just under what malloc maps afresh each time


@dataclass(frozen=True)
class Outer:
    """One ``[O, I]`` matrix an example, as ``Σₜ leftₜ rightₜᵀ`` over its ``T`` positions."""

    left: Tensor  # [B, T, O]; for an embedding, the [B, T] ids of one-hot rows
    right: Tensor  # [B, T, I]
    height: int  # O

    @property
    def one_hot(self) -> bool:
        return self.left.ndim == 2

    @property
    def positions(self) -> int:
        return self.right.shape[1]

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    def __len__(self) -> int:
        return len(self.left)

    def __getitem__(self, rows: slice | Tensor) -> "Outer":
        return Outer(self.left[rows], self.right[rows], self.height)

    def mapped(self, left: Map, right: Map) -> "Outer":
        return Outer(left(self.left), right(self.right), self.height)


Block = Outer | Tokens | Tensor  # a tensor is the matrices themselves, [B, O, I]


def worth_factoring(positions: int, height: int, width: int) -> bool:
    """Whether an inner product costs less between factors than between whole matrices."""
    return positions == 1 or positions**2 * (height + width) < height * width


def dense(block: Block) -> Tensor:
    """Return ``[B, O, I]``."""
    if isinstance(block, Tensor):
        return block
    if isinstance(block, Tokens):
        return block.piece((slice(0, block.height), slice(0, block.right.shape[1])))
    if not block.one_hot:
        return block.left.mT @ block.right
    matrices = block.right.new_zeros(len(block), block.height, block.right.shape[2])
    return matrices.scatter_add_(1, block.left[..., None].expand_as(block.right), block.right)


def dense_parts(block: Block) -> Iterator[tuple[slice, Tensor]]:
    """Expand a few rows at a time, as the matrices may be far larger than their factors."""
    if not isinstance(block, Outer):
        yield slice(None), dense(block)
        return
    step = max(1, _EXPANDED_ENTRIES // (block.height * block.right.shape[2]))
    for start in range(0, len(block), step):
        yield slice(start, start + step), dense(block[start : start + step])


def is_rank_one(block: Block) -> TypeGuard[Outer]:
    return isinstance(block, Outer) and not block.one_hot and block.positions == 1


def compact(block: Block) -> Block:
    """Return `block` in the form whose inner products cost less."""
    if not isinstance(block, Outer) or block.one_hot:
        return block
    cheaper = worth_factoring(block.positions, block.height, block.right.shape[2])
    return block if cheaper else dense(block)


def add(terms: Sequence[Block]) -> Block:
    """Return the sum of the terms that several uses of one weight give."""
    if len(terms) == 1:
        return terms[0]
    tokens = [term for term in terms if isinstance(term, Tokens)]
    if len(tokens) == len(terms):
        return Tokens(tuple(term for each in tokens for term in each.terms), tokens[0].height)
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(outers) == len(terms) and len({term.one_hot for term in outers}) == 1:
        return _join(outers, 1)
    return sum((dense(term) for term in terms[1:]), dense(terms[0]))


def _join(outers: Sequence[Outer], dim: int) -> Outer:
    lefts, rights = [outer.left for outer in outers], [outer.right for outer in outers]
    return Outer(torch.cat(lefts, dim), torch.cat(rights, dim), outers[0].height)


def _stack(blocks: Sequence[Block]) -> Block:
    tokens = [block for block in blocks if isinstance(block, Tokens)]
    if len(tokens) == len(blocks) and len({len(each.terms) for each in tokens}) == 1:
        return Tokens.cat(tokens)
    outers = [block for block in blocks if isinstance(block, Outer)]
    if len(outers) == len(blocks) and len({outer.left.shape[1:] for outer in outers}) == 1:
        return _join(outers, 0)
    return torch.cat([dense(block) for block in blocks])


def _alike(a: Outer, b: Outer) -> bool:
    return a.one_hot == b.one_hot


def _add_factored_dots(scores: Tensor, a: Outer, b: Outer) -> None:
    """``⟨Σ g xᵀ, Σ h yᵀ⟩ = ΣΣ (g·h)(x·y)``, which never forms a matrix of the weight's size."""
    left, right = b.left.flatten(0, 1), b.right.flatten(0, 1)
    step = max(256 // a.positions, _PRODUCT_ENTRIES // (a.positions * len(right)), 1)
    for start in range(0, len(a), step):
        part, rows = a[start : start + step], scores[start : start + step]
        ours = part.left.flatten(0, 1)
        lefts = ours[:, None] == left if a.one_hot else ours @ left.T
        rights = part.right.flatten(0, 1) @ right.T
        if a.positions == b.positions == 1:
            rows.addcmul_(rights, lefts)
        else:
            products = rights.mul_(lefts).view(len(part), a.positions, -1).sum(1)
            rows.add_(products.view(len(part), len(b), b.positions).sum(2))


def _add_dense_dots(scores: Tensor, a: Block, b: Block) -> None:
    for columns, theirs in dense_parts(b):
        for rows, ours in dense_parts(a):
            scores[rows, columns].addmm_(ours.flatten(1), theirs.flatten(1).T)


def add_block_dots(scores: Tensor, a: Block, b: Block) -> None:
    if isinstance(a, Outer) and isinstance(b, Outer) and _alike(a, b):
        _add_factored_dots(scores, a, b)
    elif isinstance(a, Outer) or isinstance(b, Outer) or Tokens not in (type(a), type(b)):
        _add_dense_dots(scores, a, b)
    else:
        add_dots(scores, a, b)


def _paired_dots(a: Block, b: Block) -> Tensor:
    if isinstance(a, Tokens) and isinstance(b, Tokens):
        return paired_dots(a, b)
    if isinstance(a, Outer) and isinstance(b, Outer) and _alike(a, b):
        lefts = a.left[:, :, None] == b.left[:, None] if a.one_hot else a.left @ b.left.mT
        return (lefts * (a.right @ b.right.mT)).sum((1, 2))
    return (dense(a) * dense(b)).sum((1, 2))


@dataclass(frozen=True)
class Blocks:
    """``B`` gradients. Those of one model have the same layers in the same order."""

    blocks: Sequence[Block]

    @staticmethod
    def cat(parts: Iterable["Blocks"]) -> "Blocks":
        """Join `parts`. If nothing else holds them, each layer is freed once it is copied."""
        layers = list(zip(*(part.blocks for part in parts), strict=True))[::-1]
        blocks = []
        while layers:
            same = layers.pop()
            blocks.append(same[0] if len(same) == 1 else _stack(same))
        return Blocks(blocks)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def __len__(self) -> int:
        return len(self.blocks[0])

    def __getitem__(self, rows: slice | Tensor) -> "Blocks":
        return Blocks([(dense(b) if isinstance(b, Tokens) else b)[rows] for b in self.blocks])

    def new_zeros(self, *shape: int) -> Tensor:
        first = self.blocks[0]
        return (first if isinstance(first, Tensor) else first.right).new_zeros(shape)

    def dot(self, other: "Blocks") -> Tensor:
        """Return every inner product, ``[B, len(other)]``."""
        scores = self.new_zeros(len(self), len(other))
        for a, b in zip(self.blocks, other.blocks, strict=True):
            add_block_dots(scores, a, b)
        return scores

    def paired_dot(self, other: "Blocks") -> Tensor:
        """Return the diagonal of `dot`, ``[B]``."""
        pairs = zip(self.blocks, other.blocks, strict=True)
        return torch.stack([_paired_dots(a, b) for a, b in pairs]).sum(0)

    def flat(self) -> Tensor:
        """Return ``[B, P]``."""
        return torch.cat([dense(block).flatten(1) for block in self.blocks], 1)
