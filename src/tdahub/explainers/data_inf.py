"""DataInf (Kwon et al., 2024)."""

from collections.abc import Iterator
from functools import cached_property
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

    grid: ClassVar = {"damping": (0.001, 0.1, 1e4), "temperature": TEMPERATURES}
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
        n, shifts = len(self.train_dataset), self._shifts()
        for at, queries in self.gradients.queries(test_data, targets, copies=1):
            overlaps = self._overlaps(queries, shifts)
            for rows, batch in self.gradients.training():
                scores = queries.scales.new_zeros(len(at), len(rows))
                for x, shift in shifts.items():
                    scores += (queries[x].dot(batch[x]) - overlaps[x].dot(batch[x]) / n) / shift
                yield at, rows, scores / n
            del queries, overlaps, batch  # before the next are made

    def _precondition(self, queries: GradientBatch) -> GradientBatch:
        """The same as `_scores`, but formed, which only `explain_tokens` needs."""
        n, shifts = len(self.train_dataset), self._shifts()
        overlaps = self._overlaps(queries, shifts)
        parts = [(queries[x].dense() - overlaps[x].dense() / n) / shifts[x] for x in shifts]
        return self.gradients.from_dense(torch.cat(parts, 1) / n)

    def _overlaps(self, queries: GradientBatch, shifts: dict[str, Tensor]) -> GradientBatch:
        """``(g gᵀ + λI)⁻¹ q = (q − g (g·q) / (λ + g·g)) / λ``. Sum the last term over the rows."""
        return self.gradients.sums(
            lambda x, rows, batch: queries[x].dot(batch) / (shifts[x] + self._squares[x][rows])
        )

    def _shifts(self) -> dict[str, Tensor]:
        means = {
            x: self._squares[x].mean() / (o * i) for x, (o, i) in self.gradients.layers.items()
        }
        # The floor keeps a layer whose gradients are only rounding errors from counting.
        floor = 1e-10 * torch.stack(list(means.values())).max() + 1e-30
        return {x: self._damping * mean.maximum(floor) for x, mean in means.items()}

    @cached_property
    def _squares(self) -> dict[str, Tensor]:
        """Each layer's squared lengths, ``[N]``."""
        gradients = self.gradients
        squares = gradients.new_scores(len(gradients.layers))
        for rows, batch in gradients.training():
            squares[:, rows] = torch.stack([batch[x].norms() for x in gradients.layers]) ** 2
        return dict(zip(gradients.layers, squares, strict=True))
