"""Output gradients whose per-row gradients have outer products that sum to a curvature."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.errors import ExplainerError, suggest
from tdahub.gradients.derivatives import Derivatives
from tdahub.gradients.passes import ForwardPass

_KINDS = ("sampled", "exact", "empirical")
_MOST_CLASSES = 2**14  # up to which all rows' random signs are drawn at once
# Backward passes a batch. A real vocabulary would need millions.
_MOST_PASSES = 10_000


class Directions:
    """The Gauss-Newton matrix from one random direction or from all, or the empirical Fisher.

    Attributes
    ----------
    count, row_bytes : int
        The most directions that a batch has, and their size for one row.
    """

    def __init__(self, derivatives: Derivatives, kind: str, seed: int = 0) -> None:
        if kind not in _KINDS:
            raise ExplainerError(f"Unknown curvature {kind!r}. {suggest(kind, _KINDS)}")
        self._derivatives, self._network = derivatives, derivatives.network
        self._kind, self._seed = kind, seed
        self.count = derivatives.n_hessian_factors if kind == "exact" else 1
        self.row_bytes = self.count * derivatives.width * self._network.dtype.itemsize
        if self._network.by_token and self.count > _MOST_PASSES:
            raise ExplainerError(
                f"For {derivatives.objective.name}, an exact curvature takes {self.count:,} "
                f"backward passes a batch, {derivatives.width - 1:,} for each predicted token, and "
                f"the limit is {_MOST_PASSES:,}. Use EKFAC with curvature='sampled' or "
                "'empirical', or Influence with solver='cg'."
            )

    def __call__(self, rows: Tensor, run: ForwardPass, labels: Tensor) -> Iterator[Tensor]:
        logits, derivatives = run.logits, self._derivatives
        if self._kind == "sampled":
            yield derivatives.random_hessian_factor(logits, labels, self._signs(rows, run))
        elif self._kind == "exact":
            yield from (factor for factor, _ in derivatives.hessian_factors(logits, labels))
        else:
            direction, lengths = derivatives.loss(logits, labels)
            yield direction if self._network.by_token else direction * lengths[:, None]

    def _signs(self, rows: Tensor, run: ForwardPass) -> Tensor:
        """Return a random sign for each logit, which no other row of the batch has a say in."""
        logits, width = run.logits, self._derivatives.width
        if not self._network.by_token and width <= _MOST_CLASSES:
            return self._class_bits[rows].to(logits).mul_(2).sub_(1)
        # A vocabulary needs so many that they are drawn eight at a time.
        codes = [
            torch.randint(
                256, (size, -(-width // 8)), generator=generator(self._seed, "ekfac", row)
            )
            for row, size in zip(rows.tolist(), self._network.outputs(run.inputs), strict=True)
        ]
        signs = (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2 - 1
        found = torch.nn.functional.embedding(torch.cat(codes).to(logits.device), signs.to(logits))
        return found.flatten(1)[:, :width]

    @cached_property
    def _class_bits(self) -> Tensor:
        shape = (len(self._network.rows), self._derivatives.width)
        return torch.randint(2, shape, dtype=torch.int8, generator=generator(self._seed, "ekfac"))
