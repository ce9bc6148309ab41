"""Show how far the effects of dropped rows add up in a fixed run, as LDS takes for granted.

    python scripts/measure/additivity.py mnist_fixed_lds_99

It scores an oracle that retrains without each half of a drop of 1 %, and adds the two effects.
"""

import argparse

import torch
from scipy.stats import spearmanr

from tdahub import Benchmark


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card")
    parser.add_argument("--drops", type=int, default=16)
    options = parser.parse_args()
    bench = Benchmark.load_pretrained(options.card, workers=1)
    size, random = len(bench.train_dataset), torch.Generator().manual_seed(0)
    ranks, half = torch.rand(options.drops, size, generator=random).argsort(1), size // 200
    first, both = ranks >= half, ranks >= 2 * half
    keep = torch.cat([first, both | ~first, both])
    one, other, together = bench.retrain(keep, bench.queries(100), run="fixed")[0].chunk(3)
    scores = [spearmanr(x, y).statistic for x, y in zip((one + other).T, together.T, strict=True)]
    print(f"{options.card}: the oracle's LDS is {sum(scores) / len(scores):.2f}")


if __name__ == "__main__":
    main()
