"""What an entry says of the explainer that made it, unless its submitter says otherwise."""

import inspect
import os
import platform
from collections.abc import Sequence
from importlib.metadata import packages_distributions, version
from typing import Any

import torch

from tdahub._version import __version__
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described, qualified_name
from tdahub.explainers.construct import keywords
from tdahub.explainers.registry import builtin_name

# A benchmark gives these to an explainer, so their defaults are not in force.
_GIVEN = {
    "model", "train_dataset", "checkpoints", "checkpoints_load_func", "measurement", "objective",
    "device", "training", "trainer", "row_fit", "ensemble", "collate_fn", "tokenizer",
}  # fmt: skip


def measured(method: Method, seed: int, benches: Sequence[LoadedBenchmark]) -> dict[str, Any]:
    package = method.cls.__module__.partition(".")[0]
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if package != "tdahub":
        versions |= {name: version(name) for name in packages_distributions().get(package, ())}
    device = benches[0].device
    return {
        "method": qualified_name(method.cls),
        "hyperparameters": described(_in_force(method, seed)),
        "run": _run(method, seed),
        "versions": versions | {"tdahub": __version__},
        "hardware": (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{platform.machine()} {device.type}, {torch.get_num_threads()} of "
            f"{os.cpu_count()} threads"
        ),
        # Of another's class, nobody here can tell.
        "models_trained": _ensemble_size(method, benches) if package == "tdahub" else None,
    }


def _in_force(method: Method, seed: int) -> dict[str, Any]:
    """Return the explainer's own arguments: those given, and the defaults of the others."""
    values: dict[str, Any] = {}
    for owner in getattr(method.cls, "__mro__", (method.cls,)):
        parameters = inspect.signature(owner).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        values = {key: value for key, value in defaults.items() if key not in _GIVEN} | values
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    seeded = {"seed": seed} if "seed" in keywords(method.cls)[0] else {}
    return values | seeded | dict(method.kwargs or {})


def _run(method: Method, seed: int) -> dict[str, Any] | None:
    """Return what the command line needs to run `method`, if that can name its class."""
    module, name = method.cls.__module__, getattr(method.cls, "__qualname__", "<object>")
    if module == "__main__" or not all(map(str.isidentifier, f"{module}.{name}".split("."))):
        return None
    return {
        "explainer": builtin_name(method.cls) or f"{module}:{name}",
        "arguments": described(method.kwargs),
        "seed": seed,
        "batch_size": method.batch_size,
    }


def _ensemble_size(method: Method, benches: Sequence[LoadedBenchmark]) -> int:
    if "ensemble" not in inspect.signature(method.cls).parameters:
        return 0
    offers = (bench.task.offered(bench) | dict(method.kwargs or {}) for bench in benches)
    return max(len(offer.get("ensemble") or ()) for offer in offers)
