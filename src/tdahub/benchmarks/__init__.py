"""Benchmarks: building, loading and evaluating them."""

# Importing these registers the built-in tasks and their classes.
from tdahub.benchmarks import downstream_eval, ground_truth, heuristics, tasks  # noqa: F401
from tdahub.benchmarks.audit import Audit
from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.task import Task, TaskArgs
from tdahub.benchmarks.suites import compare_suite
from tdahub.results.comparison import Comparison, SuiteComparison, comparison_table
from tdahub.results.result import BenchmarkResult

__all__ = [
    "Audit",
    "Benchmark",
    "BenchmarkResult",
    "Comparison",
    "SuiteComparison",
    "Task",
    "TaskArgs",
    "compare_suite",
    "comparison_table",
    "register_task",
]
