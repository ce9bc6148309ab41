"""TracIn (Pruthi et al., 2020)."""

import math
from collections.abc import Iterator
from functools import cached_property
from numbers import Real

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.explainers.gradient_explainer import GradientExplainer
from tdahub.gradients.training_set import TrainingGradients


class TracIn(GradientExplainer):
    """The sum of `GradDot` over the checkpoints, each weighted by its learning rate.

    It takes `GradDot`'s arguments. With no checkpoints, the model is the only one, at rate 1.
    """

    def _trained_model(self) -> nn.Module:
        return self.model  # whose weights each checkpoint replaces

    def _scores(self, test_data: Inputs, targets: Tensor) -> Tensor:
        scores = self._new_scores(test_data, targets)
        for rate, training in self._steps():
            for rows, gradients, weights in self._queries(test_data, targets):
                training.add_scores(scores[rows], gradients, rate * weights)
                del gradients  # before the next block is made
        return scores

    def _diagonal(self) -> Tensor:
        terms = [rate * self._self_scores(training) for rate, training in self._steps()]
        return torch.stack(terms).sum(0)

    @cached_property
    def _history(self) -> list[TrainingGradients]:
        share = self._budget.bytes / 4 / len(self.checkpoints)
        history = [TrainingGradients(self._engine, share) for _ in self.checkpoints]
        self._training = history[0]
        self._held = sum(training.kept_bytes for training in history[1:])
        if len(history) > 1:
            self._expect_several_passes()
        return history

    def _steps(self) -> Iterator[tuple[float, TrainingGradients]]:
        """Load each checkpoint in turn, and yield its learning rate and training gradients."""
        if not self.checkpoints:
            yield 1.0, self._training
            return
        moved = False
        for checkpoint, training in zip(self.checkpoints, self._history, strict=True):
            rate = self._load(checkpoint)
            if not isinstance(rate, Real | Tensor) or not 0 <= float(rate) < math.inf:
                raise ExplainerError(
                    f"checkpoints_load_func must return the learning rate of {checkpoint}, "
                    f"which TracIn weights it by, but it returned {rate!r:.60}."
                )
            if rate:
                moved = True
                yield float(rate), training
        if not moved:
            raise ExplainerError(
                "Every checkpoint has learning rate 0, so TracIn would give only zeros. "
                "Save checkpoints from before the end of the schedule, or use GradDot."
            )
