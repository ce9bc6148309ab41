"""Plot each built-in method's LDS on digits against its CPU seconds, so that ensembles pay.

    python scripts/measure/score_by_cost.py docs/images/score_by_cost.png

Arguments are the defaults. The figures are kept beside the picture as JSON while it runs, so a
second call goes on from there; delete that file to measure anew.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

from tdahub import Benchmark
from tdahub.explainers.registry import resolve_explainer
from tdahub.results.plots import ACCENT

CARDS = {
    "digits_linear_datamodeling": "Fresh runs on halves",
    "digits_fixed_lds_99": "A fixed run without 1 % of the rows",
}
NAMES = "input_similarity similarity representer_points grad_dot grad_cos trac_in data_inf ekfac"
METHODS = {name: (name, {}) for name in [*NAMES.split(), "kernel_trak", "influence"]}
METHODS["influence, cg"] = ("influence", {"solver": "cg"})
METHODS |= {"source": ("source", {}), "unrolled": ("unrolled", {"members": 0})}
MEMBERS = {f"{k} members": ("unrolled", {"members": k}) for k in (2, 8, 50)}


def measure(kept: Path, queries: int) -> dict[str, dict[str, list[float]]]:
    """Return the seconds, the score and its interval, by card and method."""
    found = json.loads(kept.read_text()) if kept.exists() else {card: {} for card in CARDS}
    for card, members in zip(CARDS, (MEMBERS, {}), strict=True):
        bench = Benchmark.load_pretrained(card, workers=1)
        bench.evaluate(resolve_explainer("source"), max_eval_n=2)  # pays for the imports
        for label, (name, kwargs) in (METHODS | members).items():
            if label not in found[card]:
                start = time.process_time()
                result = bench.evaluate(resolve_explainer(name), kwargs, max_eval_n=queries)
                seconds = time.process_time() - start
                found[card][label] = [seconds, result["score"], *result.ci["score"]]
                kept.write_text(json.dumps(found))
            line = "| {} | {} | {:.2f} s | {:.3f} [{:.3f}, {:.3f}] |"
            print(line.format(card, label, *found[card][label]), flush=True)
    return found


def draw(found: dict[str, dict[str, list[float]]], path: Path) -> None:
    figure = Figure((11, 5), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(CARDS), sharex=True, sharey=True)
    for axes, (card, title) in zip(panels, CARDS.items(), strict=True):
        ensembles = [found[card][label][:2] for label in MEMBERS if label in found[card]]
        axes.plot(*zip(*ensembles, strict=True), color=ACCENT, linewidth=1)
        for index, (label, (seconds, score, *ends)) in enumerate(found[card].items()):
            color = ACCENT if label in ("unrolled", *MEMBERS) else f"C{1 + index % 9}"
            marker = "o" if label in MEMBERS else "sD^vP"[index % 5]
            axes.plot([seconds] * 2, ends, color=color, linewidth=1)
            axes.plot(
                seconds, score, marker, color=color, label=None if label in MEMBERS else label
            )
            if label in MEMBERS:
                axes.text(seconds, ends[1] + 0.015, label, color=color, size=8, ha="center")
        axes.set(xscale="log", xlabel="CPU seconds", title=f"{title}\n{card}")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("LDS, with its 95 % interval")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--queries", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)
    draw(measure(options.picture.with_suffix(".json"), options.queries), options.picture)


if __name__ == "__main__":
    main()
