"""Measure how far the scores of shipped benchmarks move under other instruction sets.

Each setting runs in a process of its own, with an empty TDAHUB_HOME, so nothing is reused. A cell
is the move from the stored score on the same queries, beside half of the stored interval.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

from tdahub.config.builtin import expand_suites

SETTINGS = ("ATEN_CPU_CAPABILITY=default", "ATEN_CPU_CAPABILITY=avx2", "ONEDNN_MAX_CPU_ISA=AVX2")


def moves(name: str, methods: list[str], queries: int) -> dict[str, object]:
    from tdahub import Benchmark
    from tdahub.explainers.registry import resolve_explainer

    bench = Benchmark.load_pretrained(name, workers=1)
    held, found = bench.results(), {}
    for method in filter(held.__contains__, methods):
        now = bench.evaluate(resolve_explainer(method), held[method].expl_kwargs, None, queries)
        low, high = held[method].ci["score"]
        found[method] = abs(now["score"] - held[method].first(queries)["score"]), (high - low) / 2
    return {"fingerprint": bench.fingerprint, "moves": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="+", metavar="ID", help="suites or shipped benchmarks")
    parser.add_argument("-e", dest="methods", action="append", help="by default ekfac and unrolled")
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--setting", dest="settings", action="append", metavar="NAME=VALUE")
    parser.add_argument("--here", action="store_true", help="run under the present variables")
    args = parser.parse_args()
    names, methods = expand_suites(args.ids), args.methods or ["ekfac", "unrolled"]
    if args.here:
        return print(json.dumps({name: moves(name, methods, args.queries) for name in names}))
    runs, settings = [], args.settings or SETTINGS
    for setting in settings:
        with tempfile.TemporaryDirectory() as home:
            variables = os.environ | dict([setting.split("=")]) | {"TDAHUB_HOME": home}
            command = [sys.executable, *sys.argv, "--here"]
            runs.append(json.loads(subprocess.check_output(command, env=variables)))
    print(f"| Benchmark | Method | {' | '.join(settings)} | half of the interval |")
    for name in names:
        assert len({run[name]["fingerprint"] for run in runs}) == 1, name
        for method, (_, half) in runs[0][name]["moves"].items():
            cells = " | ".join(f"{run[name]['moves'][method][0]:.1g}" for run in runs)
            print(f"| `{name}` | `{method}` | {cells} | {half:.2g} |")


if __name__ == "__main__":
    main()
