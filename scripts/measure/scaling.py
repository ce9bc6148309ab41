"""Time and peak memory of build, explain and score, on MNIST at one size and at ten times that.

Each figure is a fresh process on one thread. Seconds and memory count from after its imports, and
so include loading and verifying the bundle. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

STEPS = ("build", "explain", "score")
TASKS: dict[str, dict[str, Any]] = {
    "shortcut_detection": {"label": 0, "fraction": 0.5, "size": 8},
    "mislabeling_detection": {"fraction": 0.1},
    "linear_datamodeling": {"subsets": 20},
}


def card(task: str, rows: int) -> dict[str, Any]:
    mnist = {"source": "ylecun/mnist", "transforms": [{"normalize": {"mean": 0.5, "std": 0.5}}]}
    return {
        "id": "scaled",
        "task": task,
        "task_args": TASKS[task],
        "model": {"name": "mlp", "args": {"in_features": 784, "hidden": [32], "num_outputs": 10}},
        "training": {"optimizer": "adam", "lr": 0.003, "epochs": 3, "batch_size": 64},
        "train_dataset": mnist | {"split": "train", "limit": rows},
        "eval_dataset": mnist | {"split": "test", "limit": 2000},
        "bench_save_dir": ".",
    }


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def measure(step: str, task: str, rows: int, explainer: str) -> dict[str, float]:
    import datasets  # noqa: F401 (imports are the same at every size, and are left out)
    import torch._dynamo  # noqa: F401 (an optimizer imports it)

    from tdahub import Benchmark
    from tdahub.benchmarks.build.builder import build_bundle
    from tdahub.benchmarks.core.stages import BuildOptions
    from tdahub.config.card import load_card
    from tdahub.explainers.registry import resolve_explainer
    from tdahub.training.workers import Workers

    cls = resolve_explainer(explainer)
    started, resident = time.process_time(), megabytes("VmRSS")
    if step == "build":
        build_bundle(load_card(card(task, rows)), BuildOptions(Path("scaled"), workers=Workers(1)))
    elif step == "explain":
        Benchmark.explain("./scaled", cls)
    else:
        Benchmark.load_pretrained("./scaled").evaluate(cls, use_cached_expl=True)
    return {"seconds": time.process_time() - started, "mb": megabytes("VmHWM") - resident}


def measure_apart(task: str, rows: int, explainer: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
        variables = os.environ | threads | {"TDAHUB_HOME": scratch}
        command = [sys.executable, str(Path(__file__).resolve()), "--explainer", explainer]
        command += ["--tasks", task, "--rows", str(rows), "--step"]
        return [
            json.loads(subprocess.check_output([*command, step], cwd=scratch, env=variables))
            for step in STEPS
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", type=int, default=6000, help="The smaller size.")
    parser.add_argument("--explainer", default="grad_dot")
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        print(json.dumps(measure(options.step, options.tasks[0], options.rows, options.explainer)))
        return
    sizes = (options.rows, 10 * options.rows)
    at = "at {:,} → {:,} rows".format(*sizes)
    print(f"| task | step | CPU seconds {at} | ratio | peak MB {at} | ratio |")
    print("|---" * 6 + "|")
    for task in options.tasks:
        runs = [measure_apart(task, rows, options.explainer) for rows in sizes]
        for step, small, large in zip(STEPS, *runs, strict=True):
            cells = [
                f"{small[key]:{form}} → {large[key]:{form}} | {large[key] / small[key]:.1f}"
                for key, form in (("seconds", ".1f"), ("mb", ",.0f"))
            ]
            print(f"| {task} | {step} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
