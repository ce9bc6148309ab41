"""The rows that a retraining keeps: as a caller gives them, or as a build draws them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub._randomness import derive_seed, permutation
from tdahub.errors import ConfigError, suggest
from tdahub.training.retraining import Run

RUNS = ("fresh", "fixed")


def is_fixed(run: str) -> bool:
    if run not in RUNS:
        raise ConfigError(f"Unknown run {run!r}. {suggest(str(run), RUNS)}")
    return run == "fixed"


def checked_masks(keep: Any, rows: int) -> Tensor:
    """Return `keep` as bool ``[K, N]`` on the CPU, or say what is wrong with it."""
    try:
        masks = keep.cpu() if isinstance(keep, Tensor) else torch.from_numpy(np.array(keep))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"keep must be a bool tensor [K, N]: {error}") from None
    if masks.ndim != 2 or not len(masks) or masks.shape[1] != rows or masks.dtype != torch.bool:
        raise ConfigError(
            f"keep must be a bool tensor [K, N] = [K, {rows}], with a row for each retraining, not "
            f"{masks.dtype} of shape {list(masks.shape)}."
        )
    if len(empty := (~masks.any(1)).nonzero()):
        raise ConfigError(f"keep[{int(empty[0])}] keeps no training row. Keep at least one.")
    return masks


@dataclass(frozen=True)
class Subsets:
    """`count` random subsets of `size` in `rows` examples, each trained under `seeds` seeds.

    Subset ``m`` and its seeds follow from `seed`, `purpose` and ``m`` alone, so a larger `count`
    or more `seeds` only add to them. With a `main_seed`, each is a fixed run under that seed.
    """

    rows: int
    size: int
    count: int
    seeds: int
    seed: int
    purpose: str
    keep_weights: bool = False
    main_seed: int | None = None

    def mask(self, subset: int) -> Tensor:
        """Return the members ``[N]`` of a subset."""
        mask = torch.zeros(self.rows, dtype=torch.bool)
        mask[permutation(self.rows, self.seed, self.purpose, subset)[: self.size]] = True
        return mask

    def masks(self) -> Tensor:
        return torch.stack([self.mask(subset) for subset in range(self.count)])

    def runs(self, cache: Path | None = None, keep_logits: bool = False) -> list[Run]:
        """Return the run of each subset under the first seed, then under the second, and so on."""
        masks, fixed = list(map(self.mask, range(self.count))), self.main_seed is not None
        return [
            Run(
                mask,
                self._seed(subset, repeat),
                fixed,
                place=subset,
                cache=cache,
                keep_logits=keep_logits,
                keep_weights=self.keep_weights,
                name=f"{self.purpose} {subset} under seed index {repeat}",
            )
            for repeat in range(self.seeds)
            for subset, mask in enumerate(masks)
        ]

    def _seed(self, subset: int, repeat: int) -> int:
        if self.main_seed is not None:
            return self.main_seed
        return derive_seed(self.seed, self.purpose, subset, repeat)


@dataclass(frozen=True, kw_only=True)
class LeftOut(Subsets):
    """Subset ``m`` has every row but ``left_out[m]``."""

    left_out: tuple[int, ...]

    def mask(self, subset: int) -> Tensor:
        return torch.arange(self.rows) != self.left_out[subset]
