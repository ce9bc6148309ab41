"""What the methods on a stored index have in common: a whitening of each layer's features."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer, Scored
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import FEWER_LAYERS, count, positive
from tdahub.gradients.network import in_float64
from tdahub.gradients.options import takes_options

_PARTS = ("values", "vectors")


class IndexedExplainer(GradientExplainer):
    """Scores ``qᵀ (F + λI)⁻¹ g`` on projected gradients, where ``F = Σ g gᵀ`` in each layer.

    Parameters
    ----------
    index : path, optional
        The folder that keeps the training rows' projected gradients. By default a temporary one.
    rank : int
        Each layer's gradient is projected to ``rank × rank``.
    damping : float
        Each layer's ``λ``, as a multiple of its mean eigenvalue.
    seed : int
        Of the projection.
    workers : int
        How many processes fill the index.
    ray : str, optional
        The address of a Ray cluster that fills it in their place.
    **options
        The `GradientOptions`.
    """

    grid: ClassVar = {"damping": (0.003, 0.1, 3.0), "temperature": TEMPERATURES}

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        index: str | Path | None = None,
        rank: int = 16,
        damping: float = 0.1,
        seed: int = 0,
        workers: int = 1,
        ray: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self.set_damping(damping)
        gradients, rank = self.gradients, count("rank", rank)
        sizes = [
            min(height, rank) * min(width, rank) for height, width in gradients.layers.values()
        ]
        held = 3 * sum(size**2 for size in sizes) * gradients.network.dtype.itemsize
        gradients.reserve(held, 2 * sum(sizes), "its whitening", f"lower rank, or {FEWER_LAYERS}")
        self.index = gradients.stored(index, rank, seed=seed, workers=workers, ray=ray)

    @property
    def stored_bytes(self) -> int:
        return self.index.nbytes

    def set_damping(self, damping: float) -> None:
        """Change the damping, and keep the index."""
        self._damping = positive("damping", damping)
        vars(self).pop("_whitenings", None)

    def _query_features(self, queries: GradientBatch) -> Tensor:
        """Return ``[Q, D]``: what multiplies the index's features."""
        return self._whitened(self._whitened(self.index.project(queries)), back=True)

    def _feature_scales(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield what `Index.shards` does, with the scales that this method gives the rows."""
        return self.index.shards()

    def _scores(self, test_data: Inputs, targets: Tensor) -> Iterator[Scored]:
        parts = [
            (at, self._query_features(x)) for at, x in self.gradients.queries(test_data, targets)
        ]
        if parts:
            at, queries = (torch.cat(column) for column in zip(*parts, strict=True))
            for rows, features, scales in self._feature_scales():
                yield at, rows, (queries @ features.T).mul_(scales)

    def _precondition(self, queries: GradientBatch) -> GradientBatch:
        return self.gradients.pulled_back(self._query_features(queries), self.index.project)

    def _paired(self, queries: GradientBatch, batch: GradientBatch) -> Tensor:
        return torch.linalg.vecdot(self._query_features(queries), self.index.project(batch))

    def _whitened(self, features: Tensor, back: bool = False) -> Tensor:
        """Return features whose inner products are those of `features` under the inverse."""
        pairs = zip(self.index.columns.values(), self._whitenings, strict=True)
        return torch.cat([features[:, own] @ (x.T if back else x) for own, x in pairs], 1)

    @cached_property
    def _whitenings(self) -> list[Tensor]:
        spectra = self.index.kept("spectra", self._spectra)
        values, vectors = ([spectra[f"{x} {kind}"] for x in self.index.columns] for kind in _PARTS)
        # The floor keeps a layer whose gradients are only rounding errors from counting.
        floor = 1e-10 * max(float(x.mean()) for x in values) or 1.0
        shifts = [self._damping * x.mean().clamp_min(floor) for x in values]
        return [u * (x + s).rsqrt() for u, x, s in zip(vectors, values, shifts, strict=True)]

    def _spectra(self) -> dict[str, Tensor]:
        """Return the eigenvalues and eigenvectors of each layer's ``F``."""
        columns = self.index.columns
        sums: dict[str, Any] = dict.fromkeys(columns, 0)
        for _, features, scales in self.index.shards():
            gradients = features * scales[:, None]
            for name, own in columns.items():
                sums[name] += in_float64(gradients[:, own].T @ gradients[:, own])
        found = {}
        for name, matrix in sums.items():
            values, vectors = torch.linalg.eigh(matrix)
            found[f"{name} values"] = values.clamp_min(0).to(scales)
            found[f"{name} vectors"] = vectors.to(scales)
        return found
