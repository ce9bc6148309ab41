"""Metrics: tensors in, numbers out. A new one is one class and one decorator."""

from tdahub.errors import MetricError
from tdahub.metrics.base import IsolatedMetric, MetricResult, QueryMetric, StatefulMetric
from tdahub.metrics.builtin import cost, leave_one_out, removal, selection  # noqa: F401 (to register)
from tdahub.metrics.builtin.agreement import RankAgreement, TopKOverlap
from tdahub.metrics.builtin.detection_auc import DetectionAUC
from tdahub.metrics.builtin.diagnostics import RandomizationCorrelation, TopKCardinality
from tdahub.metrics.builtin.lds import LDS
from tdahub.metrics.builtin.retrieval import (
    AveragePrecision,
    ReciprocalRank,
    TopKPrecision,
    TopKRecall,
)
from tdahub.metrics.builtin.tail_patch import TailPatchRise
from tdahub.metrics.registry import available_metrics, register_metric, unregister_metric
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
