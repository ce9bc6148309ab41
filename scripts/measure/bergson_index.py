"""bergson's side of speed_engine.py and track_star_agreement.py, for bergson's own Python."""

import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import transformers
from bergson import GradientProcessor, IndexConfig, collect_gradients
from bergson.collector.collector import create_module_projection_matrix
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


def track_star(work: dict[str, Any]) -> None:
    """Run bergson's own pipeline on the model in a folder, and save its projections."""
    folder = work["folder"]
    for name in ("train", "queries"):
        Dataset.from_dict({"input_ids": work[name].tolist()}).save_to_disk(f"{folder}/{name}")
    command = [
        sys.executable,
        "-m",
        "bergson",
        "trackstar",
        f"{folder}/run",
        "--model",
        f"{folder}/model",
    ]
    command += ["--data.dataset", f"{folder}/train", "--query.dataset", f"{folder}/queries"]
    command += ["--query.aggregation", "none", "--unit_normalize", "--mix_hessians", "false"]
    command += ["--token_batch_size", "256", "--precision", "fp32", "--projection_dim", "8"]
    subprocess.run(command, check=True)
    found = {}
    for name, shape in work["shapes"].items():
        for side, length in zip(("left", "right"), shape, strict=True):
            settings = torch.float32, torch.device("cpu"), "rademacher", "jl", None
            found[name, side] = create_module_projection_matrix(name, side, 8, length, *settings).T
    torch.save(found, f"{folder}/projections.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"time": time_build, "track_star": track_star}[sys.argv[1]](torch.load(sys.argv[2]))
