"""An attribution method, as a benchmark is given it."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from tdahub.errors import ConfigError, ExplainerError

DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True)
class Method:
    """An explainer class, its arguments, and how many queries to give it at a time.

    One that does not `use_model` gets an empty module, so the architecture's code is not needed.
    One that `warms_up` first explains one query for nothing, so that its set-up can be timed.
    Methods that differ in `damping` alone may share a dict of `fitted` explainers, by their pass.
    One with `untrained` weights gets that checkpoint, and nothing that training made.
    """

    cls: type
    kwargs: Mapping[str, Any] | None = None
    batch_size: int | None = None
    use_model: bool = True
    warms_up: bool = False
    fitted: dict[Any, Any] | None = None
    untrained: Path | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kwargs, Mapping | None):
            raise ConfigError(
                f"expl_kwargs must be a dict of the explainer's arguments, not {self.kwargs!r:.80}."
            )
        size = self.batch_size
        if size is not None and (not isinstance(size, Integral) or size < 1):
            raise ConfigError(f"batch_size must be a whole number of 1 or more, not {size!r}.")
        if not callable(self.cls):
            raise ExplainerError(
                f"Give the explainer's class, such as GradDot, not {self.cls!r:.80}. "
                "The benchmark makes the explainer itself."
            )

    @property
    def name(self) -> str:
        return getattr(self.cls, "__name__", repr(self.cls))

    @property
    def queries_at_once(self) -> int:
        return int(self.batch_size or DEFAULT_BATCH_SIZE)
