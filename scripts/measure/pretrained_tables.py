"""Build a benchmark on a pretrained model, and print its table, file sizes and CPU time.

Usage: python scripts/measure/pretrained_tables.py FILE. It is a card, such as those in cards/, or
a JSON Lines file of conversations, whose card `tdahub init` writes and this cuts to one CPU core.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tdahub import Benchmark
from tdahub.config.documents import read_yaml
from tdahub.explainers import BM25, EKFAC, DataInf, GradCos, GradDot, InputSimilarity, Random

QUERIES = 20


def chat_card(data: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "card.yaml")
        subprocess.run([sys.executable, "-m", "tdahub", "init", data, "--out", path], check=True)
        card = read_yaml(path)
    card["train_dataset"]["limit"] = card["eval_dataset"]["limit"] = 80
    card["model"]["args"] |= {"freeze": 28, "max_length": 80}
    card["training"] |= {"epochs": 2, "batch_size": 8, "num_checkpoints": 1}
    card["task_args"]["subsets"] = 30
    return card


if __name__ == "__main__":
    file = Path(sys.argv[1])
    bench = Benchmark.train(chat_card(file) if file.suffix == ".jsonl" else file, workers=1)
    print(f"Built in {time.process_time():.0f} CPU seconds: {bench.sanity_check()}", flush=True)
    for path in (bench.checkpoints[-1], bench.path / "frozen.safetensors"):
        print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB", flush=True)
    # On images, each pass over the rows runs the frozen blocks again, so fewer methods are run.
    methods = {"grad_cos": GradCos, "pixels": InputSimilarity}
    if bench.tokenizer:
        methods = {"bm25": BM25, "grad_dot": GradDot, "ekfac": EKFAC, "data_inf": DataInf}
    comparison = bench.compare({"random": Random, **methods}, baselines=False, max_eval_n=QUERIES)
    print(comparison.to_markdown())
    print(f"{len(bench.queries(QUERIES))} queries, {time.process_time():.0f} CPU seconds in all")
