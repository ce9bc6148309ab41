"""TrackStar (Chang et al., 2024)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tdahub.explainers.gradient_explainer import as_cosines, inverse_or_zero
from tdahub.explainers.indexed import IndexedExplainer
from tdahub.gradients.batch import GradientBatch


class TrackStar(IndexedExplainer):
    """The cosine of two gradients, after `LoGra`'s projection and whitening, with its arguments.

    The paper also divides by the optimizer's second moments, which a model does not carry, and
    mixes the queries' own moments into the whitening, which would make each depend on the others.
    """

    set_damping = IndexedExplainer.set_damping

    def _query_features(self, queries: GradientBatch) -> Tensor:
        whitened = self._whitened(self.index.project(queries.with_scales(1)))
        return self._whitened(whitened * _inverse_lengths(whitened)[:, None], back=True)

    def _feature_scales(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        scales = self._row_scales(slice(None)).to(self.gradients.network.device)
        return ((rows, features, scales[rows]) for rows, features, _ in self.index.shards())

    def _row_scales(self, rows: Tensor | slice) -> Tensor:
        return self.index.kept(f"cosine-{float(self._damping)!r}", self._cosine)["scales"].cpu()[
            rows
        ]

    def _cosine(self) -> dict[str, Tensor]:
        """Return what scales each row's whitened features to a length of 1."""
        scales = self.gradients.new_scores(1)[0]
        for rows, features, _ in self.index.shards():
            scales[rows] = _inverse_lengths(self._whitened(features))
        return {"scales": scales}

    def _paired(self, queries: GradientBatch, batch: GradientBatch) -> Tensor:
        features = self.index.project(batch.with_scales(1))
        scales = _inverse_lengths(self._whitened(features))
        return as_cosines(torch.linalg.vecdot(self._query_features(queries), features) * scales)


def _inverse_lengths(features: Tensor) -> Tensor:
    return inverse_or_zero(features.norm(dim=1))
