"""TracIn (Pruthi et al., 2020)."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import ClassVar

from torch import Tensor

from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.gradients.plan import Chunk


class TracIn(GradientExplainer):
    """The sum of `GradDot` over the checkpoints, each weighted by its learning rate.

    It takes the `GradientOptions`. With no checkpoints, the model is the only one, at rate 1.
    """

    grid: ClassVar = {"temperature": TEMPERATURES}
    _loads_checkpoints = _sums_terms = True

    def _vectors(self, test_data: Inputs, targets: Tensor, copies: int = 0) -> Iterator[Chunk]:
        for rate in self._rates():
            for at, queries in self.gradients.queries(test_data, targets, copies=copies):
                yield at, queries.with_scales(rate * queries.scales)
                del queries  # before the next are made

    def _diagonal(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rate in self._rates():
            for rows, scores in super()._diagonal():
                yield rows, scores.mul_(rate)

    def _rates(self) -> Iterator[float]:
        """Load each checkpoint in turn, and yield its learning rate."""
        if not self.checkpoints:
            yield 1.0
            return
        moved = False
        for index, checkpoint in enumerate(self.checkpoints):
            rate = self._load(checkpoint, index)
            if not isinstance(rate, Real | Tensor) or not 0 <= float(rate) < math.inf:
                raise ExplainerError(
                    f"checkpoints_load_func must return the learning rate of {checkpoint}, "
                    f"which TracIn weights it by, but it returned {rate!r:.60}."
                )
            if rate:
                moved = True
                yield float(rate)
        if not moved:
            raise ExplainerError(
                "Every checkpoint has learning rate 0, so TracIn would give only zeros. "
                "Save checkpoints from before the end of the schedule, or use GradDot."
            )
