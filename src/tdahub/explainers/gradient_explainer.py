"""What the explainers that take gradients have in common."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.explainers.base import (
    Checkpoints,
    Explainer,
    LoadCheckpoint,
    reads_queries,
    row_indices,
)
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import count
from tdahub.gradients.network import count_rows
from tdahub.gradients.options import takes_options
from tdahub.gradients.per_example import Gradients
from tdahub.gradients.plan import Chunk
from tdahub.gradients.token_shares import TokenShares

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

    has_token_scores = True
    _loads_checkpoints: ClassVar[bool] = False
    _sums_terms: ClassVar[bool] = False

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
        self.has_token_scores = self.has_token_scores and gradients.network.by_token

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

    @reads_queries
    def top(self, test_data: Inputs, targets: Tensor, k: int = 100) -> tuple[Tensor, Tensor]:
        if self._sums_terms or type(self).explain is not GradientExplainer.explain:
            return super().top(test_data, targets, k)
        shape = count_rows(test_data), min(count("k", k), len(self.train_dataset))
        best = torch.full(shape, -torch.inf, dtype=self.gradients.network.dtype)
        best_rows = torch.zeros(shape, dtype=torch.long)
        with self.gradients.network.running():
            for at, rows, values in self._scores(test_data, targets):
                values, places = values.topk(min(shape[1], len(rows)))
                best[at], order = torch.cat([best[at], values.cpu()], 1).topk(shape[1])
                best_rows[at] = torch.cat([best_rows[at], rows[places.cpu()]], 1).gather(1, order)
        return best, best_rows

    @reads_queries
    def explain_tokens(self, test_data: Inputs, targets: Tensor, rows: Any = None) -> Tensor:
        if not type(self).has_token_scores:
            return super().explain_tokens(test_data, targets, rows)
        rows, network = row_indices(rows, len(self.train_dataset)), self.gradients.network
        with network.running():
            shares = TokenShares(self.gradients, rows)
            found = torch.zeros(count_rows(test_data), len(rows), shares.width, dtype=network.dtype)
            for at, vectors in self._vectors(test_data, targets, copies=2):
                found[at] += shares(vectors)
                del vectors  # before the next are made
            return found.mul_(self._row_scales(rows)[:, None])

    def __init_subclass__(cls) -> None:
        """A subclass that changes the scores inherits none of the shortcuts to them."""
        plain = {"has_token_scores": False, "self_influence": Explainer.self_influence}
        for name in plain.keys() - vars(cls).keys() if "explain" in vars(cls) else ():
            setattr(cls, name, plain[name])

    def _scores(self, test_data: Inputs, targets: Tensor) -> Iterator[Scored]:
        """Yield the scores, or terms of them if the method `_sums_terms`."""
        for at, vectors in self._vectors(test_data, targets):
            yield from self._products(at, vectors)
            del vectors  # before the next are made

    def _vectors(self, test_data: Inputs, targets: Tensor, copies: int = 0) -> Iterator[Chunk]:
        """Yield queries' indices, and what multiplies the training gradients as they are now."""
        self._prepare()
        for at, queries in self.gradients.queries(test_data, targets, copies=copies):
            queries = self._precondition(queries)
            yield at, queries
            del queries  # before the next are made

    def _row_scales(self, rows: Tensor) -> Tensor:
        """Return what the products of `_vectors` with these rows are multiplied by, ``[R]``."""
        return torch.ones(len(rows))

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


def inverse_or_zero(lengths: Tensor) -> Tensor:
    """Return what scales vectors of these `lengths` to 1. One of no length stays as it is."""
    return torch.where(lengths > 0, 1 / lengths, 0)


def as_cosines(values: Tensor) -> Tensor:
    """Rounding errors in cosines of 1 would be scored as a ranking."""
    is_one = values.abs() >= 1 - 100 * torch.finfo(values.dtype).eps
    return torch.where(is_one, values.sign(), values)
