"""Fact tracing by recall: does one of the top rows state the fact?"""

from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.tasks.facts.planting import TopArgs, TopTracing
from tdahub.metrics import TaskType


@register_task
class RecallAtKTask(TopTracing[TopArgs]):
    name = TaskType.RECALL_AT_K
    label = "recall"
    summary = "The share of queries with a row that states their fact among the top k."
