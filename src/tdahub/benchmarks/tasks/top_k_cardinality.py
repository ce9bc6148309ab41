"""Top-k cardinality: do different queries get different training examples?"""

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.task import NoArgs, Task
from tdahub.metrics import TaskType


class _Rules(Task[NoArgs]):
    name = TaskType.TOP_K_CARDINALITY
    summary = "The distinct examples in all queries' top five, as a share of all those places."
    ranked = False
    kinds = ("tensors", "text", "generation")


class TopKCardinality(Benchmark, rules=_Rules):
    """Measures how varied the top training examples are. Noise does well, so it is never ranked."""
