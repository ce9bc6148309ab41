"""Whether a user's training gives inside tdahub the model that it gives outside.

python scripts/measure/own_training.py digits    # the guide's example under bfloat16 autocast
python scripts/measure/own_training.py trainer   # SmolLM2 and Trainer(bf16=True), on SST-2
python scripts/measure/own_training.py recipes   # which other recipes the check refuses
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tdahub import Benchmark
from tdahub._randomness import derive_seed, seeded
from tdahub.errors import ConfigError
from tdahub.training.train_fn import TrainingRows

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGES, LABELS = (torch.tensor(part) for part in load_digits(return_X_y=True))
DIGITS = {
    "train_dataset": TensorDataset(IMAGES[:400].float() / 16, LABELS[:400]),
    "eval_dataset": TensorDataset(IMAGES[1500:].float() / 16, LABELS[1500:]),
}


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def fit(model: nn.Module, dataset: Any, seed: int, epochs: int = 8, bf16: bool = False) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(epochs):
        for inputs, targets in DataLoader(dataset, 64, shuffle=True):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()


def smollm() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", layers_to_transform=[26, 27, 28, 29])
    )


def fit_by_trainer(model: nn.Module, dataset: Any, seed: int) -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "run", seed=seed, bf16=True, use_cpu=True, save_strategy="no", report_to=[],
        learning_rate=3e-3, num_train_epochs=1, per_device_train_batch_size=4, disable_tqdm=True,
    )  # fmt: skip
    rows = dataset.as_dicts()
    Trainer(model, arguments, data_collator=dataset.collate, train_dataset=rows).train()


def against_outside(make: Callable[[], nn.Module], train_fn: Any, data: dict[str, Any]) -> None:
    """Train the main model and a subset's in tdahub, and both again without it."""
    card = {"id": "own", "task": "linear_datamodeling", "bench_save_dir": "out"}
    card["task_args"] = {"subsets": 2, "keep_checkpoints": True}
    bench = Benchmark.train(card, model=make, train_fn=train_fn, workers=1, **data)
    print(bench.sanity_check())
    half = bench.ground_truth(bench.queries()).masks[0]
    runs = {
        "main": (bench.checkpoints[-1], torch.ones_like(half), 42),
        "subset": (min(bench.path.glob("subset_*/*")), half, derive_seed(42, "subset", 0, 0)),
    }
    for name, (checkpoint, mask, seed) in runs.items():
        with seeded(derive_seed(seed, "model")):
            outside = make()
        start = flat(outside)
        with seeded(seed):
            rows = bench.train_dataset.plain().subset(mask.nonzero()[:, 0])
            train_fn(outside.train(), TrainingRows(rows, "input"), seed)
        gap = (flat(bench._loaded.model(checkpoint)) - flat(outside)).abs().max()
        moved = (flat(outside) - start).abs().max()
        print(f"{name}: training moves a weight by up to {moved:.3g}; inside differs by {gap:.3g}")


def flat(model: nn.Module) -> torch.Tensor:
    return torch.cat([w.detach().flatten() for w in model.parameters() if w.requires_grad])


def recipes(models: int = 40) -> None:
    """Adopt models of 8 epochs, each of another seed, beside functions of other lengths."""
    refused = dict.fromkeys((1, 2, 4, 6, 8, 12, 16, 32), 0)
    for seed in range(models):
        with seeded(seed):
            fit(model := mlp(), DIGITS["train_dataset"], seed)
        torch.save(model.state_dict(), "last.pt")
        for epochs in refused:
            card = {"id": f"m{seed}_{epochs}", "task": "counterfactual_removal", "seed": seed}
            card |= {"task_args": {"k": 4}, "bench_save_dir": "out"}
            own = {"model": mlp, "train_fn": partial(fit, epochs=epochs), "checkpoints": "last.pt"}
            try:
                Benchmark.train(card, workers=1, **own, **DIGITS)
            except ConfigError as error:
                if "does not reproduce" not in str(error):
                    raise
                refused[epochs] += 1
    for epochs, count in refused.items():
        print(f"{epochs} epochs: {count} of {models} are refused")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["digits", "trainer", "recipes"])
    what = parser.parse_args().what
    torch.set_num_threads(1)
    mirror = Path(os.environ.get("TDAHUB_DATA_MIRROR", ".")).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["TDAHUB_HOME"] = folder
        if what == "digits":
            against_outside(mlp, partial(fit, bf16=True), DIGITS)
        elif what == "trainer":
            rows = pd.read_parquet(mirror / "SetFit/sst2/train.parquet")
            rows = rows[rows.text.str.len() < 60]
            pairs = [
                (f"{row.text} It was", ["bad", "good"][row.label]) for row in rows.itertuples()
            ]
            data = {"train_dataset": pairs[:16], "eval_dataset": pairs[16:28]}
            against_outside(smollm, fit_by_trainer, data)
        else:
            recipes()


if __name__ == "__main__":
    main()
