"""Explainers by name, for the command line. Listing them imports none."""

import os
import sys
from importlib.metadata import entry_points
from pkgutil import resolve_name

from tdahub.config.names import suggest
from tdahub.errors import ExplainerError

_GROUP = "tdahub.explainers"
_BUILT_IN = {
    "random": "tdahub.explainers:Random",
    "same_label": "tdahub.explainers:SameLabel",
    "input_similarity": "tdahub.explainers:InputSimilarity",
    "query_blind": "tdahub.explainers.baselines:QueryBlind",
    "similarity": "tdahub.explainers:Similarity",
    "grad_dot": "tdahub.explainers:GradDot",
    "grad_cos": "tdahub.explainers:GradCos",
    "trac_in": "tdahub.explainers:TracIn",
    "influence": "tdahub.explainers:Influence",
    "ekfac": "tdahub.explainers:EKFAC",
    "data_inf": "tdahub.explainers:DataInf",
    "kernel_trak": "tdahub.explainers:KernelTRAK",
    "source": "tdahub.explainers:SOURCE",
    "unrolled": "tdahub.explainers:Unrolled",
    "representer_points": "tdahub.explainers:RepresenterPoints",
    "bm25": "tdahub.explainers:BM25",
    "leave_one_out": "tdahub.explainers:LeaveOneOut",
    "captum_similarity": "tdahub.explainers.wrappers:CaptumSimilarity",
    "captum_arnoldi": "tdahub.explainers.wrappers:CaptumArnoldi",
    "captum_trac_in_cp": "tdahub.explainers.wrappers:CaptumTracInCP",
    "captum_trac_in_cp_fast": "tdahub.explainers.wrappers:CaptumTracInCPFast",
    "trak": "tdahub.explainers.wrappers:TRAK",
    "kronfluence": "tdahub.explainers.wrappers:Kronfluence",
    "dattri": "tdahub.explainers.wrappers:Dattri",
}


def explainer_names() -> list[str]:
    """Return the built-in names, then those of installed entry points."""
    return [*_BUILT_IN, *sorted(entry_points(group=_GROUP).names - _BUILT_IN.keys())]


def builtin_name(cls: type) -> str | None:
    """Return what the command line calls `cls`, if it is built in."""
    ours = cls.__module__.startswith("tdahub.")
    names = (name for name, target in _BUILT_IN.items() if target.endswith(f":{cls.__name__}"))
    return next(names, None) if ours else None


def resolve_explainer(name: str) -> type:
    """Return the class of a built-in name, an entry point or ``module:Class``."""
    target = name if ":" in name else _registered(name)
    # A console script, unlike `python -m`, does not look for modules in the working directory.
    if ":" in name and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ExplainerError(
            f"Cannot load the explainer {target!r}: {error}. Write it as module:Class, for a "
            "module that is installed or in the working directory."
        ) from error
    if not isinstance(found, type) or not hasattr(found, "explain"):
        raise ExplainerError(f"{target!r} is not a class with an explain method.")
    return found


def _registered(name: str) -> str:
    plugins = entry_points(group=_GROUP)
    if name in plugins.names and name not in _BUILT_IN:
        return f"{plugins[name].module}:{plugins[name].attr}"
    # Where the words of TracIn break is anyone's guess, so tracin and TracIn are trac_in too.
    for known, target in _BUILT_IN.items():
        if known.replace("_", "") == name.replace("_", "").lower():
            return target
    raise ExplainerError(
        f"Unknown explainer {name!r}. {suggest(name, explainer_names())} "
        "Name your own as module:Class."
    )
