"""Influence functions under EK-FAC (George et al., 2018; Grosse et al., 2023)."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub._randomness import generator
from tdahub.config.names import suggest
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.budget import count, positive
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.explainers.gradients.backward import Pass
from tdahub.explainers.gradients.blocks import Gradients, is_rank_one
from tdahub.explainers.gradients.engine import FEWER_LAYERS
from tdahub.explainers.gradients.kronecker import KroneckerCurvature, has_factors
from tdahub.explainers.gradients.tokens import Tokens
from tdahub.explainers.gradients.training import Queries, training_passes
from tdahub.explainers.network import Layers
from tdahub.explainers.rows import Collate
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike

_CURVATURES = ("sampled", "exact", "empirical")
_MOST_CLASSES = 2**14  # up to which all rows' random bits are drawn at once


class EKFAC(GradientExplainer):
    """`Influence`, with each layer's curvature taken as diagonal in a Kronecker eigenbasis.

    That is for linear layers and ungrouped convolutions; other parameters, and a vocabulary head,
    get the plain diagonal.

    Parameters
    ----------
    damping : float
        ``λ``, as a multiple of the mean eigenvalue.
    temperature : float
        Divides the logits in every probability. Above 1, well-fitted examples count for more.
    curvature : {"sampled", "exact", "empirical"}
        The Gauss-Newton matrix from one random direction an example, or from all of them; or
        the empirical Fisher matrix.
    rank : int or None
        In a wide linear layer, the inverse eigenvalues ``[O, I]`` are cut to this rank, so that
        the gradients stay factorised. None keeps them whole, at many times the cost.
    seed : int
        Of the random directions.
    objective, loss_fn, measurement, layers, batch_size, memory_gb, collate_fn
        As for `GradDot`.
    """

    grid: ClassVar = {"damping": (0.01, 0.3, 10.0), "temperature": TEMPERATURES}

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        damping: float = 0.3,
        temperature: float = 1.0,
        curvature: str = "sampled",
        rank: int | None = 8,
        seed: int = 0,
        objective: ObjectiveLike | None = None,
        loss_fn: PerExample | None = None,
        measurement: str = "margin",
        layers: Layers = None,
        batch_size: int | None = None,
        memory_gb: float = 1.0,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(
            model,
            train_dataset,
            checkpoints,
            checkpoints_load_func,
            objective=objective,
            loss_fn=loss_fn,
            measurement=measurement,
            layers=layers,
            batch_size=batch_size,
            memory_gb=memory_gb,
            collate_fn=collate_fn,
        )
        if curvature not in _CURVATURES:
            raise ExplainerError(
                f"Unknown curvature {curvature!r}. {suggest(curvature, _CURVATURES)}"
            )
        self._engine.set_temperature(temperature)
        self._damping, self._curvature, self._seed = positive("damping", damping), curvature, seed
        rank = None if rank is None else count("rank", rank)
        if curvature == "exact" and self._engine.network.by_token:
            raise ExplainerError(
                f"For {self._derivatives.objective.name}, curvature='exact' would take "
                f"{self._derivatives.width - 1:,} backward passes for each predicted token. "
                "Use 'sampled' or 'empirical'."
            )
        self._plan(rank)
        self._expect_several_passes()

    def _plan(self, rank: int | None) -> None:
        """Choose each layer's form, and reserve its memory."""
        engine, generates = self._engine, self._engine.network.generates
        run = engine.forward(engine.network.sample)
        blocks = run.gradients(run.logits, engine.layers, factored=True).blocks
        text = any(isinstance(block, Tokens) for block in blocks)
        scored = run.gradients(run.logits, engine.layers).blocks if text else blocks
        self._factored: list[bool] = []
        self._ranks: list[int | None] = []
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
            self._factored.append(factored)
            self._ranks.append(rank if cut else None)
            if rank and cut:
                per_query += rank * (height + width)
            elif not isinstance(used, Tokens):
                per_query += height * width
            held += 2 * height * width
            if factored:
                held += (1 if text else 2) * (height**2 + width**2)
                largest = max(largest, height, width)
        # An eigendecomposition works in four matrices of float64.
        held, work, what = held * engine.itemsize, 32 * largest**2, "the layers' eigenbases"
        if text:
            # No pass runs meanwhile. The queries' own factors are held twice, rotated and not.
            self._budget.require(max(held + work, 2 * held), what, FEWER_LAYERS)
            self._reserve(held, per_query + engine.row_bytes // engine.itemsize, what, FEWER_LAYERS)
        else:
            self._reserve(held + work, 3 * per_query, what, FEWER_LAYERS)

    def _precondition(self, gradients: Gradients) -> Queries:
        return _Preconditioned(self._layers, gradients)

    def _self_products(self, gradients: Gradients) -> Tensor:
        pairs = zip(self._layers, gradients.blocks, strict=True)
        return torch.stack([layer.self_products(block) for layer, block in pairs]).sum(0)

    @cached_property
    def _layers(self) -> list[KroneckerCurvature]:
        engine = self._engine
        like = torch.empty(0, dtype=engine.network.dtype, device=engine.network.device)
        layers = [
            KroneckerCurvature(shape, factored, like)
            for shape, factored in zip(engine.shapes, self._factored, strict=True)
        ]
        for gradients in self._roots("Covariances", factored=True):
            for layer, block in zip(layers, gradients.blocks, strict=True):
                layer.add_covariances(block)
        for layer in layers:
            layer.diagonalise()
        for gradients in self._roots("Eigenvalues", factored=False):
            for layer, block in zip(layers, gradients.blocks, strict=True):
                layer.add_eigenvalues(block)
        mean = sum(float(layer.eigenvalues.sum()) for layer in layers) / engine.n_parameters
        for layer, rank in zip(layers, self._ranks, strict=True):
            layer.invert(self._damping * mean or 1.0, rank)
        return layers

    def _roots(self, description: str, factored: bool) -> Iterator[Gradients]:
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
        return self._draw(len(self.train_dataset))

    def _draw(self, count: int, *purpose: int) -> Tensor:
        random = generator(self._seed, "ekfac", *purpose)
        return torch.randint(
            2, (count, self._derivatives.width), dtype=torch.int8, generator=random
        )


class _Preconditioned:
    """Queries under the inverse curvature."""

    def __init__(self, layers: list[KroneckerCurvature], queries: Gradients) -> None:
        self._layers, self._size = layers, len(queries)
        self._blocks = [x.precondition(b) for x, b in zip(layers, queries.blocks, strict=True)]

    def dot(self, other: Gradients) -> Tensor:
        scores = other.new_zeros(self._size, len(other))
        for layer, ours, theirs in zip(self._layers, self._blocks, other.blocks, strict=True):
            layer.add_dots(scores, ours, theirs)
        return scores
