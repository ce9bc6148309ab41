"""Benchmarks: building, loading and evaluating them."""

from tdahub.benchmarks import tasks  # noqa: F401 (importing registers them)
from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.results.comparison import Comparison
from tdahub.benchmarks.results.reporting import comparison_table
from tdahub.benchmarks.results.result import BenchmarkResult

__all__ = ["Benchmark", "BenchmarkResult", "Comparison", "comparison_table"]
