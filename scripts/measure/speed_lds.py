"""Build one LeNet/MNIST ground truth with tdahub, a plain loop and quanda, then time the scoring.

Each way trains the main model and the same number of subset models by one recipe. The first two
also compute all logits, which quanda leaves for later, and the plain loop is handed decoded
tensors. Times are CPU seconds on one thread, or seconds on the clock for a GPU, averaged over the
rounds. Give numbers of subsets that fill whole stacks, which hold 8 on a CPU. The data comes from
TDAHUB_DATA_MIRROR. quanda 0.5.0 needs an environment of its own, with omegaconf and NumPy 2.
"""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tdahub.benchmarks.build.builder import build_bundle
from tdahub.benchmarks.build.ingredients import prepare
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.stages import BuildOptions
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.config.builtin import builtin_cards
from tdahub.config.card import Card, load_card
from tdahub.config.settings import data_mirror
from tdahub.metrics import SubsetTruth, compute_metrics
from tdahub.models.architectures import LeNet
from tdahub.objectives.classification import margins
from tdahub.training.subsets import Subsets
from tdahub.training.workers import Workers


def lds_card(subsets: int, epochs: int) -> Card:
    card = load_card(builtin_cards()["mnist_linear_datamodeling"]).to_dict()
    card["task_args"] = {"subsets": subsets}
    card["training"] = {"optimizer": "adam", "lr": 0.002, "epochs": epochs, "batch_size": 64}
    card["eval_dataset"]["limit"] = 500
    return load_card(card)


def with_tdahub(card: Card, device: str) -> None:
    os.environ["TDAHUB_HOME"] = os.getcwd()  # an empty subset cache
    build_bundle(card, BuildOptions(Path("bundle").absolute(), device, workers=Workers(1)))


def with_plain_loop(card: Card, device: str, tensors: list[Tensor]) -> None:
    inputs, labels, queries = (tensor.to(device) for tensor in tensors)
    count, recipe = card.task_args["subsets"], card.training
    masks = Subsets(len(labels), len(labels) // 2, count, 1, card.seed, "subset").masks()
    for mask in [torch.ones_like(masks[0]), *masks]:
        model, rows = LeNet().to(device), mask.nonzero()[:, 0].to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=recipe.lr)
        for _ in range(recipe.epochs):
            for batch in rows[torch.randperm(len(rows))].split(recipe.batch_size):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            torch.cat([model(block) for block in queries.split(256)]).cpu()


def with_quanda(card: Card, device: str) -> None:
    from quanda.benchmarks.ground_truth import LinearDatamodeling

    def dataset(spec: Any) -> dict[str, str]:
        return {
            "dataset_str": f"{data_mirror()}/{spec.source}",
            "dataset_split": f"{spec.split}[:{spec.limit}]",
            "transforms": "mnist_transforms",
        }

    recipe = card.training
    trainer = {"optimizer": "adam", "lr": recipe.lr, "max_epochs": recipe.epochs}
    trainer |= {"criterion": "cross_entropy", "num_workers": 0, "enable_progress_bar": False}
    config = {
        "id": "lds",
        "bench": "LDS",
        "ckpt": "local/lds",
        "bench_save_dir": os.getcwd(),
        "model": {"module": {"name": "MnistTorch", "args": {}}, "trainer": trainer},
        "train_dataset": dataset(card.train_dataset),
        "eval_dataset": dataset(card.eval_dataset),
        "m": card.task_args["subsets"],
        "subset_ids": "subsets.yaml",
        "correlation_fn": "spearman",
        "seed": card.seed,
    }
    logging.disable(logging.WARNING)
    LinearDatamodeling.train(config, device=device, batch_size=recipe.batch_size)


def timed(work: Callable[[], Any], device: str = "cpu") -> tuple[float, Any]:
    clock = time.process_time if device == "cpu" else time.perf_counter
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(sys.stderr),
    ):
        started, result = clock(), work()
        return clock() - started, result


def compare_builds(counts: list[int], rounds: int, epochs: int, device: str, quanda: bool) -> None:
    data = prepare(task_for(lds_card(2, 1)), UserObjects())[0].data
    queries, _ = data.pool.take(torch.arange(len(data.pool)))
    tensors = [*data.train.take(torch.arange(len(data.train))), queries]
    ways = {"tdahub": with_tdahub, "plain loop": partial(with_plain_loop, tensors=tensors)}
    ways |= {"quanda": with_quanda} if quanda else {}
    for way in ways.values():
        timed(partial(way, lds_card(2, 1), device), device)  # imports, and quanda's data cache
    seconds = {name: [0.0] * len(counts) for name in ways}
    # By turns, so that a change in the machine's load reaches all alike.
    for _, (place, count), (name, way) in product(range(rounds), enumerate(counts), ways.items()):
        work = partial(way, lds_card(count, epochs), device)
        seconds[name][place] += timed(work, device)[0] / rounds
    each = {name: (s[-1] - s[0]) / (counts[-1] - counts[0]) for name, s in seconds.items()}
    print(f"{'subsets':12}{''.join(f'{count:8}' for count in counts)}  each further subset")
    for name, times in seconds.items():
        print(
            f"{name:12}{''.join(f'{t:8.1f}' for t in times)}  {each[name]:.3f} s, "
            f"{each[name] / each['tdahub']:.1f}× tdahub's; "
            f"largest build {times[-1] / seconds['tdahub'][-1]:.1f}×",
            flush=True,
        )


def compare_scoring(queries: int = 1000, rows: int = 60_000, subsets: int = 100) -> None:
    from quanda.metrics.ground_truth import LinearDatamodelingMetric

    torch.manual_seed(0)
    attributions, targets = torch.randn(queries, rows), torch.randint(10, (queries,))
    masks = Subsets(rows, rows // 2, subsets, 1, 0, "subset").masks()
    logits = torch.randn(subsets, queries, 10)
    logits[:, range(queries), targets] += masks.float() @ attributions.T / 100
    metric = LinearDatamodelingMetric(
        nn.Linear(1, 10),
        TensorDataset(torch.zeros(rows, 1), torch.zeros(rows)),
        m=subsets,
        subset_ids=[mask.nonzero()[:, 0].tolist() for mask in masks],
        subset_ckpt_filenames=[],
    )

    def ours() -> float:
        truth = SubsetTruth(masks, margins(logits[None], targets))
        return compute_metrics("linear_datamodeling", attributions, truth)["score"]

    def theirs() -> float:
        metric.update(attributions, targets, torch.empty(0), subset_logits=dict(enumerate(logits)))
        return metric.compute()["score"]

    (fast, our_score), (slow, their_score) = timed(ours), timed(theirs)
    print(
        f"Scoring {queries:,} × {rows:,} against {subsets} subsets: tdahub {fast:.2f} s "
        f"(LDS {our_score:.6f}), quanda {slow:.1f} s (LDS {their_score:.6f}), {slow / fast:.0f}×"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, nargs="+", default=[8, 24])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--without-quanda", action="store_true")
    parser.add_argument("--only", choices=["building", "scoring"])
    options = parser.parse_args()
    counts = sorted(set(options.subsets))
    if len(counts) < 2 or options.rounds < 1 or not data_mirror():
        parser.error("give two or more numbers of subsets and a round, and set TDAHUB_DATA_MIRROR")
    os.environ["TDAHUB_DATA_MIRROR"] = os.path.abspath(str(data_mirror()))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if options.only != "scoring":
        quanda = not options.without_quanda
        compare_builds(counts, options.rounds, options.epochs, options.device, quanda)
    if options.only != "building" and not options.without_quanda:
        compare_scoring()


if __name__ == "__main__":
    main()
