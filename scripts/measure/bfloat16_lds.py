"""Score gradient methods in float32 and in bfloat16 on one benchmark's test queries."""

import argparse

import torch

from tdahub import Benchmark
from tdahub.explainers.registry import resolve_explainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", nargs="?", default="sst2_tiny_linear_datamodeling")
    parser.add_argument("-e", "--explainer", action="append")
    options = parser.parse_args()
    torch.set_num_threads(1)
    bench = Benchmark.load_pretrained(options.card, workers=1)
    for name in options.explainer or ("grad_dot", "ekfac", "kernel_trak", "track_star"):
        cls, precisions = resolve_explainer(name), ("float32", "bfloat16")
        scores = (
            bench.evaluate(cls, {"precision": x}, max_eval_n=100)["score"] for x in precisions
        )
        print(f"| `{name}` | {' | '.join(f'{score:.3f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
