"""Ways to make one score of a query's scores in several repeats."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import torch

from tdahub.config.names import suggest
from tdahub.errors import MetricError
from tdahub.metrics.outputs import numbers

Reducer = str | Callable[[Any], Any]


def repeat_mean(scores: np.ndarray) -> np.ndarray:
    """Average over the first axis, such that repeats which agree give back their exact value."""
    return scores[0] + sum(scores - scores[0]) / len(scores)


_BUILT_IN: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": repeat_mean,
    "median": lambda scores: np.median(scores, axis=0),
    "mode": lambda scores: scipy.stats.mode(scores).mode,  # the lowest, where several are
    "max": lambda scores: scores.max(0),
}


def reducer_name(reducer: Reducer) -> str:
    """Return the suffix of the keys that `reducer` adds, or refuse it."""
    if callable(reducer):
        name = getattr(reducer, "__name__", "")
        return name if name.isidentifier() and name != "mean" else "custom"
    if not isinstance(reducer, str) or reducer not in _BUILT_IN:
        raise MetricError(
            f"There is no reducer {reducer!r}. {suggest(reducer, _BUILT_IN)} A function from "
            "one query's scores to a number also works."
        )
    return reducer


def check_reducer(reducer: Reducer, repeats: int) -> None:
    """Try `reducer` on made-up scores, so that it does not fail after all the work."""
    reducer_name(reducer)
    reduce(np.linspace(0.25, 0.75, repeats)[:, None], reducer)


def reduce(scores: np.ndarray, reducer: Reducer) -> np.ndarray:
    """Reduce `scores` ``[R, Q]`` to ``[Q]``."""
    if isinstance(reducer, str):
        return _BUILT_IN[reducer](scores)
    reduced = np.array([_one_query(query, reducer) for query in scores.T])
    if not np.isfinite(reduced).all():
        bad = scores[:, np.isfinite(reduced).argmin()].tolist()
        raise MetricError(f"The reducer gave NaN or infinity for the scores {bad}.")
    return reduced


def _one_query(scores: np.ndarray, reducer: Callable[[Any], Any]) -> np.ndarray:
    # NumPy's functions refuse tensors, and torch's refuse arrays.
    for convert in (np.array, torch.tensor):
        try:
            value = reducer(convert(scores))
        except Exception as error:
            failure = error
        else:
            return numbers(value, (), "What the reducer returns")
    raise MetricError(
        f"The reducer must make one number of a query's {len(scores)} scores, given as an array or "
        f"a tensor, but raised {failure!r}."
    ) from failure
