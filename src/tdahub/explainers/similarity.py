"""Nearest neighbours, among the inputs or among the model's features."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches
from tdahub.data.containers import Collate
from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.explainers.baselines import SameLabel, within
from tdahub.gradients.budget import Budget, count
from tdahub.gradients.network import count_rows, rows_of, sweep
from tdahub.gradients.plain_run import full_precision
from tdahub.gradients.text_network import network_for
from tdahub.gradients.text_rows import is_text
from tdahub.gradients.twin import Layers, modules_of

_METRICS = ("cosine", "dot")


class _Neighbours(Explainer):
    query_block_size = 256
    _batch_size = 2048

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        metric: str = "cosine",
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        self._rows = self._read_rows(collate_fn)
        if metric not in _METRICS:
            raise ExplainerError(f"Unknown metric {metric!r}. {suggest(metric, _METRICS)}")
        self._cosine = metric == "cosine"

    @abstractmethod
    def _features(self, inputs: Inputs, targets: Any) -> Tensor:
        """Return ``[B, D]``."""

    def _vectors(self, inputs: Inputs, targets: Any) -> Tensor:
        features = self._features(inputs, targets)
        tiny = torch.finfo(features.dtype).tiny
        return nn.functional.normalize(features, eps=tiny) if self._cosine else features

    def _train_vectors(self) -> Iterable[Tensor]:
        return (self._vectors(*batch) for batch in batches(self._rows, self._batch_size))

    @reads_queries
    @full_precision()
    def explain(self, test_data: Inputs, targets: Tensor | None = None) -> Tensor:
        queries = self._vectors(test_data, targets)
        scores = queries.new_empty(len(queries), len(self.train_dataset))
        start = 0
        for vectors in self._train_vectors():
            torch.mm(queries, vectors.to(queries).T, out=scores[:, start : start + len(vectors)])
            start += len(vectors)
        return scores.cpu()

    @full_precision()
    def self_influence(self, batch_size: int = 32) -> Tensor:
        squares = torch.cat([vectors.square().sum(1) for vectors in self._train_vectors()]).cpu()
        # Every cosine is 1. Left as computed, rounding errors would be scored as a ranking.
        return squares.round() if self._cosine else squares


class InputSimilarity(_Neighbours):
    """The similarity of the raw inputs. It never runs the model.

    Parameters
    ----------
    metric : {"cosine", "dot"}
    within_label : bool
        Put the rows of the target's label first, and give the others 0.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        metric: str = "cosine",
        within_label: bool = False,
        collate_fn: Collate | None = None,
    ) -> None:
        history = checkpoints, checkpoints_load_func
        super().__init__(model, train_dataset, *history, metric=metric, collate_fn=collate_fn)
        self._same = SameLabel(model, self._rows) if within_label else None

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor | None = None) -> Tensor:
        scores = super().explain(test_data, targets)
        return within(self._same, scores, targets) if self._same else scores

    def _features(self, inputs: Inputs, targets: Any) -> Tensor:
        fields = [inputs] if isinstance(inputs, Tensor) else [inputs[key] for key in sorted(inputs)]
        if is_text(inputs) or not all(
            field.is_floating_point() or field.dtype == torch.uint8 for field in fields
        ):
            raise ExplainerError(
                "InputSimilarity compares real-valued inputs, and these hold ids. Use Similarity "
                "or, for text, BM25."
            )
        rows = [field.detach()[..., None].flatten(1) for field in fields]
        features = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        return features.to(torch.promote_types(features.dtype, torch.float32))


class Similarity(_Neighbours):
    """The similarity of the model's features.

    Parameters
    ----------
    layers : str or list of str, optional
        The modules whose outputs are compared. By default, the input of the last linear layer.
        On text they are averaged over the tokens: for generation, by default over the answer's.
    metric : {"cosine", "dot"}
    batch_size : int
        Examples in one forward pass.
    memory_gb : float, optional
        The training set's features are kept if they fit, and else computed again for each call.
    collate_fn
        As in `GradientOptions`.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        layers: Layers = None,
        metric: str = "cosine",
        batch_size: int = 256,
        memory_gb: float | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(
            model,
            train_dataset,
            checkpoints,
            checkpoints_load_func,
            metric=metric,
            collate_fn=collate_fn,
        )
        self._batch_size = count("batch_size", batch_size)
        self._network = network_for(self._trained_model(), self._rows)
        self._entering = layers is None
        self._modules = (
            [self._network.last_linear("Name one with layers=.")]
            if layers is None
            else modules_of(self._network.model, layers)
        )
        size = self._activations(self._network.sample)[0].nbytes * len(self.train_dataset)
        self._keep = size <= Budget("Similarity", memory_gb, self._network.device).bytes
        self._kept: list[Tensor] = []

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor | None = None) -> Tensor:
        test_data, targets, order = self._network.queries(test_data, targets)
        return self._network.restored(super().explain(test_data, targets), order)

    def self_influence(self, batch_size: int = 32) -> Tensor:
        return self._network.restored(super().self_influence())

    def _activations(self, batch: Inputs) -> Tensor:
        return self._network.activations(batch, self._modules, entering=self._entering)[0]

    def _features(self, inputs: Inputs, targets: Any) -> Tensor:
        network, size = self._network, count_rows(inputs)
        if not size:
            return self._activations(network.sample)[:0]
        parts = [
            network.labelled(rows_of(inputs, rows), None if targets is None else targets[rows])[0]
            for rows in network.batches(size, inputs)
        ]
        return torch.cat([self._activations(part) for part in parts])

    def _train_vectors(self) -> Iterable[Tensor]:
        chunks = sweep(self._network.rows, self._network.batches(self._batch_size), "Features")
        vectors = (self._vectors(inputs, labels) for _, inputs, labels in chunks)
        if self._keep and not self._kept:
            self._kept = list(vectors)
        return self._kept or vectors
