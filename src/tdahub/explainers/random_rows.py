"""Noticing a data set that gives other examples each time it is read."""

import warnings
from typing import Any

import torch

from tdahub._randomness import seeded
from tdahub.data.batches import take

_ROWS = 32  # enough to show a transform that changes one example in ten


def warn_if_random(dataset: Any) -> None:
    rows, readings = torch.arange(len(dataset))[:: len(dataset) // _ROWS + 1], []
    for seed in (0, 1) if len(rows) else ():
        with seeded(seed):
            readings.append(take(dataset, rows))
    try:
        torch.testing.assert_close(readings[:1], readings[1:], rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        warnings.warn(
            "train_dataset gives other values each time it is read, so the attributions are of one "
            "random draw and will not repeat. Turn off its random augmentation or masking.",
            stacklevel=2,
        )
