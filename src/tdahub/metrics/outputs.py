"""What a metric may return, and the keys that it may use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import FiniteFloat

from tdahub.errors import MetricError
from tdahub.metrics.base import MetricResult
from tdahub.metrics.blocks import as_float
from tdahub.metrics.intervals import mean
from tdahub.metrics.noise import Floats, Noise

SCORE, CEILING, SHARE = "score", "noise_ceiling", "ceiling_share"
_RESERVED = {SCORE, CEILING, SHARE, *(f"{SCORE}_{name}" for name in ("median", "mode", "max"))}


@dataclass(eq=False)
class Output:
    """One key of a run: `values` is ``[Q]`` if `per_query`, and else ``[1]``.

    It gets its 95 % `interval` once all repeats are in.
    """

    metric: str
    higher_is_better: bool | None
    values: Floats
    per_query: bool
    params: dict[str, Any] = field(default_factory=dict)
    noise: Noise | None = None
    interval: tuple[FiniteFloat, FiniteFloat] | None = None

    @cached_property
    def value(self) -> float:
        return mean(self.values)


def numbers(value: Any, what: str, ids: Sequence[int] | None = None) -> np.ndarray:
    """Return a float64 copy of `value`: a finite number for each query of `ids`, or else one."""
    try:
        found = as_float(value).double().numpy()
    except MetricError:
        raise MetricError(f"{what} must be numeric, not {value!r:.80}.") from None
    if found.shape != (() if ids is None else (len(ids),)):
        wanted = "be one number" if ids is None else f"have shape [{len(ids)}], one value a query"
        raise MetricError(f"{what} must {wanted}, but has shape {list(found.shape)}.")
    for row in np.flatnonzero(~np.isfinite(found)).tolist():
        where = "" if ids is None else f" for query {ids[row]}"
        raise MetricError(f"{what} is {found.flat[row]}{where}. It must be finite.")
    return found.flatten()


def keyed(returned: Any, metric: str) -> Mapping[str, Any]:
    if not isinstance(returned, Mapping) or not returned:
        raise MetricError(
            f"The metric {metric!r} must return a dict with at least one key, not {returned!r:.80}."
        )
    for key in returned:
        if not isinstance(key, str) or not key:
            raise MetricError(f"The keys of the metric {metric!r} must be names, not {key!r}.")
    return returned


def whole_run(returned: Any, metric: str, higher_is_better: bool | None) -> dict[str, Output]:
    """Check what a stateful or an isolated metric returned."""
    if not isinstance(returned, MetricResult):
        returned = MetricResult(metric, {}, returned)
    name, params, result = returned
    values = result if isinstance(result, Mapping) else {name: result}
    outputs = {}
    for key, value in keyed(values, metric).items():
        number = numbers(value, f"The output {key!r} of the metric {metric!r}")
        outputs[key] = Output(metric, higher_is_better, number, False, dict(params or {}))
    return outputs


def add(outputs: dict[str, Output], new: Mapping[str, Output], *, reduced: bool = False) -> None:
    """Add the outputs of a metric that is not the official one, or those of a reducer."""
    for key, output in new.items():
        if key in _RESERVED and not reduced:
            raise MetricError(
                f"The metric {output.metric!r} returned the key {key!r}, which is kept for a "
                "task's official metric. Use another key."
            )
        if key in outputs:
            raise MetricError(
                f"The metrics {outputs[key].metric!r} and {output.metric!r} both return the key "
                f"{key!r}. Give one of them another key or name."
            )
        outputs[key] = output
