"""Unrolling, approximated a segment of training at a time (SOURCE; Bae et al., 2024)."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, take
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.gradients.batch import GradientBatch, join
from tdahub.gradients.budget import count
from tdahub.gradients.curvature.bases import Eigenbasis
from tdahub.gradients.curvature.kronecker import KroneckerFit
from tdahub.gradients.factors import dense
from tdahub.gradients.options import takes_options
from tdahub.gradients.passes import matrix_shape
from tdahub.gradients.plan import Chunk
from tdahub.gradients.unrolling.segments import (
    Flow,
    Segment,
    check_replay_gap,
    replay_gap,
    segments_of,
)
from tdahub.training.trainer import Trainer, required

_DIAGONAL_ROWS = 1024


class SOURCE(GradientExplainer):
    """`Unrolled`, as if gradients and curvature stayed the same within each of a few segments.

    A segment's curvature is `EKFAC`'s. Its length times its rate takes the place of damping. Under
    Adam and RMSprop the rate is each weight's own; in a layer with Kronecker factors, it is fitted
    as the product of one for the row and one for the column. Clipping is ignored.

    Parameters
    ----------
    segments : int
        How many parts of equal length the run is cut into.
    samples : int
        At how many evenly spaced steps of a segment its gradients and curvature are averaged.
    trainer : Trainer
        A benchmark gives it.
    curvature, seed
        As for `EKFAC`.
    **options
        The `GradientOptions`.
    """

    grid: ClassVar = {"segments": (1, 3, 6), "temperature": TEMPERATURES}
    _sums_terms = True

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        segments: int = 3,
        samples: int = 2,
        trainer: Trainer | None = None,
        curvature: str = "sampled",
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self._trainer, gradients = required(trainer, "SOURCE"), self.gradients
        self._gap = 0.0  # of the replay, once it has been made
        self._counts = segments, samples = count("segments", segments), count("samples", samples)
        self._fit = KroneckerFit(gradients, curvature, seed, segments)
        self._final = {
            name: gradients.network.model.get_parameter(name).detach().clone()
            for name in self._trainer.main_run.start().weights
        }
        weights = sum(weight.nbytes for weight in self._final.values())
        self._fit.reserve(4 * gradients.n_parameters, (segments * (samples + 1) + 1) * weights)
        gradients.load(self._final)  # so that no training gradients are kept

    def _prepare(self) -> None:
        _ = self._segments
        check_replay_gap("SOURCE", self._gap)

    def _vectors(self, test_data: Inputs, targets: Tensor, copies: int = 0) -> Iterator[Chunk]:
        for at, queries in super()._vectors(test_data, targets, copies):
            yield from ((at, term) for term in self._terms(queries))

    def _diagonal(self) -> Iterator[tuple[Tensor, Tensor]]:
        self._prepare()
        gradients = self.gradients
        has_loss = gradients.network.row_sizes[:, int(gradients.network.by_token)] > 0
        for rows in gradients.network.order[has_loss].split(_DIAGONAL_ROWS):
            for at, queries in gradients.queries(*take(gradients.dataset, rows)):
                own = take(gradients.dataset, rows[at])
                for term in self._terms(queries):
                    # Both are in order of length, which sorting again does not change.
                    losses = join([x for _, x in gradients.losses(*own)])
                    yield rows[at], term.paired_dot(losses)

    def _terms(self, queries: GradientBatch) -> Iterator[GradientBatch]:
        """Load each sampled step's weights, and yield what multiplies the gradients there."""
        matrices = {name: dense(each) for name, each in queries.directions().items()}
        for segment, flows in reversed(self._segments):
            term: dict[str, Any] = {}
            for name, flow in flows.items():
                matrices[name], term[name] = flow.back(matrices[name])
            yield from (GradientBatch(term, queries.scales) for _ in self._visit(segment))

    def _visit(self, segment: Segment) -> Iterator[None]:
        try:
            for weights in segment.weights:
                self.gradients.load(weights)
                yield
        finally:
            self.gradients.load(self._final)

    def _flow(self, segment: Segment, layer: str, bases: list[Eigenbasis], zeros: Tensor) -> Flow:
        parts = (segment.rates[name] for name in self.gradients.engine.layers[layer])
        rates = torch.cat([x.reshape(matrix_shape(x)) for x in parts], 1)
        size = len(self.train_dataset) * len(segment.weights)
        return Flow(bases, zeros, rates, size, *segment.decay)

    @cached_property
    @torch.inference_mode(False)
    def _segments(self) -> list[tuple[Segment, dict[str, Flow]]]:
        run = self._trainer.main_run
        segments, final = segments_of(run, *self._counts)
        self._trainer.models_trained += 1
        self._gap = replay_gap(self.gradients.network.model, run, final)
        return [
            (each, self._fit.fit(partial(self._flow, each), partial(self._visit, each)))
            for each in segments
        ]
