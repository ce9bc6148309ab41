"""Fill the index of a tiny language model at two sizes, and ask it a question from a new process.

The model is a random GPT-2 of two blocks of width 64, on rows of 16 random tokens. Each step runs
in a process of its own. Times are CPU seconds on one thread, and a question's by the clock too.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import torch
from language_models import as_queries, as_rows, timed
from transformers import GPT2Config, GPT2LMHeadModel

from tdahub.explainers import TrackStar


def step(rows: int, folder: str, what: str) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=64, n_layer=2, n_head=4)
    model, tokens = GPT2LMHeadModel(config), torch.randint(256, (rows, 16))
    with timed(f"  {what}"):
        method = TrackStar(model, as_rows(tokens), index=folder)
    start = time.perf_counter()
    with timed("  a question"):
        best = method.top(*as_queries(tokens[7:8]), k=100)[1]
    assert best[0, 0] == 7
    seconds = time.perf_counter() - start
    print(f"  by the clock, {seconds:.2f} s; {method.stored_bytes / rows:,.0f} bytes a row")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", nargs=3, help=argparse.SUPPRESS)
    if given := parser.parse_args().step:
        step(int(given[0]), *given[1:])
        return
    for rows in (10_000, 100_000):
        print(f"{rows:,} rows", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for what in ("filling", "loading"):
                subprocess.run(
                    [sys.executable, __file__, "--step", str(rows), folder, what], check=True
                )


if __name__ == "__main__":
    main()
