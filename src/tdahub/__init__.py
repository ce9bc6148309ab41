"""Versioned, verified benchmarks for training data attribution."""

from typing import TYPE_CHECKING

from tdahub._lazy import lazy_exports
from tdahub._version import __version__ as __version__

if TYPE_CHECKING:
    from tdahub.benchmarks import Benchmark, BenchmarkResult, Comparison
    from tdahub.explainers import Explainer
    from tdahub.models import register_model
    from tdahub.store.code_hash import pin_code

__all__ = ["Benchmark", "BenchmarkResult", "Comparison", "Explainer", "pin_code", "register_model"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Benchmark": ".benchmarks",
        "BenchmarkResult": ".benchmarks",
        "Comparison": ".benchmarks",
        "Explainer": ".explainers",
        "pin_code": ".store.code_hash",
        "register_model": ".models",
    },
)
