"""Show that `Unrolled` keeps to its budget at ten times the steps. Linux only.

Each figure is how far the resident size of a fresh process rises while it evaluates.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def resident(key: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) / 2**20


def measure(epochs: int, memory_gb: float) -> str:
    import torch

    from tdahub import Benchmark
    from tdahub.explainers import GradDot, Unrolled

    torch.set_num_threads(1)
    args = {"in_features": 64, "hidden": [384, 384], "num_outputs": 10, "activation": "gelu"}
    with tempfile.TemporaryDirectory() as folder:
        card = {
            "id": "steps",
            "task": "class_detection",
            "bench_save_dir": folder,
            "model": {"name": "mlp", "args": args},
            "training": {"epochs": epochs, "batch_size": 50, "scheduler": "linear"}
            | {"optimizer_kwargs": {"eps_root": 1e-6}},
            "train_dataset": {"source": "builtin:digits", "split": "train"},
            "eval_dataset": {"source": "builtin:digits", "split": "test"},
        }
        bench = Benchmark.train(card, workers=1)
        bench.evaluate(GradDot, max_eval_n=2)  # pays for the imports
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, start = resident("VmRSS"), time.process_time()
        bench.evaluate(Unrolled, {"memory_gb": memory_gb}, max_eval_n=8)
        rise, seconds = resident("VmHWM") - before, time.process_time() - start
        steps = epochs * len(bench.train_dataset) // 50
        states = 3 * steps * sum(weight.nbytes for weight in bench.model.parameters()) / 2**30
    return f"| {steps} | {states:.2f} | {rise:.2f} | {seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-gb", type=float, default=0.25)
    parser.add_argument("--epochs", type=int, help="measure one run, in this process")
    options = parser.parse_args()
    if options.epochs:
        print(measure(options.epochs, options.memory_gb))
        return
    print("| steps | GB of all states | rise in GB | CPU seconds |\n|---|---|---|---|", flush=True)
    for epochs in ("2", "20"):
        subprocess.run([sys.executable, *sys.argv, "--epochs", epochs], check=True)


if __name__ == "__main__":
    main()
