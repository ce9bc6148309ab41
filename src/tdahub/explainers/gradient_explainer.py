"""What the explainers that take gradients have in common."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.network import count_rows
from tdahub.gradients.options import takes_options
from tdahub.gradients.per_example import Gradients

TEMPERATURES = (1.0, 3.0, 10.0, 30.0)  # that tuning tries

# Scores ``[Q, B]``, after the indices of their queries and of their training rows.
Scored = tuple[Tensor, Tensor, Tensor]


class GradientExplainer(Explainer):
    """Scores ``⟨M ∇measurement(query), −∇loss(example)⟩``, where a subclass chooses ``M``.

    Attributes
    ----------
    gradients : Gradients
        Of the last checkpoint, unless the method loads each of them itself.
    """

    _loads_checkpoints: ClassVar[bool] = False

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        self.gradients = gradients = Gradients(
            model,
            self.train_dataset,
            checkpoints=None if self._loads_checkpoints else self.checkpoints,
            checkpoints_load_func=checkpoints_load_func,
            _owner=type(self).__name__,
            **options,
        )
        self._row_reader, self._given_rows = gradients.reader, gradients.dataset
        self.query_block_size = gradients.query_block_size

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        network = self.gradients.network
        scores = torch.zeros(count_rows(test_data), len(self.train_dataset), dtype=network.dtype)
        with network.running():
            for queries, rows, values in self._scores(test_data, targets):
                at = _as_slice(queries), _as_slice(rows)
                if isinstance(at[0], Tensor) and isinstance(at[1], Tensor):
                    at = queries[:, None], rows
                scores[at] += values.cpu()
        return scores

    def self_influence(self, batch_size: int = 32) -> Tensor:
        scores = torch.zeros(len(self.train_dataset), dtype=self.gradients.network.dtype)
        with self.gradients.network.running():
            for rows, values in self._diagonal():
                scores[rows] += values.cpu()
        return scores

    def _scores(self, test_data: Inputs, targets: Tensor) -> Iterator[Scored]:
        """Yield terms that add up to the scores."""
        self._prepare()
        for at, queries in self.gradients.queries(test_data, targets):
            queries = self._precondition(queries)
            yield from self._products(at, queries)
            del queries  # before the next are made

    def _products(self, at: Tensor, queries: GradientBatch) -> Iterator[Scored]:
        for rows, batch in self.gradients.training():
            yield at, rows, queries.dot(batch)
            del batch  # before the next is made

    def _diagonal(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows, and terms that add up to their self-influence."""
        self._prepare()
        for rows, queries, batch in self.gradients.as_queries():
            yield rows, self._paired(queries, batch)
            del queries, batch  # before the next are made

    def _prepare(self) -> None:
        """Fit ``M`` if that is yet to do, while no gradients take up room."""

    def _precondition(self, queries: GradientBatch) -> GradientBatch:
        """Apply ``M``."""
        return queries

    def _paired(self, queries: GradientBatch, batch: GradientBatch) -> Tensor:
        """Return each query's score of the row in its own place, ``[B]``."""
        return self._precondition(queries).paired_dot(batch)

    def _load(self, checkpoint: Any, name: Any = None) -> Any:
        """Load a checkpoint as `Gradients.load` does, and return its learning rate."""
        rate = self.gradients.load(checkpoint, self.checkpoints_load_func, name=name)
        return rate if self.checkpoints_load_func else self._checkpoint_rates.get(checkpoint, 1.0)


def _as_slice(indices: Tensor) -> slice | Tensor:
    """A run of consecutive indices is much quicker to write to as a slice."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (indices.diff() == 1).all() else indices
