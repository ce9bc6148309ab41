"""Per-example gradients: what the native methods are written on, and a user's own can be."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.given import Reader, given_batch, readable
from tdahub.errors import ExplainerError
from tdahub.evaluators.in_context import refuse_in_context
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import FEWER_LAYERS, Budget, count, positive
from tdahub.gradients.closed_forms import LogProb
from tdahub.gradients.derivatives import OutputGradient
from tdahub.gradients.directions import Directions
from tdahub.gradients.engine import Engine
from tdahub.gradients.factory import derivatives_for
from tdahub.gradients.index import Index
from tdahub.gradients.network import rows_of, sweep
from tdahub.gradients.options import GradientOptions, takes_options
from tdahub.gradients.passes import BackwardPass, ForwardPass
from tdahub.gradients.plan import Chunk, joined
from tdahub.gradients.sums import Sums
from tdahub.gradients.text_network import network_for
from tdahub.gradients.twin import chosen_parameters
from tdahub.models.isolation import isolated
from tdahub.training.checkpoint_files import (
    Checkpoints,
    LoadCheckpoint,
    checkpoint_paths,
    trained_model,
)
from tdahub.training.workers import Workers

_MOST_ROWS = 1024  # in a pass


class Gradients:
    """Per-example gradients of the loss and of the measurement, on tensors and text alike.

    Batches come in the order that is quickest, each with the indices of its rows.

    Parameters
    ----------
    model, train_dataset
        As for `Explainer`.
    checkpoints, checkpoints_load_func
        If given, the gradients are taken at the last checkpoint.
    **options
        The `GradientOptions`.

    Attributes
    ----------
    layers : dict
        The shape ``(O, I)`` of each layer, under the name of its parameter. A bias that is always
        added with a weight is that weight's last column. Any other vector is one column.
    n_parameters : int
        ``P``, the sum of their sizes.
    dataset : Dataset
        `train_dataset`, in the form that `Explainer` reads.
    query_block_size : int
        A good value for an explainer's attribute of this name.
    """

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        *,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        _owner: str = "Gradients",
        **options: Any,
    ) -> None:
        given = GradientOptions(**options)
        batch_size = count(
            "batch_size", _MOST_ROWS if given.batch_size is None else given.batch_size
        )
        refuse_in_context(model)
        model = trained_model(model, checkpoint_paths(checkpoints), checkpoints_load_func)
        self.reader = Reader(model)
        self.dataset = readable(train_dataset, self.reader, given.collate_fn)
        chosen = chosen_parameters(model, given.layers)
        self.network = network = network_for(
            model,
            self.dataset,
            given.objective,
            given.draws,
            precision=given.precision,
            copied=chosen,
        )
        self.derivatives = derivatives_for(
            network, given.objective, given.measurement, given.loss_fn
        )
        objective = self.derivatives.objective
        has_logits = objective.labels == "classes" or network.by_token
        if positive("temperature", given.temperature) != 1 and not has_logits:
            raise ExplainerError(
                f"temperature divides logits, and the objective {objective.name} has none. "
                "Leave it at 1."
            )
        budget = Budget(_owner, given.memory_gb, network.device)
        self.engine = Engine(network, given.temperature, batch_size, budget)
        self.layers, self.plan = self.engine.shapes, self.engine.plan
        self.n_parameters = sum(height * width for height, width in self.layers.values())
        self.weights = [
            network.parameters[x] for layer in self.engine.layers.values() for x in layer
        ]
        self.options = given
        self.query_block_size = budget.query_block_size(len(self.dataset))
        self._weights: Hashable = "first"  # None for weights whose gradients are never kept
        self._kept: dict[Hashable, list[Chunk] | None] = {None: None}

    def training(self, *, keep: bool = True, factored: bool = False) -> Iterator[Chunk]:
        """Yield rows ``[B]`` of the training set, and minus the gradients of their losses.

        With `keep`, they are kept after one whole pass if they fit in a quarter of `memory_gb`.
        With `factored` they are not, and every layer that can have `GradientBatch.factors` does.
        """
        if factored:
            yield from self._each_pass("Training gradients", partial(self._losses, factored=True))
            return
        if kept := self._store() if keep else self._kept.get(self._weights):
            yield from kept
            return
        keep, chunks = keep and kept is not None, []
        for chunk in self.plan.training_chunks(self._each_pass("Training gradients", self._losses)):
            chunks += [chunk] if keep else []
            yield chunk
            del chunk  # before the next is made
        if keep:
            self._kept[self._weights] = chunks

    def stored(
        self,
        folder: str | Path | None = None,
        rank: int = 16,
        *,
        seed: int = 0,
        workers: int = 1,
        ray: str | None = None,
    ) -> Index:
        """Return the index of `training` in `folder`, filling in what it lacks.

        `rank`, `seed`, `workers` and `ray` are as in `LoGra`.
        """
        return Index(self, folder, rank, seed, Workers(workers, ray))

    def queries(self, test_data: Inputs, targets: Tensor, *, copies: int = 0) -> Iterator[Chunk]:
        """Yield rows ``[B]`` of the queries, and the gradients of their measurements.

        A batch is as large as `memory_gb` allows, beside that many dense `copies` of it.
        """
        return self._of_batch(test_data, targets, self.derivatives.measure, copies)

    def losses(self, inputs: Inputs, targets: Tensor) -> Iterator[Chunk]:
        """Yield rows ``[B]`` of any labelled batch, and minus the gradients of their losses."""
        return self._of_batch(inputs, targets, self.derivatives.loss, 0)

    def _of_batch(
        self,
        test_data: Inputs,
        targets: Tensor,
        output_gradient: Callable[[Tensor, Tensor], OutputGradient],
        copies: int,
    ) -> Iterator[Chunk]:
        network, plan = self.network, self.plan
        per_row = plan.per_row + copies * self.n_parameters * network.dtype.itemsize
        plan.budget.require(2 * per_row, "one query's dense gradient", FEWER_LAYERS)
        inputs, targets, order = network.queries(*given_batch(test_data, targets, self.reader))
        targets = self.derivatives.targets(inputs, targets)
        plan.require(sizes := network.sizes(inputs, targets))

        def measured(rows: slice) -> Chunk:
            run, labels = self._forward(rows_of(inputs, rows), targets[rows])
            return order[rows], self._batch(run, output_gradient(run.logits, labels), last=True)

        self._store()  # which decides how much room is left
        room = plan.query_bytes
        yield from joined(
            map(measured, plan.passes(sizes, room, per_row)), room, per_row, torch.inf
        )

    def as_queries(self) -> Iterator[tuple[Tensor, GradientBatch, GradientBatch]]:
        """Yield training rows, their gradients as `queries` and those that `training` gives."""
        derivatives = self.derivatives
        if isinstance(derivatives, LogProb):  # one direction serves both
            for rows, batch in self.training():
                yield rows, batch.with_scales(derivatives.weights(batch.scales)), batch
                del batch  # before the next is made
            return

        def both(rows: Tensor, run: ForwardPass, labels: Tensor) -> Iterator[Any]:
            ((indices, losses),) = self._losses(rows, run, labels, last=False)
            yield indices, self._batch(run, derivatives.measure(run.logits, labels)), losses

        yield from self._each_pass("Training gradients", both, self.plan.row_bytes)

    def hessian_factors(self) -> Iterator[tuple[Tensor, list[GradientBatch], list[Tensor]]]:
        """Yield training rows, and gradients whose outer products sum to their Gauss-Newton matrix.

        Last come the multiples ``[B]`` of the first few that add up to what `training` gives.
        """

        def factors(rows: Tensor, run: ForwardPass, labels: Tensor) -> Iterator[Any]:
            found = list(self.derivatives.hessian_factors(run.logits, labels))
            ones = self.network.zeros(len(rows)) + 1
            batches = [self._batch(run, (factor, ones)) for factor, _ in found]
            yield self.network.order[rows], batches, [x for _, x in found if x is not None]

        size = self.derivatives.n_hessian_factors * self.plan.row_bytes
        yield from self._each_pass("Curvature", factors, size)
        self.derivatives.require_curvature()

    def sums(self, weights: Callable[[str, Tensor, GradientBatch], Tensor]) -> GradientBatch:
        """Return ``Q`` weighted sums of the training gradients, in one pass.

        ``weights(layer, rows, batch)`` gets one layer of a batch of `training`, and returns
        ``[Q, B]``. The result may take the room of a dense copy.
        """
        found: dict[str, Any] = {}
        is_kept = self._store() is not None
        for rows, batch in self.training():
            for name, matrices in batch.directions().items():
                given = weights(name, rows, batch[name])
                if given.ndim != 2 or given.shape[1] != len(rows):
                    raise ExplainerError(
                        f"Expected weights [Q, {len(rows)}], but got {list(given.shape)}."
                    )
                new = Sums([(given.to(batch.scales) * batch.scales, matrices)])
                if isinstance(old := found.get(name), Sums):
                    old.terms += new.terms
                elif old is None and is_kept and new.cheaper_as_terms(len(self.dataset)):
                    found[name] = new
                else:
                    with self.network.running():
                        found[name] = new.dense(old)
            del batch, matrices, new  # before the next are made
        return self._unscaled(found, len(given))

    def from_dense(self, rows: Tensor) -> GradientBatch:
        """Return the batch whose `dense` is `rows`, ``[B, P]``."""
        if rows.ndim != 2 or rows.shape[1] != self.n_parameters:
            raise ExplainerError(f"Expected [B, {self.n_parameters}], but got {list(rows.shape)}.")
        return self._unscaled(self._matrices(rows.to(self.network.zeros())), len(rows))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def pulled_back(
        self, features: Tensor, project: Callable[[GradientBatch], Tensor]
    ) -> GradientBatch:
        """Return vectors whose products with any gradient are those of `features` with its own."""
        rows = self.network.zeros(len(features), self.n_parameters).requires_grad_()
        (found,) = torch.autograd.grad(project(self.from_dense(rows)), rows, features.clone())
        return self.from_dense(found)

    def by_parameter(self, rows: Tensor) -> dict[str, Tensor]:
        """Return views ``[..., O, I]`` of each parameter's part of dense `rows`, ``[..., P]``."""
        parts: dict[str, Tensor] = {}
        for name, matrix in self._matrices(rows).items():
            layer = self.engine.layers[name]
            views = [matrix] if len(layer) == 1 else [matrix[..., :-1], matrix[..., -1:]]
            parts.update(zip(layer, views, strict=True))
        return parts

    def new_scores(self, size: int) -> Tensor:
        """Return zeros ``[size, N]``, of the gradients' type and device."""
        return self.network.zeros(size, len(self.dataset))

    def load(self, checkpoint: Any, load: LoadCheckpoint | None = None, *, name: Any = None) -> Any:
        """Take gradients at a `checkpoint` or a state dict from now on; return what `load` does.

        Training gradients are kept, if they fit, for weights that are loaded again under a `name`.
        """
        self._weights = None if name is None else ("loaded", name)
        return self.network.load(checkpoint, load)

    def reserve(self, held: float, per_row: int, what: str, advice: str) -> None:
        """Set aside `held` bytes for `what`, and `per_row` numbers for each gradient, or refuse."""
        self.plan.budget.require(2 * held, what, advice)
        self.plan.held, self.plan.per_row = int(held), per_row * self.network.dtype.itemsize

    # What the curvatures and the index in this package are made of.

    def passes(self, places: Tensor) -> Iterator[Chunk]:
        """Yield what `training` does for some `places` among the network's rows, pass by pass."""
        return self._each_pass("Training gradients", self._losses, rows=places)

    def remade(self, workers: int) -> Callable[[torch.device], "Gradients"]:
        """Return what makes these gradients in each of so many other processes, on its device."""
        model = isolated(self.network.model, shared=self.network.model.parameters()).cpu()
        if plain := vars(model).pop("_original_forward", None):  # Accelerate's has no pickle.
            model.forward = plain
        options = vars(self.options) | {"layers": None, "collate_fn": None}
        if self.network.device.type == "cpu" and workers > 1:
            options["memory_gb"] = self.plan.budget.bytes / workers / 2**30
        return partial(_on_device, model, self.dataset, options)

    def _each_pass(
        self,
        description: str,
        work: Callable[[Tensor, ForwardPass, Tensor], Iterator[Any]],
        per_row: float = 0,
        rows: Tensor | None = None,
    ) -> Iterator[Any]:
        """Yield all that ``work(places, run, labels)`` does, for each pass of training rows."""
        for own, inputs, targets in self.training_batches(description, per_row, rows):
            yield from work(own, *self._forward(inputs, self.derivatives.targets(inputs, targets)))

    def training_batches(
        self, description: str, per_row: float = 0, rows: Tensor | None = None
    ) -> Iterator[Any]:
        """Yield places among the network's rows, or among `rows` of them, a pass at a time."""
        network = self.network
        if rows is None:
            network.require_unchanged()
        runs_again = self._weights != "first" or self._kept.get("first", []) is None
        if runs_again and self._keeps_frozen_outputs:
            network.run_frozen_layers()
        rows = torch.arange(len(self.dataset)) if rows is None else rows.sort().values
        spans = self.plan.training_passes(network.row_sizes[rows], per_row)
        yield from sweep(network.rows, [rows[span] for span in spans], description)

    def curvature_passes(self, directions: Directions) -> Iterator[tuple[Tensor, BackwardPass]]:
        """Yield a backward pass along each of the `directions` of each batch.

        Training gradients that are yet to be kept are taken from the same forward passes.
        """
        wanted, losses = self._store() == [], list[Chunk]()

        def along(rows: Tensor, run: ForwardPass, labels: Tensor) -> Iterator[Any]:
            losses.extend(self._losses(rows, run, labels, last=False) if wanted else ())
            for direction in directions(rows, run, labels):
                yield self.network.order[rows], run.backward(direction, last=directions.count == 1)

        yield from self._each_pass("Curvature", along, directions.row_bytes)
        self.derivatives.require_curvature()
        if wanted:
            self._kept[self._weights] = list(self.plan.training_chunks(losses))

    def _store(self) -> list[Chunk] | None:
        """Return the present weights' kept gradients: none yet, or None if they do not fit."""
        if self._weights not in self._kept:
            fits = self.plan.keeps(len(self.dataset) * self.plan.row_bytes)
            self._kept[self._weights] = [] if fits else None
        return self._kept[self._weights]

    @cached_property
    def _keeps_frozen_outputs(self) -> bool:
        size = self.network.frozen_bytes()
        return size > 0 and self.plan.keeps(size)

    def _forward(self, inputs: Inputs, targets: Tensor) -> tuple[ForwardPass, Tensor]:
        batch, labels = self.network.labelled(inputs, targets)
        return self.engine.forward(batch), labels

    def _losses(
        self,
        rows: Tensor,
        run: ForwardPass,
        labels: Tensor,
        *,
        last: bool = True,
        factored: bool = False,
    ) -> Iterator[Chunk]:
        descent = self.derivatives.loss(run.logits, labels)
        yield self.network.order[rows], self._batch(run, descent, last=last, factored=factored)

    def _batch(
        self,
        run: ForwardPass,
        output_gradient: OutputGradient,
        *,
        last: bool = False,
        factored: bool = False,
    ) -> GradientBatch:
        direction, lengths = output_gradient
        layers = list(self.engine.layers.values())
        parts: Any = run.backward(direction, last=last).gradients(layers, factored=factored)
        return GradientBatch(parts, lengths)

    def _unscaled(self, parts: Any, size: int) -> GradientBatch:
        return GradientBatch(parts, self.network.zeros(size) + 1)

    def _matrices(self, rows: Tensor) -> dict[str, Tensor]:
        parts = rows.split([height * width for height, width in self.layers.values()], -1)
        pairs = zip(self.layers.items(), parts, strict=True)
        return {name: part.unflatten(-1, shape) for (name, shape), part in pairs}


def _on_device(model: nn.Module, rows: Any, options: Any, device: torch.device) -> Gradients:
    return Gradients(model.to(device), rows, **options)
