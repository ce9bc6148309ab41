"""Print a suite's table with every native method, tuned. Its costs are CPU seconds."""

import argparse
import time

import torch

from tdahub.benchmarks import compare_suite
from tdahub.explainers.registry import resolve_explainer

METHODS = (
    "similarity", "representer_points", "grad_dot", "grad_cos", "trac_in", "data_inf", "ekfac",
    "influence", "kernel_trak", "source", "unrolled",
)  # fmt: skip
# Each of its trials would replay the training, so it keeps its defaults.
FIXED = {"source": {"segments": 3, "samples": 2}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="+")
    parser.add_argument("-e", "--explainer", action="append", help="by default, all")
    parser.add_argument("--card-seeds", type=int, default=1)
    parser.add_argument("--max-eval-n", type=int, default=100)
    parser.add_argument("--no-tune", action="store_true")
    parser.add_argument("--json", help="also write the results to this file")
    args = parser.parse_args()
    torch.set_num_threads(1)
    time.perf_counter = time.process_time  # so that other work on the machine does not count
    names = args.explainer or METHODS
    methods = {name: (resolve_explainer(name), FIXED.get(name)) for name in names}
    found = compare_suite(
        args.ids, methods, tune=not args.no_tune, card_seeds=args.card_seeds,
        max_eval_n=args.max_eval_n, workers=1,
    )  # fmt: skip
    print(found.table("markdown"))
    if args.json:
        found.to_json(args.json)


if __name__ == "__main__":
    main()
