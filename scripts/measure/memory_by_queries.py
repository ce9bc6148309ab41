"""Show that the memory of `evaluate` does not grow with the number of queries.

Each figure is the peak resident size of a fresh process that loads a benchmark and evaluates one
explainer on it. Linux only.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path


def measure(bench_id: str, explainer: str, queries: int) -> dict[str, float]:
    from tdahub import Benchmark
    from tdahub.explainers.registry import resolve_explainer

    bench = Benchmark.load_pretrained(bench_id)
    started = time.process_time()
    result = bench.evaluate(resolve_explainer(explainer), max_eval_n=queries)
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {
        "queries": result.n_queries,
        "examples": len(bench.train_dataset),
        "gb": peak_kib * 1024 / 1e9,
        "seconds": time.process_time() - started,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--benchmark", default="mnist_shortcut_detection")
    parser.add_argument("--explainers", nargs="+", default=["random", "similarity", "grad_dot"])
    parser.add_argument("--queries", nargs="+", type=int, default=[1000])
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.benchmark, options.explainers[0], options.queries[0])))
        return
    subprocess.run([sys.executable, "-m", "tdahub", "verify", options.benchmark], check=True)
    print("| explainer | queries × examples | peak GB | ratio to the first | CPU seconds |")
    print("|---|---|---|---|---|")
    for explainer in options.explainers:
        first = None
        for queries in options.queries:
            command = [sys.executable, __file__, "--one", "--benchmark", options.benchmark]
            command += ["--explainers", explainer, "--queries", str(queries)]
            run = json.loads(subprocess.check_output(command))
            first = first or run["gb"]
            print(
                f"| {explainer} | {run['queries']:,} × {run['examples']:,} | {run['gb']:.2f} "
                f"| {run['gb'] / first:.2f} | {run['seconds']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
