"""Score TRAK, D-TRAK, EK-FAC and the pixels on diffusion cards, each at its defaults."""

import argparse
import time

from tdahub import Benchmark
from tdahub.config.builtin import expand_suites
from tdahub.explainers.registry import resolve_explainer

METHODS = {
    "EK-FAC": ("ekfac", {}),
    "TRAK": ("kernel_trak", {}),
    "D-TRAK": ("kernel_trak", {"features": "output_norm"}),
    "pixel distance": ("neighbour_labels", {"among": "none"}),
    "pixel cosine": ("input_similarity", {}),
}


def report(bench: Benchmark) -> None:
    for label, (name, arguments) in METHODS.items():
        started = time.process_time()
        result = bench.evaluate(resolve_explainer(name), arguments)
        seconds = time.process_time() - started
        scores = f"{result['score']:.3f}, ceiling {result['noise_ceiling']:.3f}"
        print(f"{bench.config.id}, {label}: {scores}, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", default=["diffusion_core"], help="cards or suites")
    for card in expand_suites(parser.parse_args().ids):
        report(Benchmark.load_pretrained(card))
