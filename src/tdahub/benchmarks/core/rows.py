"""A benchmark's rows, with its task's changes in place, and the queries that a run draws."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tdahub.data.batches import Inputs, to_device
from tdahub.data.examples import Examples
from tdahub.data.text.padding import trimmed
from tdahub.errors import ConfigError, MetricError, suggest

Tensors = Mapping[str, Tensor]
SPLITS = ("test", "tune")
GENERATED = "generated_queries"  # the key in a truth of images that the main model made


@dataclass(frozen=True)
class TaskData:
    """The data sets of a benchmark.

    `pool` holds every possible query: `eval`, then the card's ``tune_dataset`` if it has one.
    `held_out` is the evaluation data as the model's quality is measured on it, with nothing
    planted. `classes` are the labels as read, for ``"train"`` and ``"pool"``.
    """

    train: Examples
    eval: Examples
    pool: Examples
    held_out: Examples
    val: Examples | None
    classes: Tensors

    def with_generated(self, images: Tensor) -> "TaskData":
        """Return the data with `images` as its pool. They have no class, and the label −1."""
        pool = Examples(images, torch.full((len(images),), -1))
        evaluation = pool.subset(torch.arange(len(self.eval))).planted([])
        classes = {**self.classes, "pool": pool.labels}
        return replace(self, eval=evaluation, pool=pool, classes=classes)


def share(flags: Tensor) -> float:
    """Return the share of `flags` that are true."""
    return int(flags.sum()) / max(len(flags), 1)


@dataclass(frozen=True)
class Draw:
    """Which queries a run gets: the first `max_eval_n` of `split`, shuffled by `eval_seed`."""

    max_eval_n: int | None = 1000
    eval_seed: int = 42
    split: str = "test"

    def __post_init__(self) -> None:
        most = self.max_eval_n
        if self.split not in SPLITS:
            raise ConfigError(f"Unknown split {self.split!r}. {suggest(self.split, SPLITS)}")
        if not isinstance(self.eval_seed, Integral):
            raise ConfigError(f"eval_seed must be a whole number, not {self.eval_seed!r}.")
        if not isinstance(most, Integral | None):
            raise ConfigError(f"max_eval_n must be a whole number or None, not {most!r}.")
        if most is not None and most < 1:
            raise MetricError(f"max_eval_n={most} leaves no queries to score. Ask for 1 or more.")
        # NumPy's integers would not go into JSON.
        object.__setattr__(self, "max_eval_n", most and int(most))
        object.__setattr__(self, "eval_seed", int(self.eval_seed))


@dataclass(frozen=True, eq=False)
class Queries:
    """The evaluation examples of one run. Index with a slice or a tensor to get some of them.

    Attributes
    ----------
    ids : Tensor
        ``[Q]`` rows of the evaluation data; a card's ``tune_dataset`` is numbered after it.
    inputs : Tensor or dict
        ``[Q, ...]``, ready for the model. Text is a dict of ``[Q, T]``, padded on the right.
    targets : Tensor
        ``[Q]`` classes whose measurement is attributed; for generation ``[Q, T]`` tokens, with
        −100 outside the answer.
    labels : Tensor
        ``[Q]`` labels in the data, which differ from the targets where those are predictions.
    max_eval_n, eval_seed, split
        How they were drawn, as in `Benchmark.queries`.
    """

    ids: Tensor
    inputs: Any = field(repr=False)
    targets: Tensor
    labels: Tensor
    draw: Draw

    @property
    def max_eval_n(self) -> int | None:
        return self.draw.max_eval_n

    @property
    def eval_seed(self) -> int:
        return self.draw.eval_seed

    @property
    def split(self) -> str:
        return self.draw.split

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Tensor) -> "Queries":
        inputs, targets = self.inputs, self.targets[rows]
        if isinstance(inputs, Tensor):
            inputs = inputs[rows]
        else:
            inputs, targets = trimmed({k: v[rows] for k, v in inputs.items()}, targets)
        return replace(
            self, ids=self.ids[rows], inputs=inputs, targets=targets, labels=self.labels[rows]
        )

    def copied_to(self, device: torch.device) -> tuple[Inputs, Tensor]:
        """Return the inputs and targets as copies that an explainer may change."""
        return to_device(self.inputs, device, copy=True), self.targets.to(device, copy=True)

    def tensors(self) -> dict[str, Tensor]:
        inputs = {"inputs": self.inputs} if isinstance(self.inputs, Tensor) else self.inputs
        return {"ids": self.ids, **inputs, "targets": self.targets}
