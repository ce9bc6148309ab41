"""The native methods' per-example gradients, for writing a method of one's own."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.containers import Collate
from tdahub.data.given import Reader, given_batch, readable
from tdahub.errors import ExplainerError, suggest
from tdahub.gradients.blocks import Block, Blocks, add_block_dots, dense_parts
from tdahub.gradients.budget import Budget, count, query_block_size
from tdahub.gradients.engine import FEWER_LAYERS
from tdahub.gradients.factory import engine_for
from tdahub.gradients.network import Layers, rows_of
from tdahub.gradients.plain_run import full_precision
from tdahub.gradients.sketch import Sketch
from tdahub.gradients.tokens import Tokens, windows
from tdahub.gradients.training_set import TrainingGradients
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike
from tdahub.training.checkpoint_files import (
    Checkpoints,
    LoadCheckpoint,
    checkpoint_paths,
    trained_model,
)


@dataclass
class Sums:
    """``Q`` sums of ``[O, I]`` matrices. A term is its weights ``[Q, B]`` and a block of ``B``."""

    shape: tuple[int, int]
    terms: list[tuple[Tensor, Block]] = field(default_factory=list)

    def cheaper_as_terms(self, examples: int) -> bool:
        """Whether inner products cost less through `examples` terms like the first."""
        (weights, block), (height, width) = self.terms[0], self.shape
        numbers = block.nbytes / len(block) / weights.itemsize
        pair = min(height * width, numbers**2 / (height + width))
        return examples * (pair + len(weights)) < 2 * len(weights) * height * width

    def add_dots(self, scores: Tensor, other: Block) -> None:
        if any(other is block for _, block in self.terms):
            scores += self._own_dots[id(other)]
            return
        for weights, block in self.terms:
            scores.addmm_(weights, _dots(block, other, scores))

    @cached_property
    def _own_dots(self) -> dict[int, Tensor]:
        """The inner products with each term's own block. Their kernel is symmetric."""
        found = {id(block): torch.zeros_like(weights) for weights, block in self.terms}
        for (ours, a), (theirs, b) in combinations_with_replacement(self.terms, 2):
            products = _dots(a, b, ours)
            found[id(b)].addmm_(ours, products)
            if a is not b:
                found[id(a)].addmm_(theirs, products.T)
        return found

    def dense(self, total: Tensor | None = None) -> Tensor:
        """Return ``[Q, O, I]``, added to `total` in place if there is one."""
        first = self.terms[0][0]
        total = first.new_zeros(len(first), *self.shape) if total is None else total
        for weights, block in self.terms:
            if isinstance(block, Tokens):
                for window in windows(block, len(block) + len(weights)):
                    total[:, window[0], window[1]] += weights.matmul(
                        block.piece(window).flatten(1)
                    ).unflatten(1, [side.stop - side.start for side in window])
            else:
                for rows, matrices in dense_parts(block):
                    total.flatten(1).addmm_(weights[:, rows], matrices.flatten(1))
        return total


def _dots(a: Block, b: Block, like: Tensor) -> Tensor:
    products = like.new_zeros(len(a), len(b))
    add_block_dots(products, a, b)
    return products


class GradientBatch:
    """``B`` gradients, factorised where they can be. ``batch[layer]`` is one layer of them.

    What its methods return is on the model's device.
    """

    def __init__(
        self,
        layers: Mapping[str, tuple[int, int]],
        blocks: Mapping[str, Block | Sums],
        scales: Tensor,
    ) -> None:
        # Kept apart, a well-fitted example's tiny scale cannot underflow in a product of factors.
        self._layers, self._blocks, self._scales = layers, blocks, scales

    def __len__(self) -> int:
        return len(self._scales)

    def __getitem__(self, layer: str) -> "GradientBatch":
        if layer not in self._blocks:
            raise ExplainerError(f"There is no layer {layer!r}. {suggest(layer, self._blocks)}")
        return GradientBatch(self._layers, {layer: self._blocks[layer]}, self._scales)

    @full_precision()
    def dot(self, other: "GradientBatch") -> Tensor:
        """Return every inner product, ``[B, len(other)]``."""
        if self._blocks.keys() != other._blocks.keys():
            raise ExplainerError("An inner product needs the same layers on both sides.")
        scores = self._scales.new_zeros(len(self), len(other))
        for ours, theirs in zip(self._blocks.values(), other._plain().blocks, strict=True):
            if isinstance(ours, Sums):
                ours.add_dots(scores, theirs)
            else:
                add_block_dots(scores, ours, theirs)
        return scores.mul_(self._scales[:, None]).mul_(other._scales)

    @full_precision()
    def norms(self) -> Tensor:
        """Return the Euclidean lengths, ``[B]``."""
        plain = self._plain()
        return plain.paired_dot(plain).clamp_min_(0).sqrt_() * self._scales

    @full_precision()
    def project(self, dim: int, seed: int = 0) -> Tensor:
        """Return ``[B, dim]``: a random projection that keeps inner products on average.

        It is a TensorSketch, and the same for all batches of the same layers, `dim` and `seed`.
        """
        shapes = [self._layers[name] for name in self._blocks]
        sketch = Sketch(shapes, count("dim", dim), seed, self._scales.device)
        return sketch(self._plain()) * self._scales[:, None]

    @full_precision()
    def dense(self) -> Tensor:
        """Return ``[B, P]``: each layer's ``[O, I]`` matrix in turn, flattened."""
        return self._plain().flat().mul_(self._scales[:, None])

    def _plain(self) -> Blocks:
        return Blocks([x.dense() if isinstance(x, Sums) else x for x in self._blocks.values()])


class Gradients:
    """Per-example gradients of the loss and of the measurement, on tensors and text alike.

    Batches come in the order that is quickest, each with the indices of its rows.

    Parameters
    ----------
    model, train_dataset, objective, loss_fn, measurement, layers, batch_size, memory_gb, collate_fn
        As for `GradDot`.
    checkpoints, checkpoints_load_func
        If given, the gradients are taken at the last checkpoint.

    Attributes
    ----------
    layers : dict
        The shape ``(O, I)`` of each layer, under the name of its parameter. A bias that is always
        added with a weight is that weight's last column. Any other vector is one column.
    dataset : Dataset
        `train_dataset`, in the form that `Explainer` reads.
    query_block_size : int
        A good value for an explainer's attribute of this name.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        *,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        objective: ObjectiveLike | None = None,
        loss_fn: PerExample | None = None,
        measurement: str = "margin",
        layers: Layers = None,
        batch_size: int | None = None,
        memory_gb: float = 1.0,
        collate_fn: Collate | None = None,
    ) -> None:
        self._budget = budget = Budget("Gradients", memory_gb)
        model = trained_model(model, checkpoint_paths(checkpoints), checkpoints_load_func)
        self._reader = Reader(model)
        self.dataset = readable(train_dataset, self._reader, collate_fn)
        self._engine = engine = engine_for(
            model, self.dataset, objective, measurement, loss_fn, layers, batch_size, budget
        )
        self.layers = {x[0]: shape for x, shape in zip(engine.layers, engine.shapes, strict=True)}
        self.query_block_size = query_block_size(len(self.dataset))
        self._training = TrainingGradients(engine, budget.bytes / 4)
        self._order = engine.network.restored(torch.arange(len(self.dataset))).argsort()
        self._spare = budget.bytes / 2 - self._training.kept_bytes
        if not self._training.kept_bytes:
            self._spare -= engine.keep_frozen_outputs(budget.bytes / 4)

    def training(self) -> Iterator[tuple[Tensor, GradientBatch]]:
        """Yield rows ``[B]`` of the training set, and minus the gradients of their losses.

        They are kept after one whole pass if they fit in a quarter of `memory_gb`.
        """
        for rows, blocks, slopes in self._training:
            yield self._order[rows], self._batch(blocks, slopes)
            del blocks  # before the next are made

    def queries(
        self, test_data: Inputs, targets: Tensor, *, copies: int = 0
    ) -> Iterator[tuple[Tensor, GradientBatch]]:
        """Yield rows ``[B]`` of the queries, and the gradients of their measurements.

        A batch is as large as `memory_gb` allows, beside that many dense `copies` of it.
        """
        engine = self._engine
        extra = copies * engine.n_parameters * engine.itemsize
        self._budget.require(2 * extra, "one query's dense gradient", FEWER_LAYERS)
        test_data, targets, places = engine.network.queries(
            *given_batch(test_data, targets, self._reader)
        )
        size = len(engine.derivatives.targets(test_data, targets))
        order = torch.arange(size) if places is None else places.argsort()
        for rows in engine.query_blocks(test_data, targets, extra, self._spare):
            part = rows_of(test_data, rows), targets[rows]
            yield order[rows], self._batch(*engine.gradients(*part, engine.derivatives.measure))

    @full_precision()
    def sums(self, weights: Callable[[str, Tensor, GradientBatch], Tensor]) -> GradientBatch:
        """Return ``Q`` weighted sums of the training gradients, in one pass.

        ``weights(layer, rows, batch)`` gets one layer of a batch of `training`, and returns
        ``[Q, B]``. The result may take the room of a dense copy.
        """
        found: dict[str, Any] = {}
        for rows, batch in self.training():
            for name, shape in self.layers.items():
                given, block = weights(name, rows, batch[name]), batch._blocks[name]
                if given.ndim != 2 or given.shape[1] != len(rows):
                    raise ExplainerError(
                        f"Expected weights [Q, {len(rows)}], but got {list(given.shape)}."
                    )
                assert not isinstance(block, Sums)
                new = Sums(shape, [(given.to(batch._scales) * batch._scales, block)])
                if isinstance(old := found.get(name), Sums):
                    old.terms += new.terms
                elif (
                    old is None
                    and self._training.kept_bytes
                    and new.cheaper_as_terms(len(self.dataset))
                ):
                    found[name] = new
                else:
                    found[name] = new.dense(old)
            scales = batch._scales.new_ones(len(given))
            del batch, block, new  # before the next are made
        return GradientBatch(self.layers, found, scales)

    def from_dense(self, rows: Tensor) -> GradientBatch:
        """Return the batch whose `dense` is `rows`, ``[B, P]``."""
        engine = self._engine
        if rows.ndim != 2 or rows.shape[1] != engine.n_parameters:
            raise ExplainerError(
                f"Expected [B, {engine.n_parameters}], but got {list(rows.shape)}."
            )
        rows = rows.to(engine.network.device, engine.network.dtype)
        return self._batch(Blocks(engine.matrices(rows)), rows.new_ones(len(rows)))

    def new_scores(self, size: int) -> Tensor:
        """Return zeros ``[size, N]``, of the gradients' type and device."""
        network = self._engine.network
        return torch.zeros(size, len(self.dataset), dtype=network.dtype, device=network.device)

    def _batch(self, blocks: Blocks, scales: Tensor) -> GradientBatch:
        return GradientBatch(
            self.layers, dict(zip(self.layers, blocks.blocks, strict=True)), scales
        )
