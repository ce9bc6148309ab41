"""Unrolling, approximated a segment of training at a time (SOURCE; Bae et al., 2024)."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, take
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import GradientExplainer
from tdahub.gradients.blocks import Blocks, dense
from tdahub.gradients.budget import count
from tdahub.gradients.curvature.kronecker import KroneckerFit, check_curvature
from tdahub.gradients.engine import FEWER_LAYERS
from tdahub.gradients.network import Layers
from tdahub.gradients.passes import matrix_shape
from tdahub.gradients.unrolling.queries import check_replay_gap, replay_gap
from tdahub.gradients.unrolling.segments import Flow, Segment, segments_of
from tdahub.objectives.resolving import ObjectiveLike
from tdahub.training.trainer import Trainer, required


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
    objective, measurement, layers, batch_size, memory_gb
        As for `GradDot`.
    """

    grid: ClassVar = {"segments": (1, 2, 3, 6), "samples": (1, 2, 4)}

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
        objective: ObjectiveLike | None = None,
        measurement: str = "margin",
        layers: Layers = None,
        batch_size: int | None = None,
        memory_gb: float = 1.0,
    ) -> None:
        super().__init__(
            model,
            train_dataset,
            checkpoints,
            checkpoints_load_func,
            objective=objective,
            measurement=measurement,
            layers=layers,
            batch_size=batch_size,
            memory_gb=memory_gb,
        )
        self._trainer, engine = required(trainer, "SOURCE"), self._engine
        self._gap = 0.0  # of the replay, once it has been made
        self._counts = segments, samples = count("segments", segments), count("samples", samples)
        check_curvature(engine, curvature)
        self._fit = KroneckerFit(engine, curvature, seed, None, self._budget)
        self._final = {
            name: engine.network.model.get_parameter(name).detach().clone()
            for name in self._trainer.main_run.start().weights
        }
        weights = sum(weight.nbytes for weight in self._final.values())
        self._reserve(
            segments * self._fit.held + (segments * (samples + 1) + 1) * weights,
            4 * engine.n_parameters,
            "the segments' weights and eigenbases",
            f"take fewer segments or samples, or {FEWER_LAYERS}",
            keep_gradients=False,
        )
        self._expect_several_passes()

    def _scores(self, test_data: Inputs, targets: Tensor) -> Tensor:
        scores = self._new_scores(test_data, targets)
        for rows, gradients, weights in self._queries(test_data, targets):
            for term in self._terms(gradients):
                self._training.add_scores(scores[rows], term, weights)
            del gradients, term  # before the next block is made
        return scores

    def _diagonal(self) -> Tensor:
        engine, scores = self._engine, []
        for span in self._training.spans:
            rows = torch.arange(span.start, span.stop)
            for part, gradients, weights in self._queries(*take(engine.training_rows(), rows)):
                total = torch.zeros_like(weights)
                for term in self._terms(gradients):
                    batch = take(engine.training_rows(), rows[part])
                    own, slopes = engine.gradients(*batch, self._derivatives.loss)
                    total += term.paired_dot(own) * slopes
                scores.append((total * weights).cpu())
        return torch.cat(scores)

    def _terms(self, queries: Blocks) -> Iterator[Blocks]:
        """Load each sampled step's weights, and yield what multiplies the gradients there."""
        matrices, segments = [dense(block) for block in queries.blocks], self._segments
        check_replay_gap("SOURCE", self._gap)
        for segment, flows in reversed(segments):
            pairs = [flow.back(x) for flow, x in zip(flows, matrices, strict=True)]
            matrices, term = [x for x, _ in pairs], Blocks([x for _, x in pairs])
            yield from (term for _ in self._visit(segment))

    def _visit(self, segment: Segment) -> Iterator[None]:
        try:
            for weights in segment.weights:
                self._put(weights)
                yield
        finally:
            self._put(self._final)

    def _put(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._engine.network.model.get_parameter(name).detach().copy_(weight)

    @cached_property
    @torch.inference_mode(False)
    def _segments(self) -> list[tuple[Segment, list[Flow]]]:
        engine, run, found = self._engine, self._trainer.main_run, []
        segments, final = segments_of(run, *self._counts)
        self._trainer.models_trained += 1
        self._gap = replay_gap(engine.network.model, run, final)
        for segment in segments:
            size, flows = len(self.train_dataset) * len(segment.weights), []
            for layer, factored in zip(engine.layers, self._fit.factored, strict=True):
                parts = (segment.rates[name] for name in layer)
                rates = torch.cat([x.reshape(matrix_shape(x)) for x in parts], 1)
                flows.append(Flow(rates, factored, size, *segment.decay))
            self._fit.fit(flows, partial(self._visit, segment))
            found.append((segment, flows))
        return found
