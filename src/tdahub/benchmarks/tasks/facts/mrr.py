"""Fact tracing by rank: how far down is the first row that states the fact?"""

from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.tasks.facts.planting import FactArgs, FactTracing
from tdahub.metrics import TaskType


@register_task
class MRRTask(FactTracing[FactArgs]):
    name = TaskType.MRR
    label = "MRR"
    summary = "The mean reciprocal rank of the first training row that states the query's fact."
