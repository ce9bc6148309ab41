"""Each layer's curvature as a diagonal in the eigenbasis of two Kronecker factors, and its fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeGuard

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.errors import ExplainerError, suggest
from tdahub.gradients.blocks import (
    Block,
    Blocks,
    Outer,
    add_block_dots,
    dense,
    dense_parts,
    is_rank_one,
)
from tdahub.gradients.budget import Budget
from tdahub.gradients.curvature.ridge import add_outer_products
from tdahub.gradients.engine import FEWER_LAYERS, Engine
from tdahub.gradients.network import in_float64
from tdahub.gradients.passes import ForwardPass
from tdahub.gradients.tokens import Tokens, add_dots, windows
from tdahub.gradients.training_set import training_passes

_CURVATURES = ("sampled", "exact", "empirical")
_MOST_CLASSES = 2**14  # up to which all rows' random bits are drawn at once
EIGENBASES = "the layers' eigenbases"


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


def check_curvature(engine: Engine, curvature: str) -> None:
    """Refuse a user's `curvature` that is unknown, or would take too long."""
    if curvature not in _CURVATURES:
        raise ExplainerError(f"Unknown curvature {curvature!r}. {suggest(curvature, _CURVATURES)}")
    if curvature == "exact" and engine.network.by_token:
        raise ExplainerError(
            f"For {engine.derivatives.objective.name}, curvature='exact' would take "
            f"{engine.derivatives.width - 1:,} backward passes for each predicted token. "
            "Use 'sampled' or 'empirical'."
        )


class KroneckerFit:
    """Chooses each layer's form. The arguments are `EKFAC`'s.

    Attributes
    ----------
    ranks : list
        For each layer, the rank that its inverse eigenvalues are cut to, or None.
    held : int
        The bytes to set aside for the fit.
    per_query : int
        How many numbers it takes to apply it to one gradient.
    """

    def __init__(
        self, engine: Engine, curvature: str, seed: int, rank: int | None, budget: Budget
    ) -> None:
        self._engine, self._derivatives = engine, engine.derivatives
        self._curvature, self._seed = curvature, seed
        generates = engine.network.generates
        run = engine.forward(engine.network.sample)
        blocks = run.gradients(run.logits, engine.layers, factored=True).blocks
        text = any(isinstance(block, Tokens) for block in blocks)
        scored = run.gradients(run.logits, engine.layers).blocks if text else blocks
        self.factored: list[bool] = []
        self.ranks: list[int | None] = []
        held = per_query = largest = 0
        for block, used, (height, width) in zip(blocks, scored, engine.shapes, strict=True):
            # No eigenbasis of a vocabulary would fit.
            factored = has_factors(block) and not (generates and height == engine.derivatives.width)
            single = (
                used.single and not engine.network.by_token
                if isinstance(used, Tokens)
                else is_rank_one(used)
            )
            cut = rank and single and 4 * rank * (height + width) < height * width
            self.factored.append(factored)
            self.ranks.append(rank if cut else None)
            if rank and cut:
                per_query += rank * (height + width)
            elif not isinstance(used, Tokens):
                per_query += height * width
            held += 2 * height * width
            if factored:
                held += (1 if text else 2) * (height**2 + width**2)
                largest = max(largest, height, width)
        # An eigendecomposition works in four matrices of float64.
        held, work = held * engine.itemsize, 32 * largest**2
        budget.require(
            max(held + work, 2 * held) if text else 2 * (held + work), EIGENBASES, FEWER_LAYERS
        )
        # On text no pass runs meanwhile, and the queries' factors are held twice, rotated and not.
        self.held = held if text else held + work
        self.per_query = per_query + engine.row_bytes // engine.itemsize if text else 3 * per_query

    def inverted(self, damping: float) -> tuple[list[KroneckerCurvature], float]:
        """Return each layer's damped inverse, and ``λ``: `damping` times the mean eigenvalue."""
        engine = self._engine
        like = torch.empty(0, dtype=engine.network.dtype, device=engine.network.device)
        layers = [
            KroneckerCurvature(shape, factored, like)
            for shape, factored in zip(engine.shapes, self.factored, strict=True)
        ]
        self.fit(layers)
        mean = sum(float(layer.eigenvalues.sum()) for layer in layers) / engine.n_parameters
        shift = damping * mean or 1.0
        for layer, rank in zip(layers, self.ranks, strict=True):
            layer.invert(shift, rank)
        return layers, shift

    def fit(
        self,
        layers: Sequence[KroneckerCurvature],
        visit: Callable[[], Iterable[None]] = lambda: [None],
    ) -> None:
        """Fit `layers` to the sum of the curvatures at all the weights that `visit` loads."""
        for _ in visit():
            for gradients in self._hessian_factors("Covariances", factored=True):
                for layer, block in zip(layers, gradients.blocks, strict=True):
                    layer.add_covariances(block)
        for layer in layers:
            layer.diagonalise()
        for _ in visit():
            for gradients in self._hessian_factors("Eigenvalues", factored=False):
                for layer, block in zip(layers, gradients.blocks, strict=True):
                    layer.add_eigenvalues(block)

    def _hessian_factors(self, description: str, factored: bool) -> Iterator[Blocks]:
        """Yield gradients whose outer products sum to the curvature."""
        engine = self._engine
        # All of an example's directions are C² numbers.
        most = 2**22 // self._derivatives.width**2 + 1 if self._curvature == "exact" else 1024
        for rows, run, labels in training_passes(engine, description, most):
            for direction in self._directions(rows, run, labels):
                yield run.gradients(direction, engine.layers, factored=factored)
            del run, direction  # before the next pass is made
        self._derivatives.require_curvature()

    def _directions(self, rows: slice, run: ForwardPass, labels: Tensor) -> Iterator[Tensor]:
        logits, derivatives = run.logits, self._derivatives
        if self._curvature == "sampled":
            signs = self._bits(rows, run).to(logits).mul_(2).sub_(1)
            yield derivatives.random_hessian_factor(logits, labels, signs)
        elif self._curvature == "exact":
            yield from (factor for factor, _ in derivatives.hessian_factors(logits, labels))
        else:
            direction, slopes = derivatives.loss(logits, labels)
            yield direction if self._engine.network.by_token else direction * slopes[:, None]

    def _bits(self, rows: slice, run: ForwardPass) -> Tensor:
        """Return a random bit for each logit, which no other row of the batch has a say in."""
        if not self._engine.network.by_token and self._derivatives.width <= _MOST_CLASSES:
            return self._class_bits[rows]
        owners = enumerate(run.outputs, rows.start)
        return torch.cat([self._draw(answers, row) for row, answers in owners])

    @cached_property
    def _class_bits(self) -> Tensor:
        return self._draw(len(self._engine.network.rows))

    def _draw(self, count: int, *purpose: int) -> Tensor:
        random = generator(self._seed, "ekfac", *purpose)
        return torch.randint(
            2, (count, self._derivatives.width), dtype=torch.int8, generator=random
        )
