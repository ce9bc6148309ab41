"""Time every gradient method on Pythia-14M with LoRA, at two sizes, in Python and by command.

    python scripts/measure/speed_methods.py [NAME ...]

The rows are blocks of 32 tokens of WikiText. Times are CPU seconds on one thread. The command's
include starting Python, loading the benchmark and scoring it.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

import torch

from tdahub import Benchmark
from tdahub.explainers.registry import resolve_explainer

METHODS = "grad_dot grad_cos trac_in data_inf ekfac kernel_trak logra track_star astra source"
SIZES, QUERIES = (16, 160), 2


def build(rows: int, folder: str) -> Benchmark:
    data = {"source": "Salesforce/wikitext", "config": "wikitext-2-raw-v1", "blocks": {"size": 32}}
    model = {"pretrained": "EleutherAI/pythia-14m", "head": "causal_lm", "lora": {}}
    card = {
        "id": f"rows_{rows}",
        "task": "top_k_cardinality",
        "bench_save_dir": folder,
        "model": {"name": "transformers", "args": model},
        "training": {"optimizer": "adamw", "lr": 1e-3, "epochs": 1, "batch_size": 8},
        "train_dataset": data | {"split": "validation", "limit": rows},
        "eval_dataset": data | {"split": "test", "limit": 16},
    }
    return Benchmark.train(card)


def seconds(bench: Benchmark, name: str) -> tuple[float, float]:
    start = time.process_time()
    bench.evaluate(resolve_explainer(name), max_eval_n=QUERIES)
    in_python, before = time.process_time() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    command = ["tdahub", "evaluate", str(bench.path), "-e", name, "--max-eval-n", str(QUERIES)]
    command += ["--no-baselines", "--no-cost"]
    subprocess.run(
        command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return in_python, sum(after[:2]) - sum(before[:2])


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        benches = [build(rows, folder) for rows in SIZES]
        print(
            f"| Method | Python, {SIZES[0]} rows | {SIZES[1]} | Command, {SIZES[0]} | {SIZES[1]} |"
        )
        for name in sys.argv[1:] or METHODS.split():
            in_python, by_command = zip(*(seconds(bench, name) for bench in benches), strict=True)
            cells = " | ".join(f"{value:.1f}" for value in (*in_python, *by_command))
            print(f"| `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
