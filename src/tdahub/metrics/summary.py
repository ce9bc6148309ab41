"""From the outputs of every repeat to means and intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tdahub.errors import MetricError
from tdahub.metrics.intervals import Interval, mean, mean_interval
from tdahub.metrics.noise import Noise
from tdahub.metrics.outputs import CEILING, SCORE, SHARE, Output, add
from tdahub.metrics.reducers import Reducer, reduce, reducer_name, repeat_mean


@dataclass
class Summary:
    outputs: dict[str, Output]
    values: dict[str, float] = field(default_factory=dict)
    ci: dict[str, Interval | None] = field(default_factory=dict)


def summarise(
    repeats: Sequence[Mapping[str, Output]], reducer: Reducer = "mean", *, intervals: bool = True
) -> Summary:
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
        if (ceiling := mean(outputs[CEILING].values)) > 0:
            share = np.array([mean(outputs[SCORE].values) / ceiling])
            outputs[SHARE] = replace(outputs[SCORE], values=share, per_query=False, noise=None)
    add(outputs, reduced, reduced=True)
    summary = Summary(outputs)
    for key, output in outputs.items():
        summary.values[key] = mean(output.values)
        if not (intervals and (output.per_query or output.noise)) or key in without_interval:
            summary.ci[key] = None
        elif output.noise is None:
            summary.ci[key] = mean_interval(output.values)
        else:
            summary.ci[key] = output.noise.interval(output.values)
    return summary


def _mean_noise(noises: Sequence[Noise | None]) -> Noise | None:
    known = [noise for noise in noises if noise is not None]
    if not known:
        return None
    parts = zip(*(noise.parts for noise in known), strict=True)
    return replace(known[0], parts=[repeat_mean(np.stack(part)) for part in parts])
