"""Running a metric that makes explainers itself, such as one of their cost."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tdahub.benchmarks.core.passes import explaining
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.data.batches import Inputs
from tdahub.metrics import IsolatedMetric
from tdahub.metrics.outputs import Output, whole_run
from tdahub.metrics.registry import name_of


@dataclass(frozen=True)
class _Loader:
    queries: Queries
    batch_size: int
    device: torch.device

    def __len__(self) -> int:
        return -(-len(self.queries) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        for start in range(0, len(self.queries), self.batch_size):
            yield self.queries[start : start + self.batch_size].copied_to(self.device)


def run_isolated(metric: IsolatedMetric, attribution: Attribution) -> dict[str, Output]:
    """Run `metric` on explainers that start cold: a ``cache_dir`` of theirs is a new folder."""
    method, device = attribution.method, attribution.bench.device
    queries = attribution.queries if attribution.kind.has_queries else attribution.queries[:0]
    loader = _Loader(queries, method.queries_at_once, device)
    folders = []

    def make_explainer() -> Any:
        cold = method
        if method.kwargs and method.kwargs.get("cache_dir") is not None:
            folders.append(
                tempfile.TemporaryDirectory(prefix="tdahub-", ignore_cleanup_errors=True)
            )
            cold = replace(method, kwargs={**method.kwargs, "cache_dir": folders[-1].name})
        return replace(attribution, method=cold).explainer()

    try:
        with explaining(attribution.seed, device):
            returned = metric.compute(make_explainer, loader)
    finally:
        for folder in folders:
            folder.cleanup()
    return whole_run(returned, name_of(metric), metric.higher_is_better)
