"""Fill a board with the built-in explainers, on the digits or the MNIST suite.

    python scripts/fill_leaderboard.py ./board [--suite mnist] [--fitted]

A new board pins the suite's ranked benchmarks, its LDS benchmark with sealed subsets added.
A board that exists, such as one on the Hub, is filled as it is.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from tdahub import Benchmark, explainers
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards
from tdahub.config.documents import read_yaml
from tdahub.errors import ExplainerError, TdahubError
from tdahub.leaderboard import Leaderboard
from tdahub.leaderboard.storage.base import names_a_repo

EXPLAINERS = [
    "Similarity", "GradDot", "GradCos", "TracIn", "Influence", "EKFAC", "KernelTRAK",
    "RepresenterPoints",
]  # fmt: skip
OPEN_TASKS = [
    "class_detection", "subclass_detection", "mislabeling_detection", "shortcut_detection",
    "mixed_datasets",
]  # fmt: skip


def sealed_benchmark(suite: str) -> Benchmark:
    """Build the suite's LDS card with as many sealed subsets as it has public ones."""
    card = read_yaml(builtin_cards()[f"{suite}_linear_datamodeling"])
    card["task_args"]["sealed_subsets"] = card["task_args"]["subsets"]
    return Benchmark.train(card | {"bench_save_dir": settings.home() / "sealed_benchmarks"})


def fitted_to_public_truth(board: Leaderboard) -> dict[str, Any]:
    """Return the least-squares solution on each sealed benchmark, which attributes nothing."""
    fitted = {}
    for bench_id, table in board.to_dict()["benchmarks"].items():
        if table["kind"] == "sealed":
            bench, queries = board.benchmark(bench_id)
            truth: Any = bench.ground_truth(queries)
            solution = torch.linalg.pinv(truth.masks.float()) @ truth.outcomes.mean(0).float()
            fitted[bench_id] = solution.T, queries.ids
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("board", help="a folder, or a Hub repo that is a board")
    parser.add_argument("--suite", choices=["digits", "mnist"], default="digits")
    parser.add_argument("--max-eval-n", type=int, default=1000, help="queries of a new board")
    parser.add_argument("--explainers", nargs="+", choices=EXPLAINERS, default=EXPLAINERS)
    parser.add_argument("--fitted", action="store_true", help="add an entry that cheats")
    parser.add_argument("--sealed", action="append", help="as for tdahub leaderboard review")
    args = parser.parse_args()

    if not (names_a_repo(args.board) or Path(args.board, "board.json").expanduser().exists()):
        suite: list[Benchmark | str] = [f"{args.suite}_{task}" for task in OPEN_TASKS]
        suite.insert(0, sealed_benchmark(args.suite))
        title = f"Training data attribution on {args.suite.replace('mnist', 'MNIST')}"
        Leaderboard.init(args.board, suite, title=title, max_eval_n=args.max_eval_n)
    board = Leaderboard(args.board)
    there = board.to_dict()["entries"]
    for name in (name for name in args.explainers if name not in there):
        try:
            receipt = board.submit(name, getattr(explainers, name))
            print(f"{name}: pull request {receipt.pull}", file=sys.stderr)
        except ExplainerError as error:
            print(f"{name}: {error}", file=sys.stderr)
    if args.fitted and (name := "Least squares on the public truth") not in there:
        board.submit(name, attributions=fitted_to_public_truth(board), method="A cheat, for show.")
    for verdict in board.review(args.sealed):
        print(f"Pull request {verdict.pull}: {verdict.status}", file=sys.stderr)
    print(board.render())


if __name__ == "__main__":
    try:
        main()
    except TdahubError as error:
        sys.exit(f"Error: {error}")
