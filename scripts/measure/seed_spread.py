"""Rebuild each ranked digits benchmark under three card seeds, and print how far scores move."""

import tempfile
from itertools import combinations
from statistics import mean

from tdahub import Benchmark
from tdahub.benchmarks import Comparison
from tdahub.config.builtin import builtin_cards
from tdahub.config.documents import read_yaml
from tdahub.explainers import EKFAC, GradDot, Similarity

SEEDS = (42, 43, 44)
METHODS = {"similarity": Similarity, "grad_dot": GradDot, "ekfac": EKFAC}
TASKS = (
    "class_detection",
    "subclass_detection",
    "mislabeling_detection",
    "shortcut_detection",
    "mixed_datasets",
    "linear_datamodeling",
)


def compare_under(task: str, seed: int) -> Comparison:
    card = read_yaml(builtin_cards()[f"digits_{task}"])
    with tempfile.TemporaryDirectory() as folder:
        bench = Benchmark.train({**card, "seed": seed, "bench_save_dir": folder})
        return bench.compare(METHODS, baselines=False)


def verdict(comparison: Comparison, a: str, b: str) -> int:
    """Return 1 or -1 if `a` is above or below `b` beyond noise, else 0."""
    _, low, high = comparison.difference(a, b)
    return (low > 0) - (high < 0)


def main() -> None:
    seeds = " | ".join(f"seed {seed}" for seed in SEEDS)
    print(f"| task | explainer | {seeds} | range | interval width |")
    print("|---" * (len(SEEDS) + 4) + "|")
    verdicts = []
    for task in TASKS:
        runs = [compare_under(task, seed) for seed in SEEDS]
        for name in METHODS:
            results = [run.results[name] for run in runs]
            scores = [result["score"] for result in results]
            width = mean(ci[1] - ci[0] for result in results if (ci := result.ci["score"]))
            cells = [f"{s:.3f} #{run.ranks[name]}" for s, run in zip(scores, runs, strict=True)]
            cells += [f"{max(scores) - min(scores):.3f}", f"{width:.3f}"]
            print(f"| {task} | {name} | {' | '.join(cells)} |", flush=True)
        verdicts += [{verdict(run, a, b) for run in runs} for a, b in combinations(METHODS, 2)]
    print(
        f"\nOf {len(verdicts)} pairs of explainers, {sum(len(v) == 1 for v in verdicts)} get the "
        f"same verdict under every seed, and {sum({1, -1} <= v for v in verdicts)} change order "
        "beyond noise."
    )


if __name__ == "__main__":
    main()
