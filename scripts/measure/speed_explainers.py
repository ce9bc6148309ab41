"""Time each native explainer beside other libraries' versions of it, and as the data grows.

    python scripts/measure/speed_explainers.py peers [NAME ...] [--model lenet]
    python scripts/measure/speed_explainers.py growth [NAME ...] [--model lenet]

Times are CPU seconds on one thread, from making the explainer to having every score, without
imports. Memory is the rise of the resident peak, scores included. Each run is a forked process, so
this needs Linux. Needs MNIST, and for `peers` the captum, trak, dattri and kronfluence extras.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from tdahub import explainers
from tdahub.config.dataset import DatasetSpec
from tdahub.config.training import Training
from tdahub.data.batches import batches
from tdahub.data.examples import Examples
from tdahub.data.sources import read_source
from tdahub.explainers import wrappers
from tdahub.models.registry import build_model
from tdahub.objectives.classification import Classification
from tdahub.store.tensors import load_checkpoint, save_checkpoint
from tdahub.training.single import train_model

MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"in_features": 784, "hidden": [128, 64], "num_outputs": 10},
    "lenet": {},
}
BATCH_SIZES = (1024, 256, 64)
# The best batch size is found on this much of the work, or the search would take most of the time.
SEARCH = (1024, 64)


class Vmap(explainers.Explainer):
    """GradDot as it is usually written: a matrix of per-example gradients from `vmap`."""

    _size = 256

    def _gradients(self, inputs: Any, targets: Tensor, measurement: str) -> list[Tensor]:
        def output(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
            logits = functional_call(self.model, weights, x[None])
            return objective.measured(logits, y[None], measurement)[0]

        objective = Classification()
        weights = {name: p.detach() for name, p in self.model.named_parameters()}
        found = vmap(grad(output), (None, 0, 0))(weights, inputs, targets)
        return [gradients.flatten(1) for gradients in found.values()]

    def explain(self, test_data: Any, targets: Tensor) -> Tensor:
        queries, columns = self._gradients(test_data, targets, "margin"), []
        for batch in batches(self.train_dataset, self._size):
            pairs = zip(queries, self._gradients(*batch, "log_prob"), strict=True)
            columns.append(torch.stack([ours @ theirs.T for ours, theirs in pairs]).sum(0))
        return torch.cat(columns, 1)


def contests(
    ridge: float = 0.0,
) -> dict[str, tuple[dict[str, Any], dict[str, tuple[type, dict[str, Any]]]]]:
    """For each native explainer: its arguments, and its peers with theirs.

    `ridge` is the damping of the peers' influence functions.
    """

    def dattri(name: str, **options: Any) -> tuple[type, dict[str, Any]]:
        return wrappers.Dattri, {"attributor": name, **options}

    ample, last = {"memory_gb": 16}, {"layers": "fc_3"}
    damped = {**ample, "score_args": {"damping_factor": ridge}}
    projection = {"projector_kwargs": {"proj_dim": 2048}, "regularization": 1e-3}
    return {
        "GradDot": ({}, {"vmap": (Vmap, {})}),
        "Similarity": (
            {"layers": "fc_2"},
            {"Captum": (wrappers.CaptumSimilarity, {"layers": "fc_2"})},
        ),
        "TracIn": ({}, {"Captum": (wrappers.CaptumTracInCP, ample), "dattri": dattri("tracin")}),
        "KernelTRAK": (
            {"average_checkpoints": False},
            {"traker": (wrappers.TRAK, ample), "dattri": dattri("trak", **projection)},
        ),
        # dattri's if_ekfac does other work: see docs/reference/wrappers.md.
        "EKFAC": ({}, {"kronfluence": (wrappers.Kronfluence, damped)}),
        "Influence": (last, {"dattri": dattri("if_explicit", regularization=ridge, **last)}),
        "RepresenterPoints": ({}, {"dattri": dattri("rps", epoch=100)}),
    }


@dataclass(frozen=True)
class Work:
    model: nn.Module
    checkpoints: list[Path]
    train: tuple[Tensor, Tensor]
    queries: tuple[Tensor, Tensor]

    def part(self, n_train: int, n_queries: int) -> "Work":
        (x, y), (query_x, query_y) = self.train, self.queries
        train, queries = (x[:n_train], y[:n_train]), (query_x[:n_queries], query_y[:n_queries])
        return replace(self, train=train, queries=queries)

    def scores(self, cls: type, options: dict[str, Any]) -> list[Tensor]:
        data = Examples(*self.train)
        explainer = cls(self.model, data, self.checkpoints, load_checkpoint, **options)
        size = explainer.query_block_size or len(self.queries[1])
        blocks = zip(*(part.split(size) for part in self.queries), strict=True)
        return [explainer.explain(*block) for block in blocks]


def mnist(split: str, limit: int) -> tuple[Tensor, Tensor]:
    spec = DatasetSpec.model_validate({"source": "ylecun/mnist", "split": split, "limit": limit})
    table = read_source(spec)[0].prepared(spec)
    return table.inputs.sub_(0.1307).div_(0.3081), table.labels


def prepare(architecture: str, n_train: int, folder: Path) -> Work:
    """Train a model on 5,000 images, keeping two checkpoints."""
    train, queries = mnist("train", n_train), mnist("test", 500)
    model, paths = build_model(architecture, MODELS[architecture], seed=0), []

    def save(epoch: int, lr: float) -> None:
        paths.append(folder / f"{epoch}.safetensors")
        save_checkpoint(paths[-1], model, lr)

    recipe = Training.model_validate(
        {"optimizer": "adam", "lr": 1e-3, "epochs": 4, "batch_size": 64, "num_checkpoints": 2}
    )
    train_model(model, Examples(train[0][:5000], train[1][:5000]), recipe, 0, on_checkpoint=save)
    return Work(model, paths, train, queries)


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float
    rows: np.ndarray  # the first queries' scores


_job: Callable[[], list[Tensor]]  # a forked process inherits it, and nothing need be pickled


def _measure(limit: float) -> Run:
    signal.setitimer(signal.ITIMER_PROF, limit)  # ends this process after `limit` CPU seconds
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # the peers' progress bars
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    scores = _job()
    seconds = time.process_time() - start
    rise = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return Run(seconds, rise / 1024, scores[0][:100].numpy())


def run(work: Work, cls: type, options: dict[str, Any], limit: float = 0) -> Run:
    global _job
    _job = partial(work.scores, cls, options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, limit).result()


def at_batch_size(cls: type, size: int) -> type:
    """Return `cls` with its batch size fixed, where a wrapper would choose one."""
    return type(cls.__name__, (cls,), {"_size": property(lambda _: size, lambda *_: None)})


def absolute_damping(name: str, work: Work) -> float:
    """Return a native influence function's λ for the mean loss, which is how the peers take it."""
    if name not in ("Influence", "EKFAC"):
        return 0.0
    data = Examples(*work.train)
    fitted = getattr(explainers, name)(work.model, data, **contests()[name][0])
    fitted._prepare()
    return (fitted._solver.ridge if name == "Influence" else fitted._inverse).shift / len(data)


def fastest(work: Work, rivals: dict[str, tuple[type, dict[str, Any]]]) -> tuple[str, int]:
    """Return the quickest peer and batch size. A trial is stopped once it cannot win."""
    trials: dict[tuple[str, int], float] = {}
    for size in BATCH_SIZES:
        for rival, (peer, options) in rivals.items():
            with suppress(BrokenProcessPool):
                limit = min(trials.values(), default=0)
                trials[rival, size] = run(work, at_batch_size(peer, size), options, limit).seconds
    return min(trials, key=trials.__getitem__)


def agreement(a: Run, b: Run) -> float:
    """Return the mean over queries of Spearman's correlation."""
    pairs = zip(rankdata(a.rows, axis=1), rankdata(b.rows, axis=1), strict=True)
    return float(np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs]))


def peers(names: list[str], model: str, folder: Path) -> None:
    whole = prepare(model, 5000, folder)
    print("| explainer | s | MB | peer | its batch | s | MB | ratio | agreement |")
    for name in names:
        # dattri's explicit Hessian would take over 20 GB on all 5,000 examples.
        work = whole.part(1000, 500) if name == "Influence" else whole
        options, rivals = contests(absolute_damping(name, work))[name]
        cls = getattr(explainers, name)
        for each in ((cls, options), *rivals.values()):
            work.part(8, 2).scores(*each)  # imports, and whatever else happens once
        ours = run(work, cls, options)
        rival, size = fastest(work.part(*SEARCH), rivals)
        theirs = run(work, at_batch_size(rivals[rival][0], size), rivals[rival][1])
        print(
            f"| {name} | {ours.seconds:.2f} | {ours.megabytes:.0f} | {rival} | {size} | "
            f"{theirs.seconds:.2f} | {theirs.megabytes:.0f} | {theirs.seconds / ours.seconds:.1f}× "
            f"| {agreement(ours, theirs):.3f} |",
            flush=True,
        )


def growth(names: list[str], model: str, folder: Path) -> None:
    work = prepare(model, 60_000, folder)
    print("| explainer | s at 6,000 | s at 60,000 | growth | MB at 6,000 | MB at 60,000 |")
    for name in names:
        options, _ = contests()[name]
        cls = getattr(explainers, name)
        work.part(8, 2).scores(cls, options)
        small, large = (run(work.part(n, 500), cls, options) for n in (6000, 60_000))
        ratio = large.seconds / small.seconds
        print(
            f"| {name} | {small.seconds:.2f} | {large.seconds:.2f} | "
            f"{ratio:.1f}× | {small.megabytes:.0f} | {large.megabytes:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=["peers", "growth"])
    parser.add_argument("names", nargs="*", help="native explainers' classes; by default all")
    parser.add_argument("--model", choices=list(MODELS), default="mlp")
    chosen = parser.parse_args()
    if unknown := set(chosen.names) - contests().keys():
        parser.error(f"unknown explainers {sorted(unknown)}; choose from {list(contests())}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        {"peers": peers, "growth": growth}[chosen.table](
            chosen.names or list(contests()), chosen.model, Path(scratch)
        )
