"""The arguments of an evaluation that are the same for every method in a comparison."""

from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from tdahub.benchmarks.core.queries import Draw
from tdahub.benchmarks.explain.explanations import Caching
from tdahub.config.names import suggest
from tdahub.errors import ConfigError
from tdahub.metrics.repeats import Reducer, check_reducer
from tdahub.metrics.suite import Metrics, metric_list


@dataclass(frozen=True)
class Options:
    draw: Draw = field(default_factory=Draw)
    caching: Caching = field(default_factory=Caching)
    batch_size: int | None = None
    metrics: Metrics = None
    repeats: int = 1
    reducer: Reducer = "mean"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("repeats", 1), ("seed", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise ConfigError(
                    f"{name} must be a whole number of {least} or more, not {value!r}."
                )
        check_reducer(self.reducer, self.repeats)

    @property
    def seeds(self) -> range:
        """The seed of each repeat."""
        return range(self.seed, self.seed + self.repeats)

    @classmethod
    def named(cls, function: str, /, **given: Any) -> "Options":
        """Return the options that a user gave to `function` by the keywords of `evaluate`."""
        draw, caching, own = ([each.name for each in fields(part)] for part in (Draw, Caching, cls))
        known = [*draw, *caching, *own[2:]]
        for name in given.keys() - known:
            raise ConfigError(f"{function} has no option {name!r}. {suggest(name, known)}")
        # As a list, since an iterator of metrics would serve the first method only.
        given["metrics"] = metric_list(given.get("metrics"))
        return cls(
            Draw(**{name: given.pop(name) for name in given.keys() & draw}),
            Caching(**{name: given.pop(name) for name in given.keys() & caching}),
            **given,
        )
