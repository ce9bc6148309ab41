"""Attributions from tensors, arrays or pandas frames, as checked blocks of rows."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdahub._progress import notice
from tdahub.errors import MetricError

_BLOCK_VALUES = 2**21
_BLOCK_ROWS = 256


def row_blocks(n_queries: int, n_train: int, *, wide: bool = False) -> list[slice]:
    """Return the runs of queries that are scored together; `wide` ones suit a matrix product."""
    values = _BLOCK_VALUES * (4 if wide else 1)
    rows = max(1, min(_BLOCK_ROWS, values // max(1, n_train)))
    return [slice(start, min(start + rows, n_queries)) for start in range(0, n_queries, rows)]


def rows_in(value: Any, run: slice) -> Any:
    """Return some queries' part of a truth or of inputs, which may be a dict of tensors."""
    if isinstance(value, Mapping):
        return {name: part[run] for name, part in value.items()}
    return None if value is None else value[run]


def as_matrix(attributions: Any) -> Tensor | np.ndarray:
    """Return something with a shape and rows, without copying a tensor or an array."""
    if isinstance(attributions, Tensor):
        return attributions.detach().to_dense()
    if np.ma.is_masked(attributions):
        raise MetricError("The attributions have masked entries. Fill them with numbers.")
    try:
        if is_frame(attributions):
            return in_training_order(attributions)
        if isinstance(attributions, list | tuple) and any(map(torch.is_tensor, attributions)):
            return torch.stack([torch.as_tensor(row).detach().cpu() for row in attributions])
        return np.asarray(attributions)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MetricError(f"The attributions are not a matrix of numbers: {error}") from error


def as_float(values: Any) -> Tensor:
    """Return float32 or float64 on the CPU, whichever keeps distinct values distinct."""
    values = as_matrix(values)
    if isinstance(values, Tensor) and not values.is_complex():
        narrow = values.is_floating_point() and values.element_size() <= 4
        return values.cpu().to(torch.float32 if narrow else torch.float64)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        narrow = values.dtype.kind == "f" and values.itemsize <= 4
        return torch.from_numpy(
            np.require(values, np.float32 if narrow else np.float64, ["C", "W"])
        )
    raise MetricError(f"Attributions must be real numbers, not {values.dtype}.")


def as_vector(values: Any) -> Tensor:
    """Return self-influence as floats ``[N]``, if it is a vector, a row or a column."""
    if is_labelled_column(values):
        values = (values if is_frame(values) else values.to_frame()).T
    found = as_float(values)
    return found.flatten() if found.ndim == 2 and 1 in found.shape else found


def check_shape(found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        axes = "[2, Q, N]" if len(expected) == 3 else "[Q, N]"
        raise MetricError(
            f"Attributions must have shape {axes} = {list(expected)}, queries by training "
            f"examples, but have shape {list(found)}."
        )


def checked(block: Any, shape: Sequence[int], ids: Sequence[int]) -> Tensor:
    """Return `block` as finite floats of `shape`. `ids` name its rows in an error."""
    values = as_float(block)
    check_shape(values.shape, shape)
    finite = np.isfinite(values.numpy())
    if not finite.all():
        where = np.unravel_index(finite.argmin(), finite.shape)
        raise MetricError(
            f"The attribution of training example {where[-1]} for query {ids[where[-2]]} is "
            f"{values[where].item()}. Attributions must be finite."
        )
    return values


def reblock(blocks: Iterable[Tensor], runs: Sequence[slice]) -> Iterator[Tensor]:
    """Cut consecutive row blocks of any sizes into `runs`, and read the source to its end."""
    source = iter(blocks)
    rest = torch.empty(0)
    for run in runs:
        parts, missing = [], run.stop - run.start
        while missing:
            if not len(rest):
                try:
                    rest = next(source)
                except StopIteration:
                    raise MetricError(
                        f"The attributions end after {run.stop - missing} of "
                        f"{runs[-1].stop} queries."
                    ) from None
            # A copy, so that the source's block is freed before it makes the next.
            parts.append(rest[:missing].clone())
            rest = rest[missing:] if len(rest) > missing else torch.empty(0)
            missing -= len(parts[-1])
        yield parts[0] if len(parts) == 1 else torch.cat(parts)
    if len(rest) or any(len(block) for block in source):
        raise MetricError(f"There are more rows of attributions than the {runs[-1].stop} queries.")


def is_id_name(label: Any) -> bool:
    return re.fullmatch(r"\s*query[_ ]?ids?\s*", str(label), re.IGNORECASE) is not None


def is_frame(value: Any) -> bool:
    """Return whether `value` is a DataFrame, without importing pandas."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


def is_labelled_column(value: Any) -> bool:
    """Return whether `value` is a Series, or a DataFrame of one column."""
    return hasattr(value, "iloc") and value.shape[1:] in ((), (1,))


def in_training_order(frame: Any) -> np.ndarray:
    """Return the values, with columns that are numbered from 0 or 1 in the order of the numbers."""
    values = np.asarray(frame)
    if values.dtype == object:  # as of pandas' nullable types
        values = frame.to_numpy(float, na_value=np.nan)
    found = (re.fullmatch(r"\D*(\d+)(\.0*)?\s*", str(label)) for label in frame.columns)
    numbers = [int(match[1]) for match in found if match]
    first = int(0 not in numbers)
    is_numbered = sorted(numbers) == list(range(first, first + values.shape[1]))
    if is_numbered and numbers != sorted(numbers):
        notice("The attributions were sorted by their labels, as numbers of training rows.")
        return values[:, np.argsort(numbers)]
    if not is_numbered:
        labels = f"The labels {list(frame.columns[:3])!r:.80} do not number the training rows"
        if len(numbers) == values.shape[1] and numbers != sorted(numbers):
            raise MetricError(
                f"{labels}, and are not in order. Label them by their places in the training set."
            )
        notice(f"{labels}, so the attributions are taken to be in the order of the training set.")
    return values


def split_ids(frame: Any, wanted: Sequence[int], passed: bool) -> tuple[Any, Any]:
    """Return the frame without its query ids, and those ids, or None if it only counts its rows.

    `wanted` are the queries to score or, if they were `passed` beside the frame, its rows' ids.
    """
    for name in [name for name in frame.columns if is_id_name(name)]:
        frame = frame.set_index(name)
    counting = list(range(len(frame)))
    index = [int(i) if str(i).isdecimal() else i for i in frame.index]
    # Beside ids that were passed, only an index of the same ids can contradict them.
    if is_id_name(frame.index.name) or (
        index != counting and (not passed or {*index} == {*wanted})
    ):
        return frame, index
    if not passed and list(wanted) != counting == sorted(wanted):
        raise MetricError(
            f"The rows are labelled 0 to {len(frame) - 1}, which may be their query ids or just "
            "their places. Put the ids in a column named query_id."
        )
    return frame, None
