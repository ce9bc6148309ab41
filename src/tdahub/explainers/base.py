"""The contract between a benchmark and an attribution method."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches
from tdahub.data.containers import Collate, indexed
from tdahub.data.given import Reader, given_batch, readable
from tdahub.errors import ExplainerError
from tdahub.explainers.gallery import MAX_SHOWN, Gallery, Viewer
from tdahub.gradients.budget import count
from tdahub.gradients.network import even_spans, rows_of
from tdahub.metrics.blocks import as_float, check_shape
from tdahub.training.checkpoint_files import (
    Checkpoints,
    LoadCheckpoint,
    checkpoint_paths,
    learning_rates,
    load_weights,
    trained_model,
)

_Explain = TypeVar("_Explain", bound=Callable[..., Any])
_MOST_SCORES = 2**28  # that `top` holds at once


class Explainer(ABC):
    """An attribution method. Any class of this shape is one; subclassing is optional.

    A positive attribution means that training on the example raises the measurement.

    Parameters
    ----------
    model : nn.Module
        The trained model.
    train_dataset : Dataset
        Its ``N`` training examples, as ``(input, label)`` pairs. The built-in explainers also take
        rows with named columns, a data frame, ``(X, y)``, a `DataLoader` or a stream.
    checkpoints : list of paths, optional
        Weights saved during training, oldest first: safetensors or `torch.save` files, or folders
        of a `Trainer` or an adapter. The last is the trained model.
    checkpoints_load_func : callable, optional
        ``f(model, path)`` loads a checkpoint in place and returns its learning rate.

    Attributes
    ----------
    query_block_size : int or None
        How many queries a benchmark should pass to each `explain` call, whatever its own batch
        size. Set it where every call passes over the training set.
    grid : dict of lists, or list of dicts
        A class attribute: the arguments that tuning tries, in at most 12 combinations.
    stored_bytes : int, optional
        The size of what it keeps on disk. A benchmark reads it after a run, for its tables.
    has_token_scores : bool
        Whether it has `explain_tokens`.
    """

    query_block_size: int | None = None
    grid: ClassVar[Any] = None
    has_token_scores: bool = False

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
    ) -> None:
        self.model = model
        self.train_dataset = indexed(train_dataset, "train_dataset")
        self.checkpoints = checkpoint_paths(checkpoints)
        self.checkpoints_load_func = checkpoints_load_func

    @abstractmethod
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        """Return the attributions ``[B, N]`` of ``B`` queries: `test_data` with their `targets`."""

    def self_influence(self, batch_size: int = 32) -> Tensor:
        """Return ``[N]``: each training example's attribution to itself, under its own label.

        `batch_size` rows are explained at once, unless the method chooses that itself.
        """
        return diagonal(self.explain, self._read_rows(), self.query_block_size or batch_size)

    def top(self, test_data: Any, targets: Any, k: int = 100) -> tuple[Tensor, Tensor]:
        """Return each query's `k` highest attributions and their training rows, both ``[B, k]``.

        `test_data` and `targets` are as in `explain`.
        """
        test_data, targets = given_batch(test_data, targets, self._row_reader)
        size, found = len(self.train_dataset), []
        step = min(self.query_block_size or 1024, max(1, _MOST_SCORES // size))
        for rows in even_spans(len(targets), step) or [slice(0)]:
            scores = as_float(self.explain(rows_of(test_data, rows), targets[rows]))
            check_shape(scores.shape, [len(targets[rows]), size])
            found.append(scores.topk(min(count("k", k), size)))
        return torch.cat([x.values for x in found]), torch.cat([x.indices for x in found])

    def explain_tokens(self, test_data: Any, targets: Any, rows: Any = None) -> Tensor:
        """Return ``[B, R, T]``: each loss term's share of the attributions to ``R`` training rows.

        Entry ``t`` is of the row's target ``t``, once padding is on the right. The shares add up to
        what `explain` gives. By default the `rows` are all of them. `test_data` and `targets` are
        as in `explain`.
        """
        raise ExplainerError(
            f"{type(self).__name__} has no scores by token. Use a method that is linear in a row's "
            "gradient, such as EKFAC or TrackStar."
        )

    def show(
        self,
        test_data: Any,
        targets: Any,
        k: int = 5,
        *,
        tokenizer: Any = None,
        class_names: Sequence[str] | None = None,
    ) -> Gallery:
        """Explain some queries, and put each beside its `k` highest and lowest training rows.

        A notebook draws the result. With a `tokenizer` it shows text in place of token ids, and
        colours a language model's tokens by `explain_tokens`, if the method has that. `class_names`
        stand for the labels' numbers. `test_data` and `targets` are as in `explain`.
        """
        by_token = self.explain_tokens if self.has_token_scores and tokenizer is not None else None
        viewer = Viewer(self._read_rows(), tokenizer, class_names, by_token)
        queries = given_batch(test_data, targets, self._row_reader)
        if targets is None or not 0 < 2 * count("k", k) * len(queries[1]) <= MAX_SHOWN:
            raise ExplainerError(
                f"show needs queries with their targets, and draws at most {MAX_SHOWN:,} examples. "
                "Pass a few queries, or call explain."
            )
        scores = as_float(self.explain(*queries))
        check_shape(scores.shape, [len(queries[1]), len(self.train_dataset)])
        with warnings.catch_warnings(action="ignore"):  # The constructor has given them.
            given = vars(self)  # A subclass may have skipped this class's constructor.
            checkpoints, load = given.get("checkpoints", []), given.get("checkpoints_load_func")
            model = trained_model(given.get("model", nn.Module()), checkpoints, load)
        return viewer.gallery(type(self).__name__, queries, scores, k, model)

    @cached_property
    def _row_reader(self) -> Reader:
        return Reader(getattr(self, "model", None))

    def _read_rows(self, collate_fn: Collate | None = None) -> Any:
        """Return the training data as `take` reads it. Later calls need no `collate_fn`."""
        if "_given_rows" not in vars(self):
            self._given_rows = readable(self.train_dataset, self._row_reader, collate_fn)
        return self._given_rows

    def _trained_model(self) -> nn.Module:
        return trained_model(self.model, self.checkpoints, self.checkpoints_load_func)

    def _read_checkpoint(self, model: nn.Module, checkpoint: Any) -> float:
        """Load a checkpoint into `model`, and return its learning rate."""
        if self.checkpoints_load_func:
            return self.checkpoints_load_func(model, checkpoint)
        load_weights(model, checkpoint)
        return self._checkpoint_rates.get(checkpoint, 1.0)

    @cached_property
    def _checkpoint_rates(self) -> dict[Any, float]:
        return dict(zip(self.checkpoints, learning_rates(self.checkpoints), strict=True))


def reads_queries(explain: _Explain) -> _Explain:
    """Let an `explain` method take queries in the forms that the training data may have."""

    @wraps(explain)
    def reading(
        self: Explainer, test_data: Any, targets: Any = None, *more: Any, **named: Any
    ) -> Any:
        return explain(self, *given_batch(test_data, targets, self._row_reader), *more, **named)

    return cast(_Explain, reading)


def diagonal(explain: Callable[[Inputs, Tensor], Tensor], dataset: Any, size: int) -> Tensor:
    """Return ``[N]``, by explaining all of `dataset`, `size` examples at a time."""
    parts, start = [], 0
    for inputs, labels in batches(dataset, size):
        block = explain(inputs, labels)
        block = block if isinstance(block, Tensor) else as_float(block)
        check_shape(block.shape, [len(labels), len(dataset)])
        # A view of the diagonal would keep every block, and so all of N×N, alive.
        parts.append(block.diagonal(start).clone())
        del block
        start += len(labels)
    return torch.cat(parts)


def row_indices(rows: Any, size: int) -> Tensor:
    """Return the training rows that a user named, ``[R]``, or all `size` of them for None."""
    found = torch.arange(size) if rows is None else torch.as_tensor(rows).cpu()
    is_whole = not (found.is_floating_point() or found.dtype == torch.bool)
    if found.ndim != 1 or not len(found) or not is_whole or found.min() < 0 or found.max() >= size:
        raise ExplainerError(f"rows must be a list of training rows from 0 to {size - 1}.")
    return found.long()
