"""A run as a few segments, each a gradient flow with a constant curvature."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch import Tensor, nn

from tdahub._progress import progress
from tdahub.gradients.caveats import caveat
from tdahub.gradients.curvature.bases import Eigenbasis
from tdahub.gradients.curvature.kronecker import KroneckerCurvature
from tdahub.gradients.factors import Matrices, dense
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


@torch.no_grad()
def replay_gap(model: nn.Module, run: FixedRun, final: Mapping[str, Tensor]) -> float:
    """Return how far the replay of `run` has ended from `model`, over the way that it came."""

    def distance(weights: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([(weights[name].to(w) - w).norm() for name, w in final.items()]).norm()

    return float(distance(dict(model.named_parameters())) / distance(run.start().weights))


def check_replay_gap(owner: str, gap: float) -> None:
    if gap > 0.1:
        caveat(
            f"{owner} explains a replay of training, which has ended away from the benchmark's "
            f"model by {gap:.0%} of the way that it came.",
            "Either the card's recipe did not train this model, or the run is so rough that "
            "rounding changes its course.",
        )


class Flow(KroneckerCurvature):
    """One layer in one segment, fitted on `size` gradients, in coordinates where the rate is 1."""

    def __init__(
        self,
        bases: list[Eigenbasis],
        eigenvalues: Tensor,
        rates: Tensor,
        size: int,
        coupled: float,
        decoupled: float,
    ) -> None:
        super().__init__(bases, eigenvalues)
        self._size, self._rates = size, rates
        self._scales = rates.new_ones(len(rates)), rates.new_ones(rates.shape[1])
        if bases:
            slow = rates.reciprocal()
            self._scales = slow.mean(1).rsqrt(), (slow.mean(0) / slow.mean()).rsqrt()
            self._rates, rates = rates.new_ones(()), slow.mean().reciprocal()
        self._decay = coupled * rates + decoupled

    def add_covariances(self, matrices: Matrices) -> None:
        super().add_covariances(self._scaled(matrices))

    def add_eigenvalues(self, matrices: Matrices) -> None:
        super().add_eigenvalues(self._scaled(matrices))

    def _scaled(self, matrices: Matrices) -> Matrices:
        left, right = self._scales
        if isinstance(matrices, Tensor):
            return matrices * torch.outer(left, right)
        return matrices.mapped(left.mul, right.mul) if self.bases else matrices

    def back(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Take the `queries`' gradients ``[Q, O, I]`` from the end of the segment to its start.

        Also return what the gradient of a training row is multiplied by, at each sampled step.
        """
        exponents = self.eigenvalues * self._rates / self._size + self._decay
        exponents.clamp_min_(torch.finfo(exponents.dtype).eps)
        scales = torch.outer(*self._scales)
        rotated = dense(self.rotate(queries * scales))
        gains = torch.expm1(-exponents) / -exponents * self._rates / self._size
        before = dense(self.rotate(rotated * (-exponents).exp(), back=True)).div_(scales)
        return before, dense(self.rotate(rotated.mul_(gains), back=True)).mul_(scales)
