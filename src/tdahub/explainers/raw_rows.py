"""Training rows as the trivial scores read them: pixels, a table's columns, or bags of tokens."""

from collections.abc import Iterator
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.data.batches import Inputs, take
from tdahub.data.examples import are_classes
from tdahub.data.text.padding import IGNORE
from tdahub.errors import ExplainerError
from tdahub.gradients.text_rows import are_answers, is_text, real_tokens
from tdahub.objectives.resolving import ObjectiveLike, resolve_objective

GROUP_ROWS = 2048
_GROUP_VALUES = 2**25  # so that a group of large images has fewer rows
_VOCABULARY = 2**19  # Higher ids share a column with lower ones.
_LEVELS = 16


class RawRows:
    """A data set in random groups of equal size, of which only one is in memory at a time.

    What compares rows with each other does so within a group, so its time is linear in the rows.

    Attributes
    ----------
    groups : list of Tensor
        The rows of each.
    has_classes, has_numbers : bool
        What the targets are. Both are false for tokens, and where all rows have one target.
    """

    def __init__(self, rows: Any, objective: ObjectiveLike | None) -> None:
        self._rows = rows
        inputs, targets = take(rows, torch.tensor([0]))
        kind = resolve_objective(objective).labels if objective is not None else "any"
        self._has_answers = is_text(inputs) and are_answers(targets) and kind != "sets"
        self._is_bag = is_text(inputs) or getattr(inputs, "dtype", None) == torch.int64
        width = 1 if self._is_bag else _values(inputs).shape[1]
        self.group_size = max(2, min(GROUP_ROWS, _GROUP_VALUES // width))
        parts = permutation(len(rows), 0, "groups").tensor_split(ceil(len(rows) / self.group_size))
        self.groups = [part.sort().values for part in parts]
        self.has_classes = self.has_numbers = False
        if not self._has_answers:
            labels = torch.cat([targets for _, _, targets in self])
            is_varied = bool((labels != labels[0]).any())
            are_numbers = kind == "numbers" or not (kind == "classes" or are_classes(labels))
            self.has_numbers = is_varied and are_numbers
            self.has_classes = is_varied and not are_numbers
            self._classes, self._mean = labels.unique(), _values(labels).mean(0)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[Tensor, Inputs, Tensor]]:
        """Yield each group's rows, inputs and targets."""
        for rows in self.groups:
            yield rows, *take(self._rows, rows)

    def require_labels(self) -> None:
        if not (self.has_classes or self.has_numbers):
            raise ExplainerError("This score reads classes or numbers, and these rows have none.")

    def labels(self, targets: Tensor) -> Tensor:
        """Return ``[B, C]``: classes one-hot, and numbers less their mean."""
        self.require_labels()
        if self.has_classes:
            return (_values(targets) == self._classes).double()
        return _values(targets) - self._mean

    def sides(self, targets: Tensor) -> Tensor:
        """Return one-hot ``[B, C]``: the class, or the side of the mean that a number is on."""
        labels = self.labels(targets)
        if self.has_classes:
            return labels
        is_high = labels.sum(1) > 0
        return torch.stack([~is_high, is_high], 1).double()

    def marks(self, inputs: Any, targets: Tensor) -> sparse.csr_array:
        """Return 0 or 1 ``[B, D]``: a row's tokens, or the level that each of its values is at."""
        if self._is_bag:
            return self._bags(inputs, targets)
        low, span = self._ranges
        levels = ((_values(inputs) - low) / span * _LEVELS).round().clamp(0, _LEVELS).long()
        columns = levels + torch.arange(len(low)) * (_LEVELS + 1)
        return _ones(columns, columns >= 0, len(low) * (_LEVELS + 1))

    @cached_property
    def counts(self) -> np.ndarray:
        """``[D]``: how many training rows have each mark."""
        counts: Any = sum(self.marks(inputs, targets).sum(0) for _, inputs, targets in self)
        return np.asarray(counts)

    @cached_property
    def rarity(self) -> np.ndarray:
        """``[D]``: each mark's inverse document frequency."""
        return np.asarray(np.log((len(self) + 1) / (self.counts + 1)))

    def points(self, inputs: Any, targets: Tensor) -> Any:
        """Return ``[B, D]`` for `squared_distances`: the values, or unit bags by rarity."""
        if not self._is_bag:
            return _values(inputs).numpy()
        bags = self._bags(inputs, targets)
        bags.data = self.rarity[bags.indices]
        return sparse.diags_array(1 / np.sqrt((bags * bags).sum(1)).clip(1e-30)) @ bags

    def _bags(self, inputs: Any, targets: Tensor) -> sparse.csr_array:
        """An answer's tokens count once more, in columns of their own."""
        text = inputs if is_text(inputs) else {"input_ids": inputs}
        ids = text["input_ids"][..., None].flatten(1).cpu() % _VOCABULARY
        real = real_tokens(text)[..., None].flatten(1).cpu()
        if self._has_answers:
            ids = torch.cat([ids, targets.cpu() % _VOCABULARY + _VOCABULARY], 1)
            real = torch.cat([real, targets.cpu() != IGNORE], 1)
        return _ones(ids, real, 2 * _VOCABULARY)

    @cached_property
    def _ranges(self) -> tuple[Tensor, Tensor]:
        """The lowest of each value in the training rows, and the distance to its highest."""
        ends = torch.cat([torch.stack(_values(inputs).aminmax(dim=0)) for _, inputs, _ in self])
        low, high = ends.aminmax(dim=0)
        return low, (high - low).clamp(min=1e-30)


def squared_distances(a: Any, b: Any) -> Tensor:
    """Return ``[A, B]``, for two results of `RawRows.points`."""
    products = (a @ b.T).toarray() if sparse.issparse(a) else a @ b.T
    return torch.from_numpy((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * products).clamp_(min=0)


def _values(inputs: Any) -> Tensor:
    fields = [inputs] if isinstance(inputs, Tensor) else [inputs[key] for key in sorted(inputs)]
    return torch.cat([field.detach().cpu()[..., None].flatten(1).double() for field in fields], 1)


def _ones(columns: Tensor, real: Tensor, width: int) -> sparse.csr_array:
    """Return ``[B, width]``, with a 1 in each of the `real` ones among `columns` ``[B, T]``."""
    places = real.nonzero()[:, 0].numpy(), columns[real].numpy()
    found = sparse.csr_array((np.ones(len(places[0])), places), (len(columns), width))
    found.data[:] = 1  # A repeat was added up.
    return found
