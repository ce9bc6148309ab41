"""Benchmarks of properties that sound attributions should have."""

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.metrics import TaskType

__all__ = ["MixedDatasets", "ModelRandomization", "TopKCardinality"]


class MixedDatasets(Benchmark, task=TaskType.MIXED_DATASETS):
    """Adds foreign rows under one label; scores whether foreign queries are traced to them."""


class ModelRandomization(Benchmark, task=TaskType.MODEL_RANDOMIZATION):
    """Correlates attributions with those under random weights. Near 0 is good; never ranked."""


class TopKCardinality(Benchmark, task=TaskType.TOP_K_CARDINALITY):
    """Measures how varied the top training examples are. Noise does well, so it is never ranked."""
