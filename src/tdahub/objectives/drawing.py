"""Objectives that run the model themselves, on random draws."""

import copy
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective, widened

_SEED_BITS = 32
# The values that all draws of one call of the model have, unless a single row's have more.
_VALUES = {"cpu": 2**18, "cuda": 2**22}


class Drawing(FullObjective):
    """It trains on one new draw a step, and measures the mean over a row's fixed `draws`.

    `forward` gives each of a row's measurements, and then its loss.
    """

    summarises = True

    def forward(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
        rows = self.rows_in(inputs)
        if model.training:  # A fixed run replays this generator, as it does for dropout.
            seeds = torch.randint(2**_SEED_BITS, (len(rows),), device=rows.device)
            return self._summary(*self.run(model, rows, targets, seeds, 1))
        size = max(1, _VALUES.get(rows.device.type, 0) // (self.draws * rows[0].numel()))
        parts = zip(rows.split(size), targets.split(size), row_seeds(rows).split(size), strict=True)
        return torch.cat([self._summary(*self.run(model, *part, self.draws)) for part in parts])

    def _summary(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = widened(outputs)
        measured = [self.measured(outputs, targets, name) for name in self.measurements]
        return torch.stack([*measured, self.loss(outputs, targets)], 1)

    def rows_in(self, inputs: Inputs) -> Tensor:
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.ndim > 1):
            raise ConfigError(
                f"The objective {self.name} needs each row as one tensor of floats, such as an "
                "image that is scaled as in training."
            )
        return inputs

    def drawn_targets(
        self, model: nn.Module, inputs: Tensor, targets: Tensor, seeds: Tensor
    ) -> Tensor:
        """Return the targets that `run` gives."""
        return self.run(model, inputs, targets, seeds, self.draws)[1]

    def with_draws(self, draws: int) -> Self:
        other = copy.copy(self)
        other.draws, other.args = draws, {**self.args, "draws": draws}
        return other

    def row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, -1]

    def quality(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return {"loss": self.row_losses(outputs, targets).double().mean().item()}


def row_seeds(rows: Tensor) -> Tensor:
    """Return ``[B]``: a seed that follows from each row's values alone.

    Its bits are the signs of random sums. Unlike a hash of the bytes, they outlast the rounding
    by which another processor's resized image differs.
    """
    sums = rows.detach().flatten(1).cpu().double() @ _directions(rows.shape[1:].numel())
    return ((sums > 0) * 2 ** torch.arange(_SEED_BITS)).sum(1).to(rows.device)


@cache
def _directions(size: int) -> Tensor:
    # NumPy promises fixed raw bits, but not fixed distributions.
    return torch.from_numpy(np.random.PCG64(0).random_raw((size, _SEED_BITS)) / 2.0**64 - 0.5)
