"""CPU seconds, on one thread, to score 1,000 × 60,000 attributions with each official metric.

Beside each stands the obvious way to get the same number where nothing ties.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score
from threadpoolctl import threadpool_limits

from tdahub.metrics import RelevanceTruth, SubsetTruth, available_metrics, compute_metrics

QUERIES, EXAMPLES, SUBSETS = 1000, 60_000, 100


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def mean_spearman(first: torch.Tensor, second: torch.Tensor) -> Any:
    return np.mean([spearmanr(a, b).statistic for a, b in zip(first, second, strict=True)])


def main() -> None:
    torch.manual_seed(0)
    passes = torch.randn(2, QUERIES, EXAMPLES)
    rows, planted = passes[0], torch.rand(EXAMPLES) < 0.05
    relevance = RelevanceTruth(planted.expand(QUERIES, -1))
    subsets = SubsetTruth(torch.rand(SUBSETS, EXAMPLES) < 0.5, torch.randn(1, SUBSETS, QUERIES))
    cases: dict[str, tuple[Any, Any, Callable[[], Any]]] = {
        "class_detection": (rows, relevance, lambda: planted[rows.argmax(1)].double().mean()),
        "shortcut_detection": (
            rows,
            relevance,
            lambda: np.mean([average_precision_score(planted, row) for row in rows]),
        ),
        "linear_datamodeling": (
            rows,
            subsets,
            lambda: mean_spearman(rows.double() @ subsets.masks.double().T, subsets.outcomes[0].T),
        ),
        "top_k_cardinality": (rows, None, lambda: len(rows.topk(5).indices.unique()) / QUERIES / 5),
        "model_randomization": (passes, None, lambda: mean_spearman(*passes)),
    }
    available_metrics()  # imports plugins, which is not scoring
    print("| task | tdahub | obvious | ratio | difference in score |\n|---|---|---|---|---|")
    for task, (prediction, truth, obvious) in cases.items():
        result, ours = timed(partial(compute_metrics, task, prediction, truth))
        expected, theirs = timed(obvious)
        gap = abs(result["score"] - float(expected))
        print(f"| {task} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}× | {gap:.0e} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
