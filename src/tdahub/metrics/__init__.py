"""Metrics: tensors in, numbers out. A new one is one class and one decorator."""

from tdahub.errors import MetricError
from tdahub.metrics.base import IsolatedMetric, MetricResult, QueryMetric, StatefulMetric, TaskType
from tdahub.metrics.builtin import cost  # noqa: F401 (registers its metrics)
from tdahub.metrics.builtin.agreement import RankAgreement, TopKOverlap
from tdahub.metrics.builtin.correlations import LDS
from tdahub.metrics.builtin.diagnostics import RandomizationCorrelation, TopKDistinctShare
from tdahub.metrics.builtin.retraining import TailPatchRise
from tdahub.metrics.builtin.retrieval import (
    AveragePrecision,
    DetectionAUC,
    ReciprocalRank,
    TopKPrecision,
    TopKRecall,
)
from tdahub.metrics.registry import available_metrics, register_metric, unregister_metric
from tdahub.metrics.suite import MetricSuite, compute_metrics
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
    "TopKDistinctShare",
    "TopKOverlap",
    "TopKPrecision",
    "TopKRecall",
    "available_metrics",
    "compute_metrics",
    "register_metric",
    "unregister_metric",
]
