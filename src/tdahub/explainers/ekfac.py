"""Influence functions under EK-FAC (George et al., 2018; Grosse et al., 2023)."""

from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn

from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import count, positive
from tdahub.gradients.curvature.kronecker import KroneckerFit, KroneckerInverse
from tdahub.gradients.options import takes_options


class EKFAC(GradientExplainer):
    """`Influence`, with each layer's curvature taken as diagonal in a Kronecker eigenbasis.

    That is for linear layers and ungrouped convolutions; other parameters, and a vocabulary head,
    get the plain diagonal. A side of a LoRA matrix that is over 1,024 wide gets its 128 leading
    eigenvectors in place of all.

    Parameters
    ----------
    damping : float
        ``λ``, as a multiple of the mean eigenvalue.
    curvature : {"sampled", "exact", "empirical"}
        The Gauss-Newton matrix from one random direction an example, or from all of them; or
        the empirical Fisher matrix.
    rank : int or None
        In a wide linear layer, the inverse eigenvalues ``[O, I]`` are cut to this rank, so that
        the gradients stay factorised. None keeps them whole, at many times the cost.
    seed : int
        Of the random directions.
    **options
        The `GradientOptions`.
    """

    grid: ClassVar = {"damping": (0.01, 0.3, 10.0), "temperature": TEMPERATURES}

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        damping: float = 0.3,
        curvature: str = "sampled",
        rank: int | None = 8,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self.set_damping(damping)
        gradients, self._ranks = self.gradients, {}
        rank = None if rank is None else count("rank", rank)
        # One layer of a query's factors at a time is held twice, rotated and not.
        per_query = gradients.plan.largest_layer_bytes // gradients.network.dtype.itemsize
        for name, (height, width) in gradients.layers.items():
            if name in gradients.engine.dense:
                per_query += 2 * height * width
            elif (
                rank
                and name in gradients.engine.rank_one
                and 4 * rank * (height + width) < height * width
            ):
                self._ranks[name] = rank
                per_query += 3 * rank * (height + width)
        self._fit = KroneckerFit(gradients, curvature, seed)
        self._fit.reserve(per_query)

    def set_damping(self, damping: float) -> None:
        """Change the damping, and keep the fitted curvature."""
        self._damping = positive("damping", damping)
        vars(self).pop("_inverse", None)

    def _precondition(self, queries: GradientBatch) -> GradientBatch:
        return self._inverse.times(queries)

    def _paired(self, queries: GradientBatch, batch: GradientBatch) -> Tensor:
        return self._inverse.paired_dot(queries, batch)

    def _prepare(self) -> None:
        _ = self._inverse

    @cached_property
    def _inverse(self) -> KroneckerInverse:
        return KroneckerInverse(self.gradients, self._fit.layers, self._damping, self._ranks)
