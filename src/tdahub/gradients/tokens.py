"""A weight's gradients on text, as one outer product a token, and their inner products."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

import torch
from torch import Tensor

_TILE_TOKENS = 1024  # a side of one product of factors
_TILE_ENTRIES = 6 * 2**20  # of all the examples' pieces of their matrices, expanded at once
_LEAST_WINDOW = 2**12
# Expanding writes far more than it reads, so its arithmetic is this many times slower.
_EXPANSION_COST = 2

Window = tuple[slice, slice]
Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Term:
    """The factors from one use of the weight: all examples' ``K`` tokens, end to end, unpadded."""

    left: Tensor  # [K, O]; for an embedding, the [K] ids of one-hot rows
    right: Tensor  # [K, I]
    counts: tuple[int, ...]  # of each example's tokens

    @property
    def one_hot(self) -> bool:
        return self.left.ndim == 1

    @cached_property
    def owners(self) -> Tensor:
        """``[K]``: each token's example."""
        return torch.repeat_interleave(torch.tensor(self.counts)).to(self.right.device)

    @cached_property
    def _runs(self) -> list[tuple[slice, Tensor, Tensor]]:
        return list(self.runs(self.counts))

    def runs(self, keys: Sequence[object]) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each run of examples with one key, and so one count ``T``, as ``[n, T, ...]``."""
        row = token = 0
        for _, same in groupby(keys):
            shape = (len(list(same)), self.counts[row])
            tokens = slice(token, token + shape[0] * shape[1])
            factors = (x[tokens].unflatten(0, shape) for x in (self.left, self.right))
            yield slice(row, row + shape[0]), next(factors), next(factors)
            row, token = row + shape[0], tokens.stop

    def write(self, piece: Tensor, window: Window, *, add: bool) -> None:
        """Put that window of each example's matrix in `piece`, ``[B, o, i]``."""
        rows, columns = window
        if self.one_hot:
            inside = (self.left >= rows.start) & (self.left < rows.stop)
            places = (self.owners[inside], self.left[inside] - rows.start)
            (piece if add else piece.zero_()).index_put_(places, self.right[inside, columns], True)
            return
        for examples, left, right in self._runs:
            piece[examples].baddbmm_(left[..., rows].mT, right[..., columns], beta=int(add))


@dataclass(frozen=True)
class Tokens:
    """One ``[O, I]`` matrix an example: the sum of its terms. A tied embedding has two."""

    terms: tuple[Term, ...]
    height: int  # O

    @staticmethod
    def cat(parts: Sequence["Tokens"]) -> "Tokens":
        terms = (
            Term(
                torch.cat([term.left for term in same]),
                torch.cat([term.right for term in same]),
                tuple(count for term in same for count in term.counts),
            )
            for same in zip(*(part.terms for part in parts), strict=True)
        )
        return Tokens(tuple(terms), parts[0].height)

    @property
    def right(self) -> Tensor:
        return self.terms[0].right

    @property
    def one_hot(self) -> bool:
        return any(term.one_hot for term in self.terms)

    @property
    def sparse(self) -> bool:
        """Whether each matrix has only the rows of its tokens, as an untied embedding does."""
        return len(self.terms) == 1 and self.one_hot

    def squared_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of `sparse` matrices, return the example, id and squared values of each row in use."""
        term = self.terms[0]
        used, places = (term.owners * self.height + term.left).unique(return_inverse=True)
        rows = term.right.new_zeros(len(used), term.right.shape[1])
        return used // self.height, used % self.height, rows.index_add_(0, places, term.right) ** 2

    @property
    def single(self) -> bool:
        """Whether no matrix is more than one outer product of two vectors."""
        return len(self.terms) == 1 and not self.one_hot and max(self.terms[0].counts) <= 1

    @property
    def nbytes(self) -> int:
        return sum(term.left.nbytes + term.right.nbytes for term in self.terms)

    def __len__(self) -> int:
        return len(self.terms[0].counts)

    def mapped(self, left: Map, right: Map) -> "Tokens":
        terms = (Term(left(term.left), right(term.right), term.counts) for term in self.terms)
        return Tokens(tuple(terms), self.height)

    def scaled(self, lefts: Tensor, rights: Tensor) -> "Tokens":
        """Multiply each matrix, entry by entry, by ``leftsᵀ rights``: ``[R, O]`` and ``[R, I]``."""
        terms = (
            Term(
                (term.left[:, None] * lefts).flatten(0, 1),
                (term.right[:, None] * rights).flatten(0, 1),
                tuple(len(lefts) * count for count in term.counts),
            )
            for term in self.terms
        )
        return Tokens(tuple(terms), self.height)

    def piece(self, window: Window) -> Tensor:
        """Return that window of each example's matrix, ``[B, o, i]``."""
        piece = self.right.new_empty(len(self), *(side.stop - side.start for side in window))
        for index, term in enumerate(self.terms):
            term.write(piece, window, add=index > 0)
        return piece


def _shape(block: Tokens | Tensor) -> tuple[int, int]:
    if isinstance(block, Tensor):
        return block.shape[1], block.shape[2]
    return block.height, block.right.shape[1]


def windows(block: Tokens | Tensor, examples: int) -> Iterator[Window]:
    """Cover the matrix with windows so small that all `examples`' pieces stay near the cache."""
    height, width = _shape(block)
    area = max(_TILE_ENTRIES // examples, _LEAST_WINDOW)
    across = -(-width // max(1, round(width / max(area**0.5, area / height))))
    down = max(1, area // across)
    for top, start in product(range(0, height, down), range(0, width, across)):
        yield slice(top, min(top + down, height)), slice(start, min(start + across, width))


def _piece(block: Tokens | Tensor, window: Window) -> Tensor:
    return block[:, window[0], window[1]] if isinstance(block, Tensor) else block.piece(window)


def add_dots(
    scores: Tensor, a: Tokens | Tensor, b: Tokens | Tensor, weights: Tensor | None = None
) -> None:
    """Add every inner product, by the cheaper route. `weights` ``[O, I]`` scale its summands."""
    if weights is None and isinstance(a, Tokens) and isinstance(b, Tokens) and _factored(a, b):
        for ours, theirs in product(a.terms, b.terms):
            _add_token_dots(scores, ours, theirs)
        return
    if weights is None and isinstance(a, Tensor) and isinstance(b, Tokens) and b.sparse:
        _add_looked_up_dots(scores, a, b.terms[0])
        return
    for window in windows(a, len(a) + len(b)):
        piece = _piece(b, window)
        if weights is not None:
            piece = (
                piece * weights[window] if isinstance(b, Tensor) else piece.mul_(weights[window])
            )
        scores.addmm_(_piece(a, window).flatten(1), piece.flatten(1).T)


def _add_looked_up_dots(scores: Tensor, matrices: Tensor, term: Term) -> None:
    """Read only those rows of `matrices` ``[Q, O, I]`` that the tokens of `term` name."""
    size = max(1, _TILE_ENTRIES // max(1, matrices[:, 0].numel()))
    for ids, right, owners in zip(
        *(x.split(size) for x in (term.left, term.right, term.owners)), strict=True
    ):
        scores.index_add_(1, owners, matrices[:, ids].mul_(right).sum(2))


def _factored(a: Tokens, b: Tokens) -> bool:
    """Whether all pairs of tokens take fewer operations than all pairs of expanded matrices."""
    height, width = _shape(a)
    by_token = sum(
        len(x.right) * len(y.right) * (width + (0 if x.one_hot or y.one_hot else height))
        for x, y in product(a.terms, b.terms)
    )
    expanded = sum(len(term.right) for term in a.terms + b.terms if not term.one_hot)
    return by_token <= height * width * (len(a) * len(b) + _EXPANSION_COST * expanded)


def _left_dots(a: Tensor, b: Tensor) -> Tensor:
    """Return ``[..., K, L]`` from two lefts, of which either may be ids."""
    if a.is_floating_point() and b.is_floating_point():
        return a @ b.mT
    if a.is_floating_point():
        return a.gather(-1, b[..., None, :].expand(*a.shape[:-1], -1))
    return _left_dots(b, a).mT if b.is_floating_point() else a[..., None] == b[..., None, :]


def _add_token_dots(scores: Tensor, a: Term, b: Term) -> None:
    """``⟨Σ g xᵀ, Σ h yᵀ⟩ = ΣΣ (g·h)(x·y)``."""
    for start in range(0, len(b.right), _TILE_TOKENS):
        theirs = slice(start, start + _TILE_TOKENS)
        sums = scores.new_zeros(len(scores), len(b.right[theirs]))
        for top in range(0, len(a.right), _TILE_TOKENS):
            ours = slice(top, top + _TILE_TOKENS)
            products = a.right[ours] @ b.right[theirs].T
            sums.index_add_(
                0, a.owners[ours], products.mul_(_left_dots(a.left[ours], b.left[theirs]))
            )
        scores.index_add_(1, b.owners[theirs], sums)


def paired_dots(a: Tokens, b: Tokens) -> Tensor:
    """Return the inner product of each example's two matrices, ``[B]``."""
    dots = a.right.new_zeros(len(a))
    for ours, theirs in product(a.terms, b.terms):
        keys = list(zip(ours.counts, theirs.counts, strict=True))
        for (rows, g, x), (_, h, y) in zip(ours.runs(keys), theirs.runs(keys), strict=True):
            dots[rows] += (x @ y.mT).mul_(_left_dots(g, h)).sum((1, 2))
    return dots
