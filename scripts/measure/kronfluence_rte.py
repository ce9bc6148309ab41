"""Print the LDS of GradDot and EK-FAC on the truth that kronfluence published for BERT on RTE.

Give the folder that holds its masks.pt and margins.pt. Only the top blocks, the pooler and the
classifier are explained, as with ``layers=``. The blocks below them run once for both explainers.
Arguments are the defaults, so nothing is tuned.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdahub import Benchmark
from tdahub.explainers import EKFAC, GradDot

PUBLISHED = {GradDot: 0.10, EKFAC: 0.32}  # in examples/glue/README.md of its repository


def card(folder: Path, epochs: int, out: Path) -> dict[str, Any]:
    rte = {"source": "nyu-mll/glue", "config": "rte"}
    bert = {"pretrained": "google-bert/bert-base-cased", "head": "classification"}
    truth = {
        "masks": folder / "masks.pt",
        "outcomes": folder / "margins.pt",
        "credit": "Bae et al., github.com/pomonam/kronfluence, examples/glue/files (Apache-2.0)",
    }
    return {
        "id": f"kronfluence_rte_{epochs}",
        "task": "linear_datamodeling",
        "task_args": {"measurement": "margin", "truth": truth},
        "model": {"name": "transformers", "args": bert | {"max_length": 128}},
        "training": {"optimizer": "adamw", "lr": 2e-5, "epochs": epochs, "batch_size": 32},
        "train_dataset": rte
        | {"split": "train", "limit": 2432, "input": ["sentence1", "sentence2"], "label": "label"},
        "eval_dataset": rte | {"split": "validation"},
        "explanations_group": "rte_bert",
        "bench_save_dir": out,
    }


class Blocks(nn.Module):
    """Some of BERT's blocks, on the ``hidden`` states that enter the first."""

    def __init__(self, blocks: nn.ModuleList) -> None:
        super().__init__()
        self.blocks = blocks

    def forward(self, hidden: Tensor, attention_mask: Tensor) -> Tensor:
        mask = (1.0 - attention_mask[:, None, None]) * -1e9
        for block in self.blocks:
            output = block(hidden, mask)
            hidden = output if isinstance(output, Tensor) else output[0]
        return hidden


class Top(nn.Module):
    def __init__(self, model: Any, blocks: int) -> None:
        super().__init__()
        self.blocks = Blocks(model.bert.encoder.layer[-blocks:])
        self.head = nn.Sequential(model.bert.pooler, model.classifier)

    def forward(self, hidden: Tensor, attention_mask: Tensor, **_: Tensor) -> Tensor:
        return self.head(self.blocks(hidden, attention_mask))


@torch.no_grad()
def with_hidden(rows: Any, model: Any, blocks: int, half: bool) -> Any:
    """Return `rows` with one more input: what enters the top `blocks`, token by token."""
    lower, lengths, found = Blocks(model.bert.encoder.layer[:-blocks]), rows.lengths, {}
    with torch.autocast(model.device.type, torch.bfloat16, enabled=half):
        for group in rows.by_length(torch.arange(len(rows)), 1024, model):
            inputs = {name: x.to(model.device) for name, x in rows.take(group)[0].items()}
            mask = inputs.pop("attention_mask")
            hidden = lower(model.bert.embeddings(**inputs), mask).float().cpu()
            found |= {row: x[: lengths[row]] for row, x in zip(group.tolist(), hidden, strict=True)}
    return rows.with_field("hidden", torch.cat([found[row] for row in range(len(rows))]))


def attributions(
    model: Any, train: Any, queries: Any, blocks: int, half: bool, memory_gb: float
) -> Iterator[tuple[type, Tensor]]:
    train, queries = (with_hidden(rows, model, blocks, half) for rows in (train, queries))
    for kind in PUBLISHED:
        torch.set_float32_matmul_precision(
            "highest"
        )  # for the checks that an explainer begins with
        explainer = kind(Top(model, blocks), train, memory_gb=memory_gb)
        torch.set_float32_matmul_precision("medium" if half else "highest")
        yield kind, explainer.explain(*queries.take(torch.arange(len(queries))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, choices=range(1, 13), default=12)
    parser.add_argument("--epochs", type=int, default=3, help="kronfluence trains for 3")
    parser.add_argument("--bfloat16", action="store_true", help="multiply matrices in it")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory-gb", type=float, default=8.0)
    parser.add_argument("--out", type=Path, default=Path("bundles"))
    given = parser.parse_args()
    bench = Benchmark.train(card(given.folder, given.epochs, given.out), device=given.device)
    ids, started = bench.queries(None).ids, time.process_time()
    rows = bench.train_dataset, bench.eval_dataset.subset(ids)
    print(f"| {len(ids)} queries | tdahub | published | CPU seconds so far |\n|---|---|---|---|")
    found = attributions(bench.model, *rows, given.blocks, given.bfloat16, given.memory_gb)
    for kind, scores in found:
        result, seconds = bench.score(scores, None), time.process_time() - started
        low, high = result.ci["score"] or (0, 0)
        ours = f"{result['score']:.3f} [{low:.3f}, {high:.3f}]"
        print(f"| {kind.__name__} | {ours} | {PUBLISHED[kind]:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
