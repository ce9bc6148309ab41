"""Fact tracing by rank: how far down is the first row that states the fact?"""

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.tasks.facts.planting import FactArgs, FactTracing
from tdahub.metrics import TaskType


class _Rules(FactTracing[FactArgs]):
    name = TaskType.MRR
    summary = "The mean reciprocal rank of the first training row that states the query's fact."


class MRR(Benchmark, rules=_Rules):
    """Plants invented facts; scores the rank of the first row that states the one asked for."""
