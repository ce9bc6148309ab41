"""ASTRA (Wang et al., 2025): EK-FAC's solution, refined on minibatches."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count as forever
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub._progress import progress
from tdahub._randomness import permutation
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import count, positive
from tdahub.gradients.curvature.conjugate import GaussNewton
from tdahub.gradients.curvature.kronecker import KroneckerFit, KroneckerInverse
from tdahub.gradients.options import takes_options

_MOMENTUM = 0.9
_FEWEST_ROWS, _MOST_ROWS, _TOKENS = 4, 64, 256  # of a minibatch, by default
_VECTORS = 10  # that the iterations hold for each query


class ASTRA(GradientExplainer):
    """`Influence`, solved by stochastic gradient descent from `EKFAC`'s solution and with its help.

    Each step multiplies by one minibatch's Gauss-Newton matrix, and is preconditioned by EK-FAC.
    Unlike the paper (Wang et al., 2025), it sets the step size from the curvature, averages the
    later half of its steps, and has one ``λ`` for all layers. It refuses steps that have diverged.

    Parameters
    ----------
    damping : float
        ``λ``, as a multiple of the mean eigenvalue.
    steps : int
        Each costs a query about one forward and backward pass of a minibatch.
    minibatch : int, optional
        How many training rows a step reads: by default 64 or, of text, about 256 tokens.
    step_size : float
        As a multiple of the inverse of the largest preconditioned curvature that a query has met.
        The default was chosen on a tune split of digits.
    seed : int
        Of the minibatches, which all queries share, and of EK-FAC's random directions.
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
        steps: int = 100,
        minibatch: int | None = None,
        step_size: float = 0.03,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self.set_damping(damping)
        self._steps, self._step_size = count("steps", steps), positive("step_size", step_size)
        if minibatch is None:
            tokens = float(self.gradients.network.row_sizes[:, 0].double().mean())
            minibatch = max(_FEWEST_ROWS, min(_MOST_ROWS, round(_TOKENS / tokens)))
        self._minibatch, self._seed = count("minibatch", minibatch), seed
        self._fit = KroneckerFit(self.gradients, "sampled", seed)
        self._fit.reserve(_VECTORS * self.gradients.n_parameters)
        self._matrix = GaussNewton(self.gradients, "ASTRA")

    def set_damping(self, damping: float) -> None:
        """Change the damping, and keep the fitted curvature."""
        self._damping = positive("damping", damping)
        vars(self).pop("_inverse", None)

    def _prepare(self) -> None:
        _ = self._inverse

    @torch.inference_mode(False)
    def _precondition(self, queries: GradientBatch) -> GradientBatch:
        wanted = queries.with_scales(1).dense()
        start = self._preconditioned(wanted)
        solution = start.clone()
        velocity, mean, first = torch.zeros_like(wanted), torch.zeros_like(wanted), self._steps // 2
        largest = wanted.new_ones(len(wanted))
        with progress("Refining", self._steps) as advance:
            for step, rows in enumerate(islice(self._minibatches(), self._steps)):
                product = self._times(solution, rows)
                turned = self._preconditioned(product)
                # A direction that would blow up soon leads this quotient, which shortens the steps.
                seen = torch.linalg.vecdot(product, turned) / torch.linalg.vecdot(product, solution)
                largest = largest.fmax(seen)
                velocity.mul_(_MOMENTUM).addcdiv_(turned.sub_(start), largest[:, None])
                solution.sub_(velocity, alpha=self._step_size)
                if step >= first:
                    mean.add_(solution, alpha=1 / (self._steps - first))
                advance(1)
        del solution, velocity, product, turned
        self._require_progress(wanted, start, mean)
        return self.gradients.from_dense(mean).with_scales(queries.scales)

    def _require_progress(self, wanted: Tensor, start: Tensor, found: Tensor) -> None:
        """The solution minimises ``xᵀ (H + λI) x ÷ 2 − qᵀx``, so it must beat the start or 0."""
        rows = permutation(len(self.train_dataset), self._seed, "astra")[: 4 * self._minibatch]
        before, after = (
            torch.linalg.vecdot(x, self._times(x, rows) / 2 - wanted) for x in (start, found)
        )
        if not (after <= before.clamp_min(0)).all():
            raise ExplainerError("ASTRA has diverged. Lower step_size, or raise minibatch.")

    def _minibatches(self) -> Iterator[Tensor]:
        """Yield rows without end, in epochs of which each has every row once."""
        size = len(self.train_dataset)
        for epoch in forever():
            order = permutation(size, self._seed, "astra", epoch)
            yield from order.tensor_split(max(1, size // self._minibatch))

    def _times(self, vectors: Tensor, rows: Tensor) -> Tensor:
        """Multiply by the estimate of ``H + λI`` that these `rows` give."""
        product = self._matrix.times(vectors, rows).mul_(len(self.train_dataset) / len(rows))
        return product.add_(vectors, alpha=self._inverse.shift)

    def _preconditioned(self, vectors: Tensor) -> Tensor:
        return self._inverse.times(self.gradients.from_dense(vectors)).dense()

    @cached_property
    def _inverse(self) -> KroneckerInverse:
        return KroneckerInverse(self.gradients, self._fit.layers, self._damping, {})
