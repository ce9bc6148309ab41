"""CPU seconds, on one thread, to score LDS on more subsets and to review longer backlogs."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tdahub import Benchmark
from tdahub.leaderboard import Leaderboard
from tdahub.metrics import LDS, SubsetTruth, compute_metrics
from tdahub.testing import local_hub

QUERIES, ROWS = 200, 5000
CARD = {
    "id": "growth",
    "task": "class_detection",
    "model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 10}},
    "training": {"optimizer": "adam", "lr": 0.05, "epochs": 8},
    "train_dataset": {"source": "builtin:digits", "split": "train", "limit": 300},
    "eval_dataset": {"source": "builtin:digits", "split": "test"},
}


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def lds(subsets: int, correlation: str) -> float:
    rng = np.random.default_rng(0)
    masks = rng.integers(0, 2, (subsets, ROWS), dtype=bool)
    truth = SubsetTruth(torch.from_numpy(masks), torch.randn(1, subsets, QUERIES))
    rows = torch.randn(QUERIES, ROWS)
    return seconds(partial(compute_metrics, None, rows, truth, metrics=LDS(correlation)))


def review(entries: int, bench: Benchmark, location: str, home: Path) -> float:
    """The entries are random, so nearly all of them tie, which is the most work to rank."""
    os.environ["TDAHUB_HOME"] = str(home)  # no score is cached
    members = [bench if Path(location).is_absolute() else "keeper/growth"]
    board = Leaderboard.init(location, members, max_eval_n=QUERIES, token="keeper")
    ids = bench.queries(QUERIES).ids
    for number in range(entries):
        matrix = torch.randn(len(ids), len(bench.train_dataset))
        author = Leaderboard(location, token=f"user{number}")
        author.submit(f"entry{number}", attributions={"growth": (matrix, ids)})
    took = seconds(board.review)
    assert len(board.show()["growth"]) == entries
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, nargs="*", default=[500, 2000, 5000, 20_000])
    parser.add_argument("--entries", type=int, nargs="*", default=[10, 90, 100, 900])
    parser.add_argument("--hub", action="store_true", help="keep the boards on a loopback Hub")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for subsets in args.subsets:
        times = (f"{name} {lds(subsets, name):.2f}" for name in ("spearman", "kendall"))
        print(f"LDS, {subsets:,} subsets: {', '.join(times)}", flush=True)
    with tempfile.TemporaryDirectory() as folder, local_hub():
        bench = Benchmark.train(CARD | {"bench_save_dir": folder})
        bench.push_to_hub("keeper/growth", token="keeper")
        for entries in args.entries:
            location = f"{'keeper' if args.hub else folder}/board{entries}"
            took = review(entries, bench, location, Path(folder, f"home{entries}"))
            print(f"Review, {entries:,} entries: {took:.2f}", flush=True)


if __name__ == "__main__":
    main()
