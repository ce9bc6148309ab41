"""DataInf (Kwon et al., 2024), written on the public `Gradients` alone."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.explainers.base import Explainer, reads_queries
from tdahub.gradients.budget import positive
from tdahub.gradients.per_example import GradientBatch, Gradients


class DataInf(Explainer):
    """Influence, with each layer's inverse curvature taken as the mean of ``(g gᵀ + λI)⁻¹``.

    Parameters
    ----------
    damping : float
        Each layer's ``λ``, as a multiple of the mean square of its gradients' entries.
    objective, loss_fn, measurement, layers, batch_size, memory_gb, collate_fn
        As for `GradDot`.
    """

    grid: ClassVar = {"damping": tuple(float(f"1e{power}") for power in range(-3, 9))}

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Any = None,
        checkpoints_load_func: Any = None,
        *,
        damping: float = 0.1,
        objective: Any = None,
        loss_fn: Any = None,
        measurement: str = "margin",
        layers: Any = None,
        batch_size: int | None = None,
        memory_gb: float = 1.0,
        collate_fn: Any = None,
    ) -> None:
        positive("damping", damping)
        self._gradients = gradients = Gradients(
            model,
            train_dataset,
            checkpoints=checkpoints,
            checkpoints_load_func=checkpoints_load_func,
            objective=objective,
            loss_fn=loss_fn,
            measurement=measurement,
            layers=layers,
            batch_size=batch_size,
            memory_gb=memory_gb,
            collate_fn=collate_fn,
        )
        super().__init__(model, gradients.dataset, checkpoints, checkpoints_load_func)
        self.query_block_size = gradients.query_block_size
        squares = gradients.new_scores(len(gradients.layers))  # [L, N]
        for rows, batch in gradients.training():
            squares[:, rows] = torch.stack([batch[x].norms() for x in gradients.layers]) ** 2
        means = squares.mean(1) / squares.new_tensor([o * i for o, i in gradients.layers.values()])
        # The floor keeps a layer whose gradients are only rounding errors from counting.
        shifts = damping * means.clamp_min(1e-10 * means.max().item() + 1e-30)
        self._shifts = dict(zip(gradients.layers, shifts, strict=True))
        self._squares = dict(zip(gradients.layers, squares, strict=True))

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        gradients, n = self._gradients, len(self.train_dataset)
        scores = gradients.new_scores(len(targets))
        for at, queries in gradients.queries(test_data, targets, copies=1):
            # (g gᵀ + λI)⁻¹ q = (q − g (g·q) / (λ + g·g)) / λ
            overlaps = gradients.sums(partial(self._overlap, queries))
            for rows, batch in gradients.training():
                scores[at[:, None], rows] = sum(
                    (queries[x].dot(batch[x]) - overlaps[x].dot(batch[x]) / n) / (n * shift)
                    for x, shift in self._shifts.items()
                )
            del queries, overlaps, batch  # before the next are made
        return scores.cpu()

    def _overlap(
        self, queries: GradientBatch, layer: str, rows: Tensor, batch: GradientBatch
    ) -> Tensor:
        return queries[layer].dot(batch) / (self._shifts[layer] + self._squares[layer][rows])
