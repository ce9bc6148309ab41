"""Make an explainer from its class, the user's arguments and what a benchmark can offer."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint

_FIXED = ("model", "train_dataset")
_HISTORY = ("checkpoints", "checkpoints_load_func")


def make_explainer(
    cls: Any,
    expl_kwargs: Mapping[str, Any] | None,
    *,
    model: nn.Module,
    train_dataset: Any,
    checkpoints: Checkpoints,
    checkpoints_load_func: LoadCheckpoint | None,
    offered: Mapping[str, Any],
) -> Any:
    """Call `cls` by keyword, with those of `offered` that it names. `expl_kwargs` win."""
    check_kwargs(cls, expl_kwargs)
    name = getattr(cls, "__name__", repr(cls))
    named, takes_any = keywords(cls)
    history = dict(zip(_HISTORY, (checkpoints, checkpoints_load_func), strict=True))
    arguments = {
        "model": model,
        "train_dataset": train_dataset,
        **{key: value for key, value in history.items() if takes_any or key in named},
        **{key: value for key, value in offered.items() if key in named},
        **(expl_kwargs or {}),
    }
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        raise ExplainerError(
            f"Cannot make {name}: {error}. An explainer takes model and train_dataset by keyword, "
            "and its own arguments from expl_kwargs."
        ) from error
    try:
        explainer = cls(**arguments)
    except TypeError as error:
        # A constructor with **kwargs shows only now that nothing takes one of them.
        for key in (expl_kwargs or {}).keys() - named:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise _unknown(name, key, named) from None
        raise
    if not callable(getattr(explainer, "explain", None)):
        raise ExplainerError(f"{name} is no explainer: it has no explain(test_data, targets).")
    # The inherited self_influence needs it, even if the constructor skips super().__init__.
    if isinstance(explainer, Explainer) and not hasattr(explainer, "train_dataset"):
        explainer.train_dataset = train_dataset
    return explainer


def check_kwargs(cls: Any, expl_kwargs: Mapping[str, Any] | None) -> None:
    """Refuse what is plainly wrong with an explainer or its arguments, without making it."""
    if not callable(cls) or (hasattr(cls, "explain") and not isinstance(cls, type)):
        raise ExplainerError(
            f"An explainer is given as its class, such as GradDot, not as a {type(cls).__name__}."
        )
    name = getattr(cls, "__name__", repr(cls))
    if not isinstance(expl_kwargs, Mapping | None):
        raise ExplainerError(f"expl_kwargs of {name} must be a dict, not {expl_kwargs!r}.")
    if missing := getattr(cls, "__abstractmethods__", ()):
        raise ExplainerError(f"{name} is abstract: define {', '.join(sorted(missing))}.")
    named, takes_any = keywords(cls)
    for key in expl_kwargs or ():
        if key in _FIXED:
            raise ExplainerError(f"The benchmark gives {name} its {key}; drop it from expl_kwargs.")
        if key not in named and not takes_any:
            raise _unknown(name, key, named)


def _unknown(name: str, key: str, named: set[str]) -> ExplainerError:
    known = named - {*_FIXED, *_HISTORY}
    return ExplainerError(f"{name} has no argument {key!r}. {suggest(key, known)}")


def keywords(cls: Any) -> tuple[set[str], bool]:
    """Return the keywords that `cls` names, and whether it takes any other.

    ``**kwargs`` are followed into base classes. Otherwise a thin subclass of an explainer would
    miss the benchmark's measurement and seed, and quietly use its defaults.
    """
    named: set[str] = set()
    takes_any = False
    for owner in getattr(cls, "__mro__", (cls,)):
        parameters = inspect.signature(owner).parameters.values()
        named |= {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
        takes_any = True
    return named, takes_any
