"""bergson's side of speed_engine.py and trackstar_agreement.py. It runs in bergson's own Python."""

import sys
import tempfile
import time
from typing import Any

import torch
import transformers
from bergson import GradientProcessor, IndexConfig, collect_gradients
from datasets import Dataset


def build(model: Any, tokens: torch.Tensor, rows_a_batch: int, folder: str) -> float:
    """Index the linear layers of the blocks at rank 16, and return the CPU seconds."""
    data = Dataset.from_dict(
        {"input_ids": tokens.tolist(), "length": [tokens.shape[1]] * len(tokens)}
    )
    batches = [rows.tolist() for rows in torch.arange(len(tokens)).split(rows_a_batch)]
    config = IndexConfig(run_path=f"{folder}/index", projection_dim=16)
    start = time.process_time()
    collect_gradients(model, data, GradientProcessor(projection_dim=16), config, batches=batches)
    return time.process_time() - start


def time_build(work: dict[str, Any]) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        work["name"], revision=work["revision"], dtype=getattr(torch, work["precision"])
    )
    # As its own set-up does, so that no weight's gradient is formed.
    model.eval().requires_grad_(False).get_input_embeddings().requires_grad_(True)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as folder:
        build(model, work["tokens"][:1, :4], 1, first)
        print(build(model, work["tokens"], work["rows_a_batch"], folder))


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"time": time_build}[sys.argv[1]](torch.load(sys.argv[2]))
