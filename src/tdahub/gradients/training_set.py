"""The gradients of a whole training set, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tdahub._progress import progress
from tdahub.data.batches import Inputs, take
from tdahub.gradients.blocks import Blocks
from tdahub.gradients.engine import Engine
from tdahub.gradients.passes import ForwardPass

Chunk = tuple[
    slice, Blocks, Tensor
]  # the rows, and minus their losses' gradients, as a `OutputGradient` has them


def sweep(
    dataset: Any, spans: Sequence[slice], description: str
) -> Iterator[tuple[slice, Inputs, Tensor]]:
    """Yield the rows, inputs and labels of each span, with a progress bar."""
    with progress(description, len(dataset)) as advance:
        for rows in spans:
            yield rows, *take(dataset, torch.arange(rows.start, rows.stop))
            advance(rows.stop - rows.start)


def training_passes(
    engine: Engine, description: str, most: int = 1024
) -> Iterator[tuple[slice, ForwardPass, Tensor]]:
    """Yield the rows, forward pass and labels of each batch, of `most` examples or fewer."""
    spans = engine.training_batches(most)
    for rows, inputs, labels in sweep(engine.training_rows(), spans, description):
        for run, targets in engine.passes(inputs, labels):
            yield rows, run, targets
            del run  # before the next is made


class Preconditioned(Protocol):
    def dot(self, other: Blocks, /) -> Tensor: ...


class TrainingGradients:
    """Kept after the first pass if they take at most `keep_bytes`, and else computed each time.

    They are in the order of the network's `rows`.
    """

    def __init__(self, engine: Engine, keep_bytes: float, row_bytes: int = 0) -> None:
        self._engine = engine
        # `row_bytes` is what the reader of a chunk makes of each example.
        self.spans = engine.training_chunks(row_bytes)
        size = len(engine.network.rows) * engine.row_bytes
        self._keep = size <= keep_bytes
        self.kept_bytes = size if self._keep else 0
        self._kept: list[Chunk] = []

    def __iter__(self) -> Iterator[Chunk]:
        if self._kept:
            yield from self._kept
            return
        engine, chunks = self._engine, []
        for rows, inputs, labels in sweep(engine.training_rows(), self.spans, "Training gradients"):
            chunk = (rows, *engine.gradients(inputs, labels, engine.derivatives.loss))
            if self._keep:
                chunks.append(chunk)
            yield chunk
            del chunk  # before the next is made
        self._kept = chunks

    def add_scores(self, scores: Tensor, queries: Preconditioned, weights: Tensor) -> None:
        """Add ``weights[q] ⟨queries[q], −∇loss[n]⟩`` to `scores`, ``[B, N]`` on the CPU."""
        for rows, gradients, slopes in self:
            scores[:, rows].add_(queries.dot(gradients).mul_(slopes).mul_(weights[:, None]).cpu())
            del gradients

    def each(self, function: Callable[[Blocks], Tensor]) -> tuple[Tensor, Tensor]:
        """Return a number from each example's gradient ``[N]``, and the slopes, on the CPU."""
        values, slopes = zip(*((function(g), slopes) for _, g, slopes in self), strict=True)
        return torch.cat(values).cpu(), torch.cat(slopes).cpu()
