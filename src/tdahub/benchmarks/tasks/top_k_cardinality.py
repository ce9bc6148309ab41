"""Top-k cardinality: do different queries get different training examples?"""

from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.task import Task, TaskArgs
from tdahub.metrics import TaskType


@register_task
class TopKCardinalityTask(Task[TaskArgs]):
    name = TaskType.TOP_K_CARDINALITY
    label = "top-k"
    summary = "The distinct examples in all queries' top five, as a share of all those places."
    ranked = False
