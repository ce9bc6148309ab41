"""DataInf (Kwon et al., 2024)."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer, Scored
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import positive
from tdahub.gradients.options import takes_options


class DataInf(GradientExplainer):
    """Influence, with each layer's inverse curvature taken as the mean of ``(g gᵀ + λI)⁻¹``.

    Parameters
    ----------
    damping : float
        Each layer's ``λ``, as a multiple of the mean square of its gradients' entries.
    **options
        The `GradientOptions`.
    """

    grid: ClassVar = {"damping": (0.1, 1e3, 1e7), "temperature": TEMPERATURES}
    self_influence = Explainer.self_influence

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        damping: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self.set_damping(damping)

    def set_damping(self, damping: float) -> None:
        """Change the damping, and keep the gradients' lengths."""
        self._damping = positive("damping", damping)

    def _scores(self, test_data: Inputs, targets: Tensor) -> Iterator[Scored]:
        gradients, n, squares = self.gradients, len(self.train_dataset), self._squares
        means = {x: squares[x].mean() / (o * i) for x, (o, i) in gradients.layers.items()}
        # The floor keeps a layer whose gradients are only rounding errors from counting.
        floor = 1e-10 * torch.stack(list(means.values())).max() + 1e-30
        shifts = {x: self._damping * mean.maximum(floor) for x, mean in means.items()}

        def overlap(queries: GradientBatch, x: str, rows: Tensor, batch: GradientBatch) -> Tensor:
            return queries[x].dot(batch) / (shifts[x] + squares[x][rows])

        for at, queries in gradients.queries(test_data, targets, copies=1):
            # (g gᵀ + λI)⁻¹ q = (q − g (g·q) / (λ + g·g)) / λ
            overlaps = gradients.sums(partial(overlap, queries))
            for rows, batch in gradients.training():
                for x, shift in shifts.items():
                    products = queries[x].dot(batch[x]) - overlaps[x].dot(batch[x]) / n
                    yield at, rows, products / (n * shift)
            del queries, overlaps, batch  # before the next are made

    @cached_property
    def _squares(self) -> dict[str, Tensor]:
        """Each layer's squared lengths, ``[N]``."""
        gradients = self.gradients
        squares = gradients.new_scores(len(gradients.layers))
        for rows, batch in gradients.training():
            squares[:, rows] = torch.stack([batch[x].norms() for x in gradients.layers]) ** 2
        return dict(zip(gradients.layers, squares, strict=True))
