"""Count how often two copies of Random differ on data selection, and give some real gaps."""

import argparse

import torch

from tdahub import Benchmark, Comparison
from tdahub.explainers import EKFAC, GradDot, Random


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="+")
    parser.add_argument("--pairs", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.ids:
        bench, apart = Benchmark.load_pretrained(name, workers=1), 0
        for pair in range(args.pairs):  # No two pairs share a copy.
            copies = {str(i): bench.evaluate(Random, seed=2 * pair + i) for i in range(2)}
            _, low, high = Comparison(copies).difference("0", "1")
            apart += not low <= 0 <= high
        print(f"{name}: {apart} of {args.pairs} pairs of Random differ beyond noise")
        real = bench.compare({"ekfac": EKFAC, "grad_dot": GradDot})
        for other in ("grad_dot", "input_similarity", "random"):
            gap, low, high = real.difference("ekfac", other)
            print(f"  ekfac less {other}: {gap:.3f} [{low:.3f}, {high:.3f}]", flush=True)


if __name__ == "__main__":
    main()
