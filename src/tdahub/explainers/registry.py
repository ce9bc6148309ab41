"""Explainers by name, for the command line. Listing them imports none."""

import os
import sys
from pkgutil import resolve_name
from typing import Any

from tdahub.config.registry import Registry
from tdahub.errors import ExplainerError

_BUILT_IN = {
    "random": "tdahub.explainers:Random",
    "same_label": "tdahub.explainers:SameLabel",
    "input_similarity": "tdahub.explainers:InputSimilarity",
    "query_blind": "tdahub.explainers.baselines:QueryBlind",
    "weighted_overlap": "tdahub.explainers.raw_scores:WeightedOverlap",
    "kernel_learner": "tdahub.explainers.raw_scores:KernelLearner",
    "neighbour_labels": "tdahub.explainers.raw_scores:NeighbourLabels",
    "ngram_learner": "tdahub.explainers.ngram:NgramLearner",
    "similarity": "tdahub.explainers:Similarity",
    "grad_dot": "tdahub.explainers:GradDot",
    "grad_cos": "tdahub.explainers:GradCos",
    "trac_in": "tdahub.explainers:TracIn",
    "influence": "tdahub.explainers:Influence",
    "ekfac": "tdahub.explainers:EKFAC",
    "data_inf": "tdahub.explainers:DataInf",
    "kernel_trak": "tdahub.explainers:KernelTRAK",
    "logra": "tdahub.explainers:LoGra",
    "track_star": "tdahub.explainers:TrackStar",
    "astra": "tdahub.explainers:ASTRA",
    "source": "tdahub.explainers:SOURCE",
    "unrolled": "tdahub.explainers:Unrolled",
    "representer_points": "tdahub.explainers:RepresenterPoints",
    "bm25": "tdahub.explainers:BM25",
    "embedding": "tdahub.explainers:Embedding",
    "leave_one_out": "tdahub.explainers:LeaveOneOut",
    "captum_similarity": "tdahub.explainers.wrappers:CaptumSimilarity",
    "captum_arnoldi": "tdahub.explainers.wrappers:CaptumArnoldi",
    "captum_trac_in_cp": "tdahub.explainers.wrappers:CaptumTracInCP",
    "captum_trac_in_cp_fast": "tdahub.explainers.wrappers:CaptumTracInCPFast",
    "trak": "tdahub.explainers.wrappers:TRAK",
    "kronfluence": "tdahub.explainers.wrappers:Kronfluence",
    "dattri": "tdahub.explainers.wrappers:Dattri",
}


EXPLAINERS = Registry[type](
    "explainer", "Name your own as module:Class.", error=ExplainerError, built_in=_BUILT_IN
)


def builtin_name(cls: Any) -> str | None:
    """Return what the command line calls `cls`, if it is built in."""
    is_ours = isinstance(cls, type) and cls.__module__.startswith("tdahub.")
    return _spelt_as_built_in(cls.__name__) if is_ours else None


def recorded_name(explainer: str) -> str:
    """Return what the command line calls the class that a result records, if it is built in."""
    is_ours = explainer.startswith("tdahub.")
    return (is_ours and _spelt_as_built_in(explainer.rpartition(".")[2])) or explainer


def resolve_explainer(name: str) -> type:
    """Return the class of a built-in name, an entry point or ``module:Class``."""
    found = _imported(name) if ":" in name else EXPLAINERS[_spelt_as_built_in(name) or name]
    if not isinstance(found, type) or not hasattr(found, "explain"):
        raise ExplainerError(f"{name!r} is not a class with an explain method.")
    return found


def _spelt_as_built_in(name: str) -> str | None:
    """Where the words of TracIn break is anyone's guess, so tracin and TracIn are trac_in too."""
    letters = name.replace("_", "").lower()
    return next((known for known in _BUILT_IN if known.replace("_", "") == letters), None)


def _imported(target: str) -> Any:
    # A console script, unlike `python -m`, does not look for modules in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ExplainerError(
            f"Cannot load the explainer {target!r}: {error}. Write it as module:Class, for a "
            "module that is installed or in the working directory."
        ) from error
