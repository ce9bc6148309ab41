"""Fitting every layer's `KroneckerCurvature`, in two passes over the training set."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.config.names import suggest
from tdahub.errors import ExplainerError
from tdahub.explainers.budget import Budget
from tdahub.explainers.gradients.backward import Pass
from tdahub.explainers.gradients.blocks import Blocks, is_rank_one
from tdahub.explainers.gradients.engine import FEWER_LAYERS, Engine
from tdahub.explainers.gradients.kronecker import KroneckerCurvature, has_factors
from tdahub.explainers.gradients.tokens import Tokens
from tdahub.explainers.gradients.training import training_passes

_CURVATURES = ("sampled", "exact", "empirical")
_MOST_CLASSES = 2**14  # up to which all rows' random bits are drawn at once
EIGENBASES = "the layers' eigenbases"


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
            for gradients in self._roots("Covariances", factored=True):
                for layer, block in zip(layers, gradients.blocks, strict=True):
                    layer.add_covariances(block)
        for layer in layers:
            layer.diagonalise()
        for _ in visit():
            for gradients in self._roots("Eigenvalues", factored=False):
                for layer, block in zip(layers, gradients.blocks, strict=True):
                    layer.add_eigenvalues(block)

    def _roots(self, description: str, factored: bool) -> Iterator[Blocks]:
        """Yield gradients whose outer products sum to the curvature."""
        engine = self._engine
        # All of an example's directions are C² numbers.
        most = 2**22 // self._derivatives.width**2 + 1 if self._curvature == "exact" else 1024
        for rows, run, labels in training_passes(engine, description, most):
            for direction in self._directions(rows, run, labels):
                yield run.gradients(direction, engine.layers, factored=factored)
            del run, direction  # before the next pass is made
        self._derivatives.require_curvature()

    def _directions(self, rows: slice, run: Pass, labels: Tensor) -> Iterator[Tensor]:
        logits, derivatives = run.logits, self._derivatives
        if self._curvature == "sampled":
            signs = self._bits(rows, run).to(logits).mul_(2).sub_(1)
            yield derivatives.random_root(logits, labels, signs)
        elif self._curvature == "exact":
            yield from (root for root, _ in derivatives.roots(logits, labels))
        else:
            direction, slopes = derivatives.loss(logits, labels)
            yield direction if self._engine.network.by_token else direction * slopes[:, None]

    def _bits(self, rows: slice, run: Pass) -> Tensor:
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
