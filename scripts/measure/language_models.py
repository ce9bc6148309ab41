"""The models and rows that the scripts on language models share."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources import read_source

REVISIONS = {
    "distilbert/distilgpt2": "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}
GPT2, SMOL = REVISIONS
torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pretrained(name: str, precision: str = "float32", *, blocks_only: bool = True) -> Any:
    """Return a model in which only the matrices of its blocks are trainable, or else everything."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, revision=REVISIONS.get(name), dtype=getattr(torch, precision)
    )
    for key, weight in model.named_parameters():
        weight.data = weight.data.clone()  # Mapped from its file, it would be read while timed.
        in_block = ".h." in key or ".layers." in key
        weight.requires_grad_(not blocks_only or (in_block and weight.ndim == 2))
    return model.eval()


def wikitext(name: str, rows: int, length: int) -> Tensor:
    """Return ``[rows, length]``: WikiText-2's first validation tokens, as a model reads them."""
    source = {"source": "Salesforce/wikitext", "config": "wikitext-2-raw-v1", "split": "validation"}
    table = read_source(DatasetSpec.model_validate(source), kind="generation")[0]
    text = "".join(text for row in table.texts for text in row)[: 8 * rows * length]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=REVISIONS.get(name))
    return torch.tensor(tokenizer(text)["input_ids"][: rows * length]).view(rows, length)


def as_rows(tokens: Tensor) -> list[dict[str, Tensor]]:
    return [{"input_ids": row, "labels": row} for row in tokens]


def as_queries(tokens: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    return {"input_ids": tokens}, tokens


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextmanager
def timed(what: str) -> Iterator[list[float]]:
    """Print the CPU seconds of the block and the process's peak memory, and keep the seconds."""
    seconds, start = [], time.process_time()
    yield seconds
    seconds.append(time.process_time() - start)
    print(f"{what}: {seconds[0]:.2f} s, peak {peak_gigabytes():.2f} GB", flush=True)
