"""Print a suite's table with the native methods, tuned. Its costs are CPU seconds."""

import argparse
import time

import torch

from tdahub.benchmarks import SuiteComparison, compare_suite
from tdahub.explainers.registry import resolve_explainer
from tdahub.results.plots import ACCENT, MISS, MUTED, styled

METHODS = (
    "similarity", "representer_points", "grad_dot", "grad_cos", "trac_in", "data_inf", "ekfac",
    "influence", "kernel_trak", "logra", "track_star", "source", "unrolled",
)  # fmt: skip
# Each of its trials replays the training, so its temperature alone is tuned.
FIXED = {"source": {"segments": 3}}


def draw(found: SuiteComparison, path: str) -> None:
    """Give each benchmark a panel, with each method's default and tuned score."""
    names = METHODS[::-1]
    with styled(8.5, 6.6) as figure:
        panels = list(figure.subplots(2, 3, sharey=True).flat)
        for axes, (bench, (first, *_)) in zip(panels, found.comparisons.items(), strict=False):
            baselines = first.results.keys() & first.baselines
            trivial = max(found.score(bench, name)[0] for name in baselines)
            axes.axvline(trivial, color=MISS, linestyle="--", linewidth=1, label="best trivial")
            for suffix, color, shift in (("", MUTED, 0.17), (" tuned", ACCENT, -0.17)):
                rows = [row for row, name in enumerate(names) if name + suffix in first.results]
                mean, low, high = zip(
                    *(found.score(bench, names[row] + suffix) for row in rows), strict=True
                )
                places = [row + shift for row in rows]
                axes.hlines(places, low, high, color=color, linewidth=1)
                axes.plot(mean, places, "o", ms=3.5, color=color, label=suffix[1:] or "default")
            axes.set(title=bench, yticks=range(len(names)), yticklabels=names)
            axes.grid()
        for axes in panels[len(found.comparisons) :]:
            axes.remove()
        figure.supxlabel("Score, with its 95 % interval. Higher is better.", size=9)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="+")
    parser.add_argument("-e", "--explainer", action="append", help="by default, all")
    parser.add_argument("--card-seeds", type=int, default=1)
    parser.add_argument("--max-eval-n", type=int, default=100)
    parser.add_argument("--no-tune", action="store_true")
    parser.add_argument("--json", help="also write the results to this file")
    parser.add_argument("--picture", help="also draw a tuned suite in this file")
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
    if args.picture:
        draw(found, args.picture)


if __name__ == "__main__":
    main()
