"""Captum's similarity of activations."""

import glob
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint, reads_queries
from tdahub.explainers.wrappers.base import Batch, LibraryExplainer
from tdahub.gradients.budget import count
from tdahub.gradients.twin import Layers, modules_of


class CaptumSimilarity(LibraryExplainer):
    """Captum's ``SimilarityInfluence``. Needs the ``captum`` extra.

    Parameters
    ----------
    layers : str or list of one str, optional
        The module whose outputs are compared. By default, the last linear layer.
    similarity_metric : callable, optional
        ``f(queries, examples) -> [B, N]``. By default the cosine, with zero vectors filled with
        `replace_nan`.
    similarity_direction : {"max", "min"}
        With "min" the metric is a distance, and is negated.
    batch_size : int
        The least number of examples in a batch; 1024 are taken anyway.
    cache_dir : path, optional
        Where activations are kept while the explainer lives.
    model_id, load_from_disk
        Without effect, as nothing is reused between explainers.
    """

    _extra = "captum"

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        layers: Layers = None,
        similarity_metric: Callable[[Tensor, Tensor], Tensor] | None = None,
        similarity_direction: str = "max",
        replace_nan: float = 0.0,
        batch_size: int = 1,
        cache_dir: str | Path | None = None,
        model_id: str | None = None,
        load_from_disk: bool = False,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, device=device)
        self._captum = self._import("captum.influence._core.similarity_influence")
        modules = (
            [self._network.last_linear("Name one with layers=.")]
            if layers is None
            else modules_of(self._model, layers)
        )
        if len(modules) != 1:
            raise ExplainerError("CaptumSimilarity takes one layer. Similarity takes several.")
        if similarity_direction not in ("max", "min"):
            raise ExplainerError(
                f"similarity_direction is 'max' or 'min', not {similarity_direction!r}."
            )
        self._layer = next(name for name, m in self._model.named_modules() if m is modules[0])
        self._sign = 1 if similarity_direction == "max" else -1
        self._cosine = similarity_metric is None
        self._metric = similarity_metric or partial(self._cosines, replace_nan)
        self._size = max(1024, count("batch_size", batch_size))
        self._folder = str(self._scratch(cache_dir))
        if glob.escape(self._folder) != self._folder:
            raise ExplainerError(
                f"Captum reads {self._folder} as a pattern. Give a cache_dir without [, * or ?."
            )

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor | None = None) -> Tensor:
        return super().explain(test_data, torch.empty(0))

    def _prepared(self, inputs: Any, labels: Tensor) -> Batch:
        self._require_tensor(inputs)  # It reads no labels, and so needs no objective.
        return self._network.prepared(inputs), torch.zeros(len(inputs))

    def self_influence(self, batch_size: int = 32) -> Tensor:
        scores = super().self_influence(batch_size)
        # Every cosine is 1. Left as computed, rounding errors would be scored as a ranking.
        return scores.round() if self._cosine else scores

    def _cosines(self, replace_nan: float, ours: Tensor, theirs: Tensor) -> Tensor:
        """Captum makes `replace_nan` a tensor on the CPU, whatever the others' device."""
        return self._captum.cosine_similarity(ours.cpu(), theirs.cpu(), replace_nan)

    def _similarities(self, ours: Tensor | list[Tensor], theirs: Tensor) -> Tensor:
        """Captum 0.9 wraps one layer's query activations in a list, and gathers on the CPU."""
        return self._metric(ours[0] if isinstance(ours, list) else ours, theirs).cpu()

    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        # Captum sorts all scores again after each batch, and fails on a last one that is short.
        # So each batch is a training set of its own.
        return torch.cat([self._compare(queries[0], part) for part in rows.split(self._size)], 1)

    def _compare(self, inputs: Tensor, rows: Tensor) -> Tensor:
        influence = self._captum.SimilarityInfluence(
            self._model,
            self._layer,
            _Chosen(self._take, rows),
            self._folder,
            f"rows_{rows[0]}_to_{rows[-1]}",
            self._similarities,
            batch_size=len(rows),
        )
        order, values = influence.influence(inputs, top_k=len(rows))[self._layer]
        return self._sign * torch.empty_like(values).scatter_(1, order, values)


class _Chosen(Dataset):
    def __init__(self, take: Callable[[Tensor], Batch], rows: Tensor) -> None:
        self._take, self._rows = take, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        return list(zip(*self._take(self._rows[indices]), strict=True))
