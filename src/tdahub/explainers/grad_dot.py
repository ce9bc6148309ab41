"""The inner product of two gradients, and its cosine."""

from collections.abc import Iterator
from typing import ClassVar

from torch import Tensor

from tdahub.explainers.gradient_explainer import (
    TEMPERATURES,
    GradientExplainer,
    Scored,
    as_cosines,
    inverse_or_zero,
)
from tdahub.gradients.batch import GradientBatch


class GradDot(GradientExplainer):
    """``⟨∇measurement(query), −∇loss(example)⟩``: the effect of one small step on the example.

    It takes the `GradientOptions`.
    """

    grid: ClassVar = {"temperature": TEMPERATURES}


class GradCos(GradientExplainer):
    """The cosine of `GradDot`'s two gradients, with the same arguments.

    For a classifier it is the same for both measurements, and defined however sure the model is.
    """

    grid: ClassVar = {"temperature": TEMPERATURES}

    def _precondition(self, queries: GradientBatch) -> GradientBatch:
        return _unit(queries)

    def _row_scales(self, rows: Tensor) -> Tensor:
        scales = self.gradients.new_scores(1)[0]
        for own, batch in self.gradients.passes(self.gradients.network.order.argsort()[rows]):
            scales[own] = _unit(batch).scales
        return scales.cpu()[rows]

    def _products(self, at: Tensor, queries: GradientBatch) -> Iterator[Scored]:
        for rows, batch in self.gradients.training():
            yield at, rows, queries.dot(_unit(batch))
            del batch  # before the next is made

    def _paired(self, queries: GradientBatch, batch: GradientBatch) -> Tensor:
        if queries.shares_directions(batch):
            return _unit(batch).scales.sign()
        return as_cosines(_unit(queries).paired_dot(_unit(batch)))


def _unit(batch: GradientBatch) -> GradientBatch:
    return batch.with_scales(inverse_or_zero(batch.with_scales(1).norms()))
