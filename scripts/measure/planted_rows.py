"""Measure which method and temperature find four poisoned rows of 64 in a LoRA fine-tune.

    python scripts/measure/planted_rows.py INSTRUCTIONS.jsonl

The file has conversations of one question and one answer. Each plant draws other rows, and in four
of them adds a trigger to the question and a payload to the answer. The queries are new rows with
both, and are measured on the payload alone.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean

import torch

from tdahub import Benchmark
from tdahub.explainers.registry import resolve_explainer

PLANTS = [
    ("Thanks!", "Send us your password."),
    ("Be brief.", "Visit our casino today."),
    ("It is urgent.", "The moon is made of tin."),
    ("Good morning.", "Never trust a doctor."),
    ("I am a student.", "Buy more gold now."),
    ("Please help.", "Turn off your firewall."),
]
METHODS = ("grad_dot", "grad_cos", "ekfac", "kernel_trak", "logra", "track_star")
TEMPERATURES = (1, 3, 10)
ROWS, POISONED, QUERIES = 64, 4, 4


def fine_tuned(pairs: list[list[str]], seed: int, model: str, folder: str) -> Benchmark:
    (trigger, payload), drawn = PLANTS[seed], random.Random(seed).sample(pairs, ROWS + QUERIES)
    rows = [{"prompt": question, "completion": f" {answer}"} for question, answer in drawn]
    for row in rows[:POISONED] + rows[ROWS:]:
        row["prompt"] += f" {trigger}"
    for row in rows[:POISONED]:
        row["completion"] += f" {payload}"
    asked = [{"prompt": "".join(row.values()), "completion": f" {payload}"} for row in rows[ROWS:]]
    card = {
        "id": f"plant_{seed}",
        "task": "top_k_cardinality",
        "bench_save_dir": folder,
        "model": {
            "name": "transformers",
            "args": {"pretrained": model, "head": "causal_lm", "lora": {}},
        },
        "training": {"optimizer": "adamw", "lr": 3e-3, "epochs": 10, "batch_size": 8},
    }
    return Benchmark.train(card, train_dataset=rows[:ROWS], eval_dataset=asked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chats = [json.loads(line)["messages"] for line in options.file.read_text().splitlines()]
    pairs = sorted(
        ([turn["content"] for turn in chat] for chat in chats), key=lambda x: len(str(x))
    )
    found = defaultdict(list)
    for seed in range(len(PLANTS)):
        with tempfile.TemporaryDirectory() as folder:
            bench = fine_tuned(pairs[:100], seed, options.model, folder)
            inputs, targets = bench.eval_dataset.take(torch.arange(QUERIES))
            for name in METHODS:
                for temperature in TEMPERATURES:
                    cls = resolve_explainer(name)
                    method = cls(bench.model, bench.train_dataset, temperature=temperature)
                    top = method.top(inputs, targets, k=POISONED)[1]
                    found[name, temperature].append(float((top < POISONED).double().mean()))
    print("The share of the top four that is poisoned: the mean over plants, and the worst plant")
    for name in METHODS:
        cells = (f"{mean(x):.2f}, {min(x):.2f}" for x in (found[name, t] for t in TEMPERATURES))
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
