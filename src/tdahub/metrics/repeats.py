"""From the outputs of every repeat to one value and interval for each key."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
import torch

from tdahub.errors import MetricError, suggest
from tdahub.metrics.intervals import mean_interval
from tdahub.metrics.noise import Noise
from tdahub.metrics.outputs import CEILING, SCORE, SHARE, Output, add, numbers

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
    return np.concatenate([_one_query(query, reducer) for query in scores.T])


def _one_query(scores: np.ndarray, reducer: Callable[[Any], Any]) -> np.ndarray:
    # NumPy's functions refuse tensors, and torch's refuse arrays.
    for convert in (np.array, torch.tensor):
        try:
            value = reducer(convert(scores))
        except Exception as error:
            failure = error
        else:
            return numbers(value, f"What the reducer makes of the scores {scores.tolist()}")
    raise MetricError(
        f"The reducer must make one number of a query's {len(scores)} scores, given as an array or "
        f"a tensor, but raised {failure!r}."
    ) from failure


def summarise(
    repeats: Sequence[Mapping[str, Output]], reducer: Reducer = "mean", *, intervals: bool = True
) -> dict[str, Output]:
    """Average each key over `repeats`, and add ``<key>_<reducer>`` for any other reducer."""
    suffix = reducer_name(reducer)
    for repeat in repeats:
        if set(repeat) != set(repeats[0]):
            raise MetricError(
                f"One repeat gave the keys {sorted(repeats[0])} and another {sorted(repeat)}. "
                "A metric must always return the same keys."
            )
    outputs: dict[str, Output] = {}
    reduced: dict[str, Output] = {}
    # Keys whose noise lies partly in the ground truth, by an amount that is not known.
    without_interval = {CEILING}
    for key, first in repeats[0].items():
        scores = np.stack([repeat[key].values for repeat in repeats])
        noise = _mean_noise([repeat[key].noise for repeat in repeats])
        outputs[key] = replace(first, values=repeat_mean(scores), noise=noise)
        if suffix != "mean" and key != CEILING:
            reduced[f"{key}_{suffix}"] = replace(first, values=reduce(scores, reducer), noise=None)
            if noise is not None:
                without_interval.add(f"{key}_{suffix}")
    if CEILING in outputs:
        outputs[CEILING].higher_is_better = None
        if (ceiling := outputs[CEILING].value) > 0:
            share = np.array([outputs[SCORE].value / ceiling])
            outputs[SHARE] = replace(outputs[SCORE], values=share, per_query=False, noise=None)
    add(outputs, reduced, reduced=True)
    for key in outputs.keys() - without_interval if intervals else ():
        output = outputs[key]
        if output.noise:
            output.interval = output.noise.interval(output.values)
        elif output.per_query:
            output.interval = mean_interval(output.values)
    return outputs


def mean_values(repeats: Sequence[Mapping[str, Output]], reducer: Reducer) -> dict[str, float]:
    outputs = summarise(repeats, reducer, intervals=False)
    return {key: output.value for key, output in outputs.items()}


def _mean_noise(noises: Sequence[Noise | None]) -> Noise | None:
    known = [noise for noise in noises if noise is not None]
    if not known:
        return None
    parts = zip(*(noise.parts for noise in known), strict=True)
    rows = [noise.by_query for noise in known]
    by_query = None if rows[0] is None else repeat_mean(np.stack(rows))
    return replace(known[0], parts=[repeat_mean(np.stack(p)) for p in parts], by_query=by_query)
