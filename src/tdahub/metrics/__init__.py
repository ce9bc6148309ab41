"""Metrics: tensors in, numbers out. A new one is one class and one decorator."""

from tdahub.errors import MetricError
from tdahub.metrics.base import IsolatedMetric, MetricResult, QueryMetric
from tdahub.metrics.builtin import cost, leave_one_out, removal, selection  # noqa: F401 (to register)
from tdahub.metrics.builtin.average_precision import AveragePrecision
from tdahub.metrics.builtin.detection_auc import DetectionAUC
from tdahub.metrics.builtin.lds import LDS
from tdahub.metrics.builtin.randomization_correlation import RandomizationCorrelation
from tdahub.metrics.builtin.rank_agreement import RankAgreement
from tdahub.metrics.builtin.reciprocal_rank import ReciprocalRank
from tdahub.metrics.builtin.tail_patch import TailPatchRise
from tdahub.metrics.builtin.top_k_cardinality import TopKCardinality
from tdahub.metrics.builtin.top_k_overlap import TopKOverlap
from tdahub.metrics.builtin.top_k_precision import TopKPrecision
from tdahub.metrics.builtin.top_k_recall import TopKRecall
from tdahub.metrics.registry import available_metrics, register_metric, unregister_metric
from tdahub.metrics.stateful import StatefulMetric
from tdahub.metrics.suite import MetricSuite, compute_metrics
from tdahub.metrics.task_type import TaskType
from tdahub.metrics.truth import RelevanceTruth, SubsetTruth

__all__ = [
    "LDS",
    "AveragePrecision",
    "DetectionAUC",
    "IsolatedMetric",
    "MetricError",
    "MetricResult",
    "MetricSuite",
    "QueryMetric",
    "RandomizationCorrelation",
    "RankAgreement",
    "ReciprocalRank",
    "RelevanceTruth",
    "StatefulMetric",
    "SubsetTruth",
    "TailPatchRise",
    "TaskType",
    "TopKCardinality",
    "TopKOverlap",
    "TopKPrecision",
    "TopKRecall",
    "available_metrics",
    "compute_metrics",
    "register_metric",
    "unregister_metric",
]
