"""Inner products of one layer's gradients, through their factors or through pieces of them."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from tdahub.gradients.factors import Factors, Matrices, Term, Window, looked_up, piece, rank_one

# Tiles of these sizes stay near a CPU's cache. Any other device needs larger ones to be kept busy.
_TILE_POSITIONS = 512
_TILE_ENTRIES = 6 * 2**20  # of all the rows' pieces of their matrices, expanded at once
_LEAST_WINDOW = 2**12
_LARGER = 8
# Expanding writes far more than it reads, so its arithmetic is this many times slower.
_EXPANSION_COST = 2


def _for(device: torch.device, size: int) -> int:
    return size if device.type == "cpu" else _LARGER * size


def windows(matrices: Matrices, rows: int) -> Iterator[Window]:
    """Cover the matrix with windows so small that the pieces of that many `rows` make a tile."""
    _, height, width = matrices.shape
    area = max(_for(matrices.device, _TILE_ENTRIES) // rows, _LEAST_WINDOW)
    across = -(-width // max(1, round(width / max(area**0.5, area / height))))
    down = max(1, area // across)
    for top, start in product(range(0, height, down), range(0, width, across)):
        yield slice(top, min(top + down, height)), slice(start, min(start + across, width))


def add_dots(scores: Tensor, a: Matrices, b: Matrices, weights: Tensor | None = None) -> None:
    """Add every inner product, by the cheaper route. `weights` ``[O, I]`` scale its summands."""
    if weights is None and isinstance(a, Factors) and isinstance(b, Factors) and _factored(a, b):
        for ours, theirs in product(a.terms, b.terms):
            _add_position_dots(scores, ours, theirs)
    elif weights is None and isinstance(a, Tensor) and (term := looked_up(b)):
        size = max(1, _for(a.device, _TILE_ENTRIES) // max(1, a[:, 0].numel()))
        for columns, tile in term.tiles(size):
            scores[:, columns].add_(tile.summed(a[:, tile.left].mul_(tile.right).sum(2).T).T)
    else:
        for window in windows(a, len(a) + len(b)):
            scaled = piece(a, window) if weights is None else piece(a, window) * weights[window]
            scores.addmm_(scaled.flatten(1), piece(b, window).flatten(1).T)


def _factored(a: Factors, b: Factors) -> bool:
    """Whether all pairs of positions take fewer operations than all pairs of expanded matrices."""
    _, height, width = a.shape
    by_position = sum(
        len(x.right) * len(y.right) * (width + (0 if x.one_hot or y.one_hot else height))
        for x, y in product(a.terms, b.terms)
    )
    expanded = sum(len(term.right) for term in a.terms + b.terms if not term.one_hot)
    return by_position <= height * width * (len(a) * len(b) + _EXPANSION_COST * expanded)


def _left_dots(a: Tensor, b: Tensor) -> Tensor:
    """Return ``[..., K, L]`` from two lefts, of which either may be ids."""
    if a.is_floating_point() and b.is_floating_point():
        return a @ b.mT
    if a.is_floating_point():
        return a.gather(-1, b[..., None, :].expand(*a.shape[:-1], -1))
    return _left_dots(b, a).mT if b.is_floating_point() else a[..., None] == b[..., None, :]


def _add_position_dots(scores: Tensor, a: Term, b: Term) -> None:
    """``⟨Σ g xᵀ, Σ h yᵀ⟩ = ΣΣ (g·h)(x·y)``, which never forms a matrix of the weight's size."""
    size = _for(scores.device, _TILE_POSITIONS)
    for (columns, theirs), (rows, ours) in product(b.tiles(2 * size), a.tiles(size)):
        lefts, rights = _left_dots(ours.left, theirs.left), ours.right @ theirs.right.T
        if ours.positions == theirs.positions == 1:
            scores[rows, columns].addcmul_(rights, lefts)
        else:
            scores[rows, columns].add_(theirs.summed(ours.summed(rights.mul_(lefts)).T).T)


def paired_dots(a: Matrices, b: Matrices, weights: Tensor | None = None) -> Tensor:
    """Return the diagonal of `add_dots`, ``[B]``."""
    ours, theirs = rank_one(a), rank_one(b)
    if ours and theirs and ours.counts == theirs.counts:
        lefts, rights = ours.left * theirs.left, ours.right * theirs.right
        if weights is None:
            return ours.summed(lefts.sum(1) * rights.sum(1))
        return ours.summed(torch.linalg.vecdot(lefts @ weights, rights))
    if weights is None and isinstance(a, Factors) and isinstance(b, Factors):
        return torch.stack([_paired_terms(*pair) for pair in product(a.terms, b.terms)]).sum(0)
    sums = []
    for window in windows(a, 2 * len(a)):
        first = piece(a, window)
        products = (first * (first if b is a else piece(b, window))).flatten(1)
        sums.append(products.sum(1) if weights is None else products @ weights[window].flatten())
    return torch.stack(sums).sum(0)


def _paired_terms(a: Term, b: Term) -> Tensor:
    keys = list(zip(a.counts, b.counts, strict=True))
    runs = zip(a.runs(keys), b.runs(keys), strict=True)
    return torch.cat(
        [(x @ y.mT).mul_(_left_dots(g, h)).sum((1, 2)) for (_, g, x), (_, h, y) in runs]
    )


def add_squares(total: Tensor, matrices: Matrices) -> None:
    """Add the squared entries of all the rows' matrices to `total`, ``[O, I]``."""
    if term := rank_one(matrices):
        total.addmm_(term.left.square().T, term.right.square())
    elif term := looked_up(matrices):
        used, places = (term.owners * len(total) + term.left).unique(return_inverse=True)
        rows = term.right.new_zeros(len(used), total.shape[1]).index_add_(0, places, term.right)
        total.index_add_(0, used % len(total), rows.square_())
    else:
        for window in windows(matrices, len(matrices)):
            total[window].add_(piece(matrices, window).square().sum(0))
