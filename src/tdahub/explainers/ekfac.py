"""Influence functions under EK-FAC (George et al., 2018; Grosse et al., 2023)."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.containers import Collate
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.gradients.blocks import Blocks
from tdahub.gradients.budget import count, positive
from tdahub.gradients.curvature.kronecker import (
    EIGENBASES,
    KroneckerCurvature,
    KroneckerFit,
    check_curvature,
)
from tdahub.gradients.engine import FEWER_LAYERS
from tdahub.gradients.network import Layers
from tdahub.gradients.training_set import Preconditioned
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike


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
            temperature=temperature,
            objective=objective,
            loss_fn=loss_fn,
            measurement=measurement,
            layers=layers,
            batch_size=batch_size,
            memory_gb=memory_gb,
            collate_fn=collate_fn,
        )
        self._damping = positive("damping", damping)
        rank = None if rank is None else count("rank", rank)
        check_curvature(self._engine, curvature)
        self._fit = fit = KroneckerFit(self._engine, curvature, seed, rank, self._budget)
        self._reserve(fit.held, fit.per_query, EIGENBASES, FEWER_LAYERS)
        self._expect_several_passes()

    def _precondition(self, gradients: Blocks) -> Preconditioned:
        return _Preconditioned(self._layers, gradients)

    def _self_products(self, gradients: Blocks) -> Tensor:
        pairs = zip(self._layers, gradients.blocks, strict=True)
        return torch.stack([layer.self_products(block) for layer, block in pairs]).sum(0)

    @cached_property
    def _layers(self) -> list[KroneckerCurvature]:
        return self._fit.inverted(self._damping)[0]


class _Preconditioned:
    """Queries under the inverse curvature."""

    def __init__(self, layers: list[KroneckerCurvature], queries: Blocks) -> None:
        self._layers, self._size = layers, len(queries)
        self._blocks = [x.precondition(b) for x, b in zip(layers, queries.blocks, strict=True)]

    def dot(self, other: Blocks) -> Tensor:
        scores = other.new_zeros(self._size, len(other))
        for layer, ours, theirs in zip(self._layers, self._blocks, other.blocks, strict=True):
            layer.add_dots(scores, ours, theirs)
        return scores
