"""An objective that runs the model itself: a row's fixed draws are further positions of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.gradients.derivatives import Derivatives, OutputGradient
from tdahub.gradients.network import Network, as_explainer_error
from tdahub.gradients.plain_run import plain_run
from tdahub.objectives.drawing import Drawing, row_seeds

_MOST_OUTPUTS = 1000  # of a row, up to which autograd takes the loss's Hessian


class DrawnNetwork(Network):
    """Its inputs hold the arguments of `Objective.run`, and its labels are the drawn targets."""

    has_equal_rows = False  # vmap would call the model without the objective

    def __init__(self, model: nn.Module, dataset: Any, objective: Drawing, **options: Any) -> None:
        self.objective = objective
        super().__init__(model, dataset, **options)

    def _sample(self, dataset: Any) -> tuple[Inputs, Tensor]:
        inputs, targets = super()._sample(dataset)
        return self._arguments(inputs, targets), targets

    def _arguments(self, inputs: Inputs, targets: Tensor) -> dict[str, Tensor]:
        rows = self.objective.rows_in(inputs)
        return {"inputs": rows, "targets": targets, "seeds": row_seeds(rows)}

    @as_explainer_error()
    def labelled(self, inputs: Inputs, targets: Any) -> tuple[Inputs, Any]:
        batch = self._arguments(inputs, targets)
        with torch.no_grad(), self.running(), plain_run(), self.autocast():
            return batch, self.objective.drawn_targets(self.model, *self._in_order(batch))

    def _outputs(self, inputs: Inputs) -> Tensor:
        return self.objective.run(self.model, *self._in_order(inputs), self.objective.draws)[0]

    def _in_order(self, batch: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        prepared: Any = self.prepare(batch)
        return prepared["inputs"], prepared["targets"], prepared["seeds"]


class Drawn(Derivatives):
    """Every gradient has the scale 1, as in TRAK for diffusion (Georgiev et al., 2023).

    Attributes
    ----------
    features : str, optional
        A measurement whose gradient stands for that of a query and of a training row alike.
    """

    features: str | None = None

    def loss(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        if self.features:
            return self.measure(outputs, targets)
        gradient = self._gradient(self.objective.loss, "loss", outputs, targets)[0]
        return -gradient.detach(), outputs.new_ones(len(outputs))

    def measure(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        function = partial(self.objective.measured, measurement=self.features or self.measurement)
        gradient = self._gradient(function, "measurement", outputs, targets)[0]
        return gradient.detach(), outputs.new_ones(len(outputs))

    def _curvature(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.width > _MOST_OUTPUTS:
            raise ExplainerError(
                f"This curvature takes a backward pass for each of the {self.width:,} outputs of a "
                f"row's draws, and the limit is {_MOST_OUTPUTS:,}. Use KernelTRAK, or EKFAC with "
                "curvature='empirical' or, for the objective diffusion, 'sampled'."
            )
        return super()._curvature(outputs, targets)


class Denoising(Drawn):
    """The Hessian of a mean of squares is a multiple of the identity."""

    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        return signs * math.sqrt(2 / self.width)

    def hessian(self, outputs: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda vectors: vectors * (2 / self.width)
