"""Time the tutorial's five `evaluate` calls beside quanda's, on one model, data and queries.

Times are CPU seconds on one thread. quanda passes over the training set again for each batch of 8
queries, so by default it explains only the first 16, and the time of its `explain` calls is scaled
to all of them. Its set-up is always measured whole. docs/results.md says how to install it.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import quanda.explainers.wrappers
import torch
import yaml
from quanda.benchmarks.downstream_eval import ShortcutDetection
from quanda.utils.datasets.transformed import SampleTransformationDataset
from quanda.utils.datasets.transformed.metadata import SampleTransformationMetadata
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import tdahub.explainers.wrappers
from tdahub import Benchmark
from tdahub.config.builtin import builtin_cards
from tdahub.store.tensors import load_checkpoint

BATCH_SIZE = 8


def calls(folder: Path) -> dict[str, dict[str, Any]]:
    scratch = {"model_id": "lenet", "cache_dir": str(folder)}
    small = {"batch_size": BATCH_SIZE}
    arnoldi = {"layers": ["fc_3"], "precompute_data_ratio": 0.1, "projection_dim": 5}
    tracin = {"final_fc_layer": "fc_3", "loss_fn": nn.CrossEntropyLoss(reduction="mean")}
    representer = {"epoch": 100, "features_layer": "relu_4", "classifier_layer": "fc_3"}
    return {
        "CaptumSimilarity": scratch | {"layers": "fc_2"},
        "CaptumArnoldi": small | arnoldi,
        "CaptumTracInCPFast": small | tracin,
        # The seed gives both the same projection.
        "TRAK": scratch | small | {"proj_dim": 2048, "seed": 0},
        "RepresenterPoints": scratch | small | representer,
    }


def in_quanda(bench: Benchmark, count: int) -> ShortcutDetection:
    """Return quanda's benchmark of the same tensors. Its checkpoints come from memory."""
    train, queries = bench.train_dataset, bench.queries(count)
    planted = SampleTransformationMetadata(transform_indices=train.transform_indices, cls_idx=0)
    states = {}
    for path in bench.checkpoints:
        model = bench.model
        rate = load_checkpoint(model, path)
        states[str(path)] = rate, {k: v.clone() for k, v in model.state_dict().items()}

    def load(model: nn.Module, path: str) -> float:
        model.load_state_dict(states[path][1])
        return states[path][0]

    tensors = TensorDataset(*train.take(torch.arange(len(train))))
    return ShortcutDetection(
        model=model,
        train_dataset=SampleTransformationDataset(tensors, lambda image: image, planted),
        eval_dataset=TensorDataset(queries.inputs, queries.labels),
        checkpoints=list(states),
        checkpoints_load_func=load,
        use_predictions=True,
    )


def run(
    bench: Any, cls: Any, kwargs: dict[str, Any], count: int
) -> tuple[float, float, float, Tensor]:
    """Return the seconds of `evaluate`, those within `explain`, the score and the attributions."""
    blocks, spent = [], []

    class Timed(cls):
        def explain(self, test_data: Tensor, targets: Tensor) -> Tensor:
            start = time.process_time()
            blocks.append(super().explain(test_data, targets).detach())
            spent.append(time.process_time() - start)
            return blocks[-1]

    start = time.process_time()
    score = bench.evaluate(Timed, kwargs, batch_size=BATCH_SIZE, max_eval_n=count)["score"]
    return time.process_time() - start, sum(spent), score, torch.cat(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--queries", type=int, default=128)
    parser.add_argument("--quanda-queries", type=int, default=16)
    parser.add_argument("--only", choices=list(calls(Path())), help="time one explainer")
    args = parser.parse_args()
    torch.set_num_threads(1)
    few = min(args.quanda_queries, args.queries)
    with tempfile.TemporaryDirectory() as folder:
        card = yaml.safe_load(builtin_cards()["mnist_shortcut_detection"].read_text())
        card["train_dataset"]["limit"] = args.rows
        card["task_args"]["min_queries"] = args.queries
        bench = Benchmark.train(card | {"bench_save_dir": folder})
        peer, totals = in_quanda(bench, few), np.zeros(3)
        print(f"{args.rows} training rows; {args.queries} queries, {few} of them for quanda")
        print(
            f"| explainer | tdahub | quanda, {few} queries | quanda, scaled | ratio "
            "| rank correlation | tdahub's score | quanda's score |\n" + "|---" * 8 + "|"
        )
        for name, kwargs in calls(Path(folder) / "scratch").items():
            if args.only not in (None, name):
                continue
            cls = getattr(tdahub.explainers.wrappers, name)
            ours, _, _, our_rows = run(bench, cls, kwargs, args.queries)
            cls = getattr(quanda.explainers.wrappers, name)
            theirs, explaining, their_score, their_rows = run(peer, cls, kwargs, few)
            scaled = theirs + explaining * (args.queries / few - 1)
            pairs = zip(our_rows[:few], their_rows, strict=True)
            agreement = np.mean([spearmanr(a, b).statistic for a, b in pairs])
            our_score = bench.score(our_rows[:few], max_eval_n=few)["score"]
            totals += ours, theirs, scaled
            print(
                f"| {name} | {ours:.1f} | {theirs:.1f} | {scaled:.1f} | {scaled / ours:.1f} "
                f"| {agreement:.3f} | {our_score:.3f} | {their_score:.3f} |",
                flush=True,
            )
        ours, theirs, scaled = totals
        print(f"| total | {ours:.1f} | {theirs:.1f} | {scaled:.1f} | {scaled / ours:.1f} | | | |")


if __name__ == "__main__":
    main()
