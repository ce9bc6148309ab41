"""A run as a few segments, each a gradient flow with a constant curvature."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch import Tensor

from tdahub._progress import progress
from tdahub.gradients.blocks import dense
from tdahub.gradients.curvature.kronecker import KroneckerCurvature
from tdahub.training.devices import repeatable
from tdahub.training.fixed_run import FixedRun
from tdahub.training.updates import divisor


@dataclass(frozen=True)
class Segment:
    """Some steps of a run.

    Attributes
    ----------
    weights : list of dict
        After each of the sampled steps.
    rates : dict
        How far a constant gradient of 1 would move each weight in all these steps.
    decay : (float, float)
        The weight decay that is added to the gradient, and the sum of that which is not.
    """

    weights: list[Mapping[str, Tensor]]
    rates: Mapping[str, Tensor]
    decay: tuple[float, float]


def segments_of(
    run: FixedRun, segments: int, samples: int
) -> tuple[list[Segment], Mapping[str, Tensor]]:
    """Replay `run`, and return those of its segments in which it moves, and its final weights."""
    state, batches, found = run.start(), run.batches(), []
    ones = torch.ones(len(run.data), device=run.device)
    decay = run.recipe.options("optimizer")["weight_decay"]
    edges = [run.steps * index // segments for index in range(segments + 1)]
    with repeatable(run.device), progress("Replaying", run.steps) as advance:
        for start, end in pairwise(edges):
            # The middles of equal parts.
            sampled = {start + (end - start) * (2 * n + 1) // (2 * samples) for n in range(samples)}
            divisors = {name: torch.zeros_like(weight) for name, weight in state.weights.items()}
            weights, time = [], 0.0
            for batch in islice(batches, end - start):
                state, time = run.step(state, batch, ones), time + batch.lr
                for name, total in divisors.items():
                    moments, updates = state.moments[name], state.updates[name]
                    total += batch.lr * divisor(moments, updates, batch.settings)
                if batch.number in sampled:
                    weights.append(state.weights)
                advance(1)
            # The divisor is averaged, and not its inverse, which is huge until a gradient comes.
            rates = {name: time**2 / total for name, total in divisors.items()}
            decays = (0.0, time * decay) if run.recipe.optimizer == "adamw" else (decay, 0.0)
            if time:
                found.append(Segment(weights, rates, decays))
    return found, state.weights


class Flow(KroneckerCurvature):
    """One layer in one segment, fitted on `size` gradients, in coordinates where the rate is 1."""

    def __init__(
        self, rates: Tensor, factored: bool, size: int, coupled: float, decoupled: float
    ) -> None:
        super().__init__((len(rates), rates.shape[1]), factored, rates)
        self._size, self._rates, self._scales = size, rates, []
        if factored:
            slow = rates.reciprocal()
            self._scales = [slow.mean(1).rsqrt(), (slow.mean(0) / slow.mean()).rsqrt()]
            self._rates, rates = rates.new_ones(()), slow.mean().reciprocal()
        self._decay = coupled * rates + decoupled

    def diagonalise(self) -> None:
        for matrix, scale in zip(self._covariances, self._scales, strict=True):
            matrix.mul_(scale).mul_(scale[:, None])
        super().diagonalise()
        self._bases = [x * s[:, None] for x, s in zip(self._bases, self._scales, strict=True)]

    def back(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Take the `queries`' gradients ``[Q, O, I]`` from the end of the segment to its start.

        Also return what the gradient of a training row is multiplied by, at each sampled step.
        """
        exponents = self.eigenvalues * self._rates / self._size + self._decay
        exponents.clamp_min_(torch.finfo(exponents.dtype).eps)
        rotated = dense(self._rotate(queries))
        gains = torch.expm1(-exponents) / -exponents * self._rates / self._size
        before = dense(self._rotate(rotated * (-exponents).exp(), back=True))
        if self._scales:
            before /= torch.outer(*self._scales).square()
        return before, dense(self._rotate(rotated.mul_(gains), back=True))
