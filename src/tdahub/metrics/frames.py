"""The labels of a pandas frame of attributions, which say where its values belong."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdahub._progress import notice
from tdahub.errors import MetricError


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
    if sorted(numbers) != list(range(first, first + values.shape[1])):
        notice(
            f"The labels {list(frame.columns[:3])!r:.80} do not number the training rows, so the "
            "attributions are taken to be in the order of the training set."
        )
    elif numbers != sorted(numbers):
        notice("The attributions were sorted by their labels, as numbers of training rows.")
        return values[:, np.argsort(numbers)]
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
