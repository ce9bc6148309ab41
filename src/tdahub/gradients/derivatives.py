"""An objective's first and second derivatives in the model's outputs, by autograd."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.gradients.network import Network, as_explainer_error, count_rows, even_spans, in_float64
from tdahub.objectives.base import FullObjective
from tdahub.objectives.own import PerExample

# No curvature is less, so a model that is sure of everything still has some to invert.
LEAST_CURVATURE = 1e-16
_HESSIAN_ENTRIES = 2**20

# A gradient in the outputs, as a direction ``[B, C]`` and a length ``[B]``. Apart, the direction
# does not vanish for an example that is fitted well.
OutputGradient = tuple[Tensor, Tensor]
# One of the vectors ``[B, C]`` whose outer products sum to the loss's Hessian, and how many of it
# ``[B]`` make up minus the loss's gradient. Once that is None, it is None for all that follow.
HessianFactor = tuple[Tensor, Tensor | None]


class Derivatives:
    """Right for any objective. Its methods take outputs that are flattened to ``[B, C]``."""

    def __init__(self, network: Network, objective: FullObjective, measurement: str) -> None:
        self.network, self.objective, self.measurement = network, objective, measurement
        self.width = network.sample_outputs[0].numel()
        self._curved: list[bool] = []  # for each batch whose Hessian was taken

    @property
    def n_hessian_factors(self) -> int:
        """The most `hessian_factors` that a batch has."""
        return self.width

    def targets(self, inputs: Inputs, targets: Tensor) -> Tensor:
        """Return `targets` as the other methods take them, or refuse them."""
        network, targets, size = self.network, torch.as_tensor(targets), count_rows(inputs)
        if targets.shape[:1] != (size,):
            raise ExplainerError(
                f"Expected {size} targets for {size} inputs, but got {list(targets.shape)}."
            )
        targets = network.prepared(targets)
        if size:
            with as_explainer_error():
                self.objective.check(network.sample_outputs[:size], targets, "given")
        return targets

    def loss(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        """Return minus the loss's gradient."""
        return _slope(-self._gradient(self.objective.loss, "loss", outputs, targets)[0].detach())

    def measure(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        """Return the measurement's gradient."""
        function = partial(self.objective.measured, measurement=self.measurement)
        return _slope(self._gradient(function, "measurement", outputs, targets)[0].detach())

    def hessian_factors(self, outputs: Tensor, targets: Tensor) -> Iterator[HessianFactor]:
        lengths, axes = self._curvature(outputs, targets)
        direction, slope = self.loss(outputs, targets)
        shares = (direction[:, None] @ axes)[:, 0] * slope[:, None] / lengths
        return zip((axes * lengths[:, None]).unbind(2), shares.unbind(1), strict=True)

    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        """Return ``[B, C]``, whose outer product is the Hessian on average over `signs`.

        It may write over them.
        """
        parts = []
        for rows in even_spans(len(outputs), max(1, _HESSIAN_ENTRIES // self.width**2)):
            lengths, axes = self._curvature(outputs[rows], targets[rows])
            parts.append((signs[rows, None] @ axes * lengths[:, None]) @ axes.mT)
        return torch.cat(parts)[:, 0]

    def hessian(self, outputs: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        """Return what multiplies each row of ``[B, C]`` by its example's Hessian.

        Each product may write over the one before.
        """
        factors = torch.stack([factor for factor, _ in self.hessian_factors(outputs, targets)], 1)
        return lambda vectors: (vectors[:, None] @ factors.mT @ factors)[:, 0]

    def require_curvature(self) -> None:
        """After a pass over the training set, refuse a loss that was flat on all of it."""
        if self._curved and not any(self._curved):
            raise ExplainerError(
                f"The loss of {self.objective.name} has no positive curvature on any training "
                "example, like the absolute error or the hinge loss, so there is none to invert. "
                "Use EKFAC with curvature='empirical', KernelTRAK or GradDot."
            )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _gradient(
        self, function: PerExample, what: str, outputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient, with its graph, and the leaf that it is taken in."""
        leaf = outputs.clone().requires_grad_()
        shape = self.network.sample_outputs.shape[1:]
        with as_explainer_error():
            values = function(leaf.view(-1, *shape), targets.clone())
        (gradient,) = torch.autograd.grad(
            values.sum(), leaf, create_graph=True, materialize_grads=True
        )
        self._require_finite(gradient, what)
        return gradient, leaf

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _curvature(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the roots ``[B, C]`` of the Hessian's eigenvalues, and its eigenvectors.

        A negative eigenvalue counts as none, so the Gauss-Newton matrix can always be inverted.
        """
        gradient, leaf = self._gradient(self.objective.loss, "loss", outputs, targets)
        # The leaf keeps a constant gradient in the graph.
        rows = [
            torch.autograd.grad(column, leaf, retain_graph=True)[0]
            for column in (gradient + 0 * leaf).sum(0)
        ]
        hessian = torch.stack(rows, 1)
        self._require_finite(hessian, "loss")
        values, axes = torch.linalg.eigh(in_float64(hessian))
        self._curved.append(bool((values > 0).any()))
        return values.clamp_min(LEAST_CURVATURE).sqrt().to(outputs), axes.to(outputs)

    def _require_finite(self, derivatives: Tensor, what: str) -> None:
        if not derivatives.isfinite().all():
            raise ExplainerError(
                f"A derivative of the {what} of {self.objective.name} is NaN or infinite. Look "
                "for missing targets, and for a root or logarithm that is taken at 0."
            )


def _slope(gradient: Tensor) -> OutputGradient:
    # Dividing by the largest entry first keeps the squares from underflowing.
    largest = gradient.abs().amax(1, keepdim=True)
    scaled = gradient / largest.masked_fill(largest == 0, 1)
    length = scaled.norm(dim=1, keepdim=True).clamp_min(1)
    return scaled / length, (largest * length)[:, 0]
