"""Time one half-subset of an instruction-tuning benchmark, in CPU seconds on one thread.

The model is SmolLM2-135M-Instruct with LoRA on its top 8 blocks. It trains for 2 epochs on 192 rows
of GSM8K that have at most 112 tokens, and is measured on 8 queries. The frozen blocks run once for
all subsets of a build, and are not timed.
"""

import argparse
import time
from dataclasses import replace
from functools import cache

import torch

from tdahub.benchmarks.build.ingredients import prepare
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.config.card import load_card
from tdahub.config.training import Training
from tdahub.training.retraining import Retraining, Run

MODEL = {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "head": "causal_lm"}
GSM8K = {"source": "openai/gsm8k", "config": "main", "max_tokens": 112}
RECIPE = {"optimizer": "adamw", "lr": 1e-3, "epochs": 2, "batch_size": 8}


@cache
def _retraining(rows: int) -> Retraining:
    card = {
        "id": "gsm8k",
        "task": "linear_datamodeling",
        "model": {"name": "transformers", "args": MODEL | {"freeze": 22, "lora": {}}},
        "training": RECIPE,
        "train_dataset": GSM8K | {"split": "train", "limit": rows},
        "eval_dataset": GSM8K | {"split": "test", "limit": 8},
    }
    prepared, _ = prepare(task_for(load_card(card)), UserObjects())
    return prepared.retraining().with_frozen_layers_run()


def half_subset(precision: str, rows: int = 192) -> float:
    """Return the CPU seconds that a worker spends on one subset of so many `rows`."""
    retraining = replace(_retraining(rows), recipe=Training(**RECIPE, precision=precision))
    started = time.process_time()
    (outcome,) = retraining.run((Run(torch.ones(rows, dtype=torch.bool), seed=0),))
    assert outcome.converged
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rows", type=int, default=192)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for precision in options.precision:
        print(f"{precision}: {half_subset(precision, options.rows):.1f} s", flush=True)


if __name__ == "__main__":
    main()
