"""Fact tracing by recall: does one of the top rows state the fact?"""

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.tasks.facts.planting import TopArgs, TopTracing
from tdahub.metrics import TaskType


class _Rules(TopTracing[TopArgs]):
    name = TaskType.RECALL_AT_K
    summary = "The share of queries with a row that states their fact among the top k."


class RecallAtK(Benchmark, rules=_Rules):
    """Plants invented facts; scores whether any of the top k rows states the one asked for."""
