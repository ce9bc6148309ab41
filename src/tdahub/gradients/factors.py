"""One layer's gradients in a batch, kept as an outer product for each position of each row.

A table's row has one position, an image one for each patch, and a text one for each token.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby

import torch
from torch import Tensor

Window = tuple[slice, slice]
Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Term:
    """The factors from one use of a weight: all rows' ``K`` positions, end to end, unpadded."""

    left: Tensor  # [K, O]; for an embedding, the [K] ids of one-hot rows
    right: Tensor  # [K, I]
    counts: tuple[int, ...]  # of each row's positions

    @property
    def one_hot(self) -> bool:
        return self.left.ndim == 1

    @cached_property
    def positions(self) -> int | None:
        """The count that all rows have, if they have one."""
        return self.counts[0] if len(set(self.counts)) == 1 else None

    @cached_property
    def owners(self) -> Tensor:
        """``[K]``: each position's row."""
        owners = torch.repeat_interleave(torch.tensor(self.counts))
        return owners.to(self.right.device, non_blocking=True)

    def summed(self, values: Tensor) -> Tensor:
        """Return ``[B, ...]``: the sums of `values` ``[K, ...]`` over each row's positions."""
        if self.positions == 1:
            return values
        if self.positions:
            return values.unflatten(0, (-1, self.positions)).sum(1)
        sums = values.new_zeros(len(self.counts), *values.shape[1:])
        return sums.index_add_(0, self.owners, values)

    def tiles(self, most: int) -> Iterator[tuple[slice, "Term"]]:
        """Yield runs of rows that have `most` positions or fewer, unless one row has more."""
        edges, start = list(accumulate(self.counts, initial=0)), 0
        while start < len(self.counts):
            stop = max(start + 1, bisect_right(edges, edges[start] + most) - 1)
            own = slice(edges[start], edges[stop])
            yield slice(start, stop), Term(self.left[own], self.right[own], self.counts[start:stop])
            start = stop

    def runs(self, keys: Sequence[object]) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each run of rows with one key, and so one count ``T``, as ``[n, T, ...]``."""
        row = position = 0
        for _, same in groupby(keys):
            shape = (len(list(same)), self.counts[row])
            own = slice(position, position + shape[0] * shape[1])
            left, right = (x[own].unflatten(0, shape) for x in (self.left, self.right))
            yield slice(row, row + shape[0]), left, right
            row, position = row + shape[0], own.stop

    @cached_property
    def _runs(self) -> list[tuple[slice, Tensor, Tensor]]:
        return list(self.runs(self.counts))

    def write(self, piece: Tensor, window: Window, *, add: bool) -> None:
        """Put that window of each row's matrix in `piece`, ``[B, o, i]``."""
        rows, columns = window
        if self.one_hot:
            inside = (self.left >= rows.start) & (self.left < rows.stop)
            places = (self.owners[inside], self.left[inside] - rows.start)
            (piece if add else piece.zero_()).index_put_(places, self.right[inside, columns], True)
        elif self.positions == 1 and not add:
            torch.mul(self.left[:, rows, None], self.right[:, None, columns], out=piece)
        else:
            for own, left, right in self._runs:
                piece[own].baddbmm_(left[..., rows].mT, right[..., columns], beta=int(add))


@dataclass(frozen=True, eq=False)
class Factors:
    """One ``[O, I]`` matrix for each row: the sum of its terms. A tied embedding has two."""

    terms: tuple[Term, ...]
    height: int  # O
    transposed: bool = False  # The left factors are the layer's inputs, and not its gradients.

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), self.height, self.terms[0].right.shape[1]

    @property
    def device(self) -> torch.device:
        return self.terms[0].right.device

    @property
    def nbytes(self) -> int:
        return sum(term.left.nbytes + term.right.nbytes for term in self.terms)

    def __len__(self) -> int:
        return len(self.terms[0].counts)

    def mapped(self, left: Map, right: Map) -> "Factors":
        terms = (Term(left(term.left), right(term.right), term.counts) for term in self.terms)
        return replace(self, terms=tuple(terms))

    def scaled(self, lefts: Tensor, rights: Tensor) -> "Factors":
        """Multiply each matrix, entry by entry, by ``leftsᵀ rights``: ``[R, O]`` and ``[R, I]``."""
        terms = (
            Term(
                (term.left[:, None] * lefts).flatten(0, 1),
                (term.right[:, None] * rights).flatten(0, 1),
                tuple(len(lefts) * count for count in term.counts),
            )
            for term in self.terms
        )
        return replace(self, terms=tuple(terms))


Matrices = Factors | Tensor  # a tensor is the matrices themselves, [B, O, I]


def rank_one(matrices: Matrices) -> Term | None:
    """Return the only term, if no matrix is more than one outer product of two vectors."""
    term = _only_term(matrices)
    return term if term and not term.one_hot and max(term.counts) <= 1 else None


def looked_up(matrices: Matrices) -> Term | None:
    """Return the only term, if each matrix has just the rows of its ids, as an embedding does."""
    term = _only_term(matrices)
    return term if term and term.one_hot else None


def _only_term(matrices: Matrices) -> Term | None:
    return matrices.terms[0] if isinstance(matrices, Factors) and len(matrices.terms) == 1 else None


def worth_factoring(positions: int, height: int, width: int) -> bool:
    """Whether an inner product costs less between factors than between whole matrices."""
    return positions == 1 or positions**2 * (height + width) < height * width


def piece(matrices: Matrices, window: Window) -> Tensor:
    """Return that window of each row's matrix, ``[B, o, i]``. Of a tensor, it is a view."""
    if isinstance(matrices, Tensor):
        return matrices[:, window[0], window[1]]
    sides = (side.stop - side.start for side in window)
    found = matrices.terms[0].right.new_empty(len(matrices), *sides)
    for index, term in enumerate(matrices.terms):
        term.write(found, window, add=index > 0)
    return found


def dense(matrices: Matrices) -> Tensor:
    """Return ``[B, O, I]``."""
    return piece(matrices, (slice(0, matrices.shape[1]), slice(0, matrices.shape[2])))


def add(uses: Sequence[Matrices]) -> Matrices:
    """Return the sum of the gradients from several uses of one weight."""
    factored = [use for use in uses if isinstance(use, Factors)]
    if len(factored) < len(uses):
        return sum(map(dense, uses[1:]), dense(uses[0]))
    return replace(factored[0], terms=tuple(term for use in factored for term in use.terms))


def cat(parts: Sequence[Matrices]) -> Matrices:
    """Join the rows of several batches."""
    factored = [part for part in parts if isinstance(part, Factors)]
    kinds = {tuple(term.one_hot for term in part.terms) for part in factored}
    if len(factored) < len(parts) or len(kinds) > 1:
        return torch.cat([dense(part) for part in parts])
    terms = (
        Term(
            torch.cat([term.left for term in same]),
            torch.cat([term.right for term in same]),
            tuple(chain.from_iterable(term.counts for term in same)),
        )
        for same in zip(*(part.terms for part in factored), strict=True)
    )
    return replace(factored[0], terms=tuple(terms))
