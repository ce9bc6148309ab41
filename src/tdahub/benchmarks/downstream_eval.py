"""Benchmarks that put attributions to a practical use."""

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.metrics import TaskType

__all__ = [
    "MRR",
    "ClassDetection",
    "MislabelingDetection",
    "RecallAtK",
    "ShortcutDetection",
    "SubclassDetection",
    "TailPatch",
]


class ClassDetection(Benchmark, task=TaskType.CLASS_DETECTION):
    """Scores whether a query's top training example has the query's class."""


class SubclassDetection(Benchmark, task=TaskType.SUBCLASS_DETECTION):
    """Trains on merged classes; scores whether the top example has the query's original class."""


class MislabelingDetection(Benchmark, task=TaskType.MISLABELING_DETECTION):
    """Flips training labels; scores how early self-influence finds them.

    It has no queries: attributions are one row, ``[1, N]``, which `queries` stands for with id 0.
    """


class ShortcutDetection(Benchmark, task=TaskType.SHORTCUT_DETECTION):
    """Marks rows by patches or words; scores whether a query is traced to those of its mark."""


class MRR(Benchmark, task=TaskType.MRR):
    """Plants invented facts; scores the rank of the first row that states the one asked for."""


class RecallAtK(Benchmark, task=TaskType.RECALL_AT_K):
    """Plants invented facts; scores whether any of the top k rows states the one asked for."""


class TailPatch(Benchmark, task=TaskType.TAIL_PATCH):
    """Plants invented facts; scores what a training step on each top row does to the answer."""
