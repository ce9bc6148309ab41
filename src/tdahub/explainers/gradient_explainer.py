"""What the explainers that take gradients have in common."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, take
from tdahub.data.containers import Collate
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.gradients.blocks import Blocks
from tdahub.gradients.budget import Budget, query_block_size
from tdahub.gradients.closed_forms import LogProb
from tdahub.gradients.factory import engine_for
from tdahub.gradients.network import Layers, rows_of
from tdahub.gradients.plain_run import full_precision
from tdahub.gradients.training_set import Preconditioned, TrainingGradients
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike

TEMPERATURES = (1.0, 3.0, 10.0, 30.0)  # that tuning tries


class GradientExplainer(Explainer):
    """Scores ``⟨M ∇measurement(query), −∇loss(example)⟩``, where a subclass chooses ``M``.

    Half of the budget is for what is kept between calls: ``M``, and the training gradients if they
    fit in a quarter. A quarter is for the queries, an eighth for a chunk of training gradients,
    and an eighth for the pass through the model. On text the pass has a quarter, and the queries an
    eighth and whatever is not kept.

    Subclasses score the network's `rows` for its `queries`, and the order is restored here.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        temperature: float = 1.0,
        objective: ObjectiveLike | None = None,
        loss_fn: PerExample | None = None,
        measurement: str = "margin",
        layers: Layers = None,
        batch_size: int | None = None,
        memory_gb: float = 1.0,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        self._budget = Budget(type(self).__name__, memory_gb)
        model, rows = self._trained_model(), self._read_rows(collate_fn)
        self._engine = engine_for(
            model, rows, objective, measurement, loss_fn, layers, batch_size, self._budget
        )
        self._engine.set_temperature(temperature)
        self._derivatives = self._engine.derivatives
        self._training = TrainingGradients(self._engine, self._budget.bytes / 4)
        self._held, self._query_bytes = 0, 0
        self.query_block_size = query_block_size(len(self.train_dataset))

    @reads_queries
    @full_precision()
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        network = self._engine.network
        test_data, targets, places = network.queries(test_data, targets)
        return network.restored(self._scores(test_data, targets), places)

    @full_precision()
    def self_influence(self, batch_size: int = 32) -> Tensor:
        return self._engine.network.restored(self._diagonal())

    def _scores(self, test_data: Inputs, targets: Tensor) -> Tensor:
        scores = self._new_scores(test_data, targets)
        for rows, gradients, weights in self._queries(test_data, targets):
            self._training.add_scores(scores[rows], self._precondition(gradients), weights)
            del gradients  # before the next block is made
        return scores

    def _diagonal(self) -> Tensor:
        return self._self_scores(self._training)

    def _fits(self, held: int) -> bool:
        return 2 * held <= self._budget.bytes

    def _reserve(
        self, held: int, per_row: int, what: str, advice: str, *, keep_gradients: bool = True
    ) -> None:
        """Set aside `held` bytes for ``M``, and `per_row` numbers a gradient for applying it."""
        self._budget.require(2 * held, what, advice)
        self._held, self._query_bytes = held, per_row * self._engine.itemsize
        room = min(self._budget.bytes / 4, self._budget.bytes / 2 - held) if keep_gradients else 0
        self._training = TrainingGradients(self._engine, room, self._query_bytes)

    def _expect_several_passes(self) -> None:
        """Keep the output of frozen lower layers, if that leaves the queries a quarter."""
        self._held += self._engine.keep_frozen_outputs(self._spare() - self._budget.bytes / 8)

    def _spare(self) -> float:
        return self._budget.bytes / 2 - self._held - self._training.kept_bytes

    def _precondition(self, gradients: Blocks) -> Preconditioned:
        """Apply ``M``."""
        return gradients

    def _self_products(self, gradients: Blocks) -> Tensor:
        """Return ``gᵀ M g`` of each gradient, ``[B]``."""
        return gradients.paired_dot(gradients)

    def _products(self, queries: Blocks, examples: Blocks) -> Tensor:
        return self._precondition(queries).dot(examples)

    def _self_scores(self, training: TrainingGradients) -> Tensor:
        if isinstance(self._derivatives, LogProb):  # one gradient serves both sides
            products, misses = training.each(self._self_products)
            return products * misses * self._derivatives.weights(misses)
        parts = [
            self._as_queries(rows, partial(self._products, examples=gradients)) * slopes
            for rows, gradients, slopes in training
        ]
        return torch.cat(parts).cpu()

    def _as_queries(self, rows: slice, products: Callable[[Blocks], Tensor]) -> Tensor:
        """Return the diagonal of `products` ``[B, len(rows)]``, with these rows as the queries."""
        batch = take(self._engine.training_rows(), torch.arange(rows.start, rows.stop))
        blocks = self._queries(*batch)
        return torch.cat([products(g).diagonal(part.start) * w for part, g, w in blocks])

    def _new_scores(self, test_data: Inputs, targets: Tensor) -> Tensor:
        size = len(self._derivatives.targets(test_data, targets))
        return torch.zeros(size, len(self.train_dataset), dtype=self._engine.network.dtype)

    def _queries(
        self, test_data: Inputs, targets: Tensor
    ) -> Iterator[tuple[slice, Blocks, Tensor]]:
        """Yield as many queries as fit at once: their rows, gradients and what scales those."""
        engine, slope = self._engine, self._derivatives.measure
        for rows in engine.query_blocks(test_data, targets, self._query_bytes, self._spare()):
            yield rows, *engine.gradients(rows_of(test_data, rows), targets[rows], slope)

    def _load(self, checkpoint: Any) -> float:
        """Load a checkpoint into the explainer's own model, and return its learning rate."""
        model = self._engine.network.model
        before = list(model.parameters())
        rate = self._read_checkpoint(model, checkpoint)
        if list(map(id, model.parameters())) != list(map(id, before)):
            raise ExplainerError(
                "checkpoints_load_func replaced the model's parameters. It must copy into them, "
                "as load_state_dict does without assign=True."
            )
        model.eval()
        return rate
