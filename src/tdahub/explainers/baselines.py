"""What a method has to beat: chance, the labels alone, and scores that ignore the query."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tdahub._randomness import derive_seed
from tdahub.data.batches import Inputs, batches, take
from tdahub.data.containers import Collate
from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.gradients.text_rows import is_text, unpadded
from tdahub.objectives.resolving import ObjectiveLike, resolve_objective
from tdahub.store.tensors import hash_tensors

_COMPARES = "SameLabel compares class labels [B]"


class Random(Explainer):
    """Uniform noise. A query's row depends on `seed` and its own input and target alone.

    Padding is no part of a text.
    """

    inapplicable_checks: ClassVar = {"sign": "noise has no sign"}

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        seed: int = 0,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        self.seed = seed
        if collate_fn:
            self._read_rows(collate_fn)

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        scores = torch.empty(len(targets), len(self.train_dataset))
        for row, stream in zip(scores, self._streams(test_data, targets), strict=True):
            row.copy_(torch.from_numpy(_uniform(stream, len(row))))
        return scores

    def self_influence(self, batch_size: int = 32) -> Tensor:
        rows = self._read_rows()
        streams = (s for batch in batches(rows, 1024) for s in self._streams(*batch))
        return torch.tensor([_uniform(s.advance(i), 1).item() for i, s in enumerate(streams)])

    def _streams(self, inputs: Inputs, targets: Tensor) -> Iterator[np.random.PCG64]:
        for row in _contents(self.model, inputs, torch.as_tensor(targets)):
            content = hash_tensors(row)
            yield np.random.PCG64([derive_seed(self.seed, "random"), int(content, 16)])


def _contents(model: Any, inputs: Any, targets: Tensor) -> Iterator[dict[str, Tensor]]:
    """Yield each row's fields, without padding."""
    if is_text(inputs):
        for text, target in unpadded(model, inputs, targets):
            ids = text["input_ids"].long()
            yield text | {"input_ids": ids, "attention_mask": ids * 0 + 1, "target": target.long()}
        return
    fields = {"input": inputs} if isinstance(inputs, Tensor) else dict(inputs)
    for row, target in enumerate(targets.long()):
        yield {name: x[row] for name, x in fields.items()} | {"target": target}


def _uniform(stream: np.random.PCG64, count: int) -> np.ndarray:
    # NumPy promises fixed raw bits, but not fixed distributions.
    return (stream.random_raw(count) >> 40).astype(np.float32) / 2**24


class SameLabel(Explainer):
    """1 where the example's label is the query's target, else 0. It never runs the model."""

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        objective: ObjectiveLike | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        if objective is not None and resolve_objective(objective).labels == "numbers":
            raise ExplainerError(f"{_COMPARES}, and this objective's targets are numbers.")
        self._rows = self._read_rows(collate_fn)
        if len(self.train_dataset):
            _classes(take(self._rows, torch.tensor([0]))[1])

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        return (_classes(targets)[:, None] == self._labels).float()

    def self_influence(self, batch_size: int = 32) -> Tensor:
        return torch.ones(len(self.train_dataset))

    @cached_property
    def _labels(self) -> Tensor:
        return torch.cat([_classes(labels) for _, labels in batches(self._rows, 1024)])


def within(same: SameLabel, scores: Tensor, targets: Tensor | None) -> Tensor:
    """Return `scores` ``[B, N]`` made positive in the target's label, and 0 elsewhere."""
    if targets is None:
        raise ExplainerError("within_label=True needs the queries' targets.")
    shifted = scores.double() - scores.amin(1, keepdim=True)
    lift = shifted.amax(1, keepdim=True).clamp(min=1e-30) / 1000
    return (shifted + lift) * (_classes(targets)[:, None] == same._labels)


class QueryBlind(Explainer):
    """Each training row's own margin or loss, whatever the query. Only a benchmark makes it.

    Parameters
    ----------
    by : {"loss", "margin"}
        The margin is the benchmark's measurement, under the row's own label.
    sign : {1, -1}
    within_label : bool
        Put the rows of the target's label first.
    row_fit : callable
        Returns both ``[N]`` by name. A benchmark computes them once for a whole table.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        *,
        row_fit: Callable[[], Mapping[str, Tensor]],
        by: str = "loss",
        sign: int = 1,
        within_label: bool = False,
        objective: ObjectiveLike | None = None,
    ) -> None:
        super().__init__(model, train_dataset)
        self._same = (
            SameLabel(model, self.train_dataset, objective=objective) if within_label else None
        )
        if by not in (fit := row_fit()):
            raise ExplainerError(f"Unknown by={by!r}. {suggest(str(by), fit)}")
        if sign not in (1, -1):
            raise ExplainerError(f"sign must be 1 or -1, not {sign!r}.")
        self._scores = sign * fit[by]

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        scores = self._scores.expand(len(targets), -1)
        return within(self._same, scores, targets) if self._same else scores

    def self_influence(self, batch_size: int = 32) -> Tensor:
        return self._scores


def _classes(targets: Tensor) -> Tensor:
    classes = torch.as_tensor(targets).cpu()
    if classes.shape[1:] not in ((), (1,)) or (
        classes.is_floating_point() and classes.frac().any()
    ):
        raise ExplainerError(
            f"{_COMPARES}, and these targets are {list(classes.shape)} of {classes.dtype}. "
            "For generation, which has no classes, use BM25; for numbers, InputSimilarity."
        )
    return classes.flatten()
