"""Fill a board with the built-in explainers, on a core suite.

    python scripts/fill_leaderboard.py ./board [--suite mnist] [--fitted] [--picture FILE]

A new board pins the suite's shipped benchmarks, and shows their stored results. With --fitted, its
LDS benchmark is built here with sealed subsets, and so has none.
A board that exists, such as one on the Hub, is filled as it is.
"""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from tdahub import Benchmark, explainers
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards, builtin_suites
from tdahub.config.documents import read_yaml
from tdahub.errors import ExplainerError, TdahubError
from tdahub.leaderboard import Leaderboard
from tdahub.leaderboard.place import names_a_repo

EXPLAINERS = ["Similarity", "GradDot", "GradCos", "TracIn", "EKFAC", "KernelTRAK", "Unrolled"]


def sealed_benchmark(name: str, workers: int | None) -> Benchmark:
    """Build an LDS card with as many sealed subsets as it has public ones, and audit it."""
    card = read_yaml(builtin_cards()[name])
    card["task_args"]["sealed_subsets"] = card["task_args"]["subsets"]
    card["bench_save_dir"] = settings.home() / "sealed_benchmarks"
    bench = Benchmark.train(card, workers=workers)
    bench.audit(["ekfac"], save=True)
    return bench


def draw(page: Path, picture: Path) -> None:
    """Save the top of the page as Chromium shows it."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("Error: --picture needs chromium on the path.")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        tab = browser.new_page(viewport={"width": 1120, "height": 800}, offline=True)
        tab.goto(page.absolute().as_uri())
        tab.screenshot(path=picture)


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
    parser.add_argument("--explainers", nargs="+", choices=explainers.__all__, default=EXPLAINERS)
    parser.add_argument("--fitted", action="store_true", help="add an entry that cheats")
    parser.add_argument("--sealed", action="append", help="as for tdahub leaderboard review")
    parser.add_argument("--workers", type=int, help="processes that retrain")
    parser.add_argument("--picture", type=Path, help="also save the page as this PNG")
    args = parser.parse_args()

    if not (names_a_repo(args.board) or Path(args.board, "board.json").expanduser().exists()):
        lds, names = f"{args.suite}_linear_datamodeling", builtin_suites()[f"{args.suite}_core"]
        sealed = {lds: sealed_benchmark(lds, args.workers)} if args.fitted else {}
        suite = [sealed.get(name, name) for name in names]
        title = f"Training data attribution on {args.suite}_core"
        Leaderboard.init(args.board, suite, title=title)
    board = Leaderboard(args.board)
    there = board.to_dict()["entries"]
    for name in (name for name in args.explainers if name not in there):
        try:
            receipt = board.submit(name, getattr(explainers, name), workers=args.workers)
            print(f"{name}: pull request {receipt.pull}", file=sys.stderr)
        except ExplainerError as error:
            print(f"{name}: {error}", file=sys.stderr)
    if args.fitted and (name := "Least squares on the public truth") not in there:
        board.submit(name, attributions=fitted_to_public_truth(board), method="A cheat, for show.")
    for verdict in board.review(args.sealed, workers=args.workers):
        print(f"Pull request {verdict.pull}: {verdict.status}", file=sys.stderr)
    print(page := board.render())
    if args.picture:
        draw(page, args.picture)


if __name__ == "__main__":
    try:
        main()
    except TdahubError as error:
        sys.exit(f"Error: {error}")
