"""Benchmarks that put attributions to a practical use."""

from tdahub.benchmarks.tasks.class_detection import ClassDetection
from tdahub.benchmarks.tasks.facts.mrr import MRR
from tdahub.benchmarks.tasks.facts.recall_at_k import RecallAtK
from tdahub.benchmarks.tasks.facts.tail_patch import TailPatch
from tdahub.benchmarks.tasks.mislabeling_detection import MislabelingDetection
from tdahub.benchmarks.tasks.shortcut_detection import ShortcutDetection
from tdahub.benchmarks.tasks.subclass_detection import SubclassDetection

__all__ = [
    "MRR",
    "ClassDetection",
    "MislabelingDetection",
    "RecallAtK",
    "ShortcutDetection",
    "SubclassDetection",
    "TailPatch",
]
