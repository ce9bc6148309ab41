"""Everything that another framework needs to compute attributions, and none of the truth."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.explain.attribution import RANDOM_CHECKPOINT
from tdahub.benchmarks.load.loading import open_benchmark
from tdahub.config.builtin import builtin_cards
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.leaderboard.board import Leaderboard, file_errors
from tdahub.leaderboard.pinning import pin_of
from tdahub.leaderboard.storage.base import names_a_repo
from tdahub.leaderboard.storage.formats import BOARD, FORMAT_VERSION, Pin
from tdahub.leaderboard.storage.hub import HubPlace
from tdahub.store.atomic import atomic_path, write_text
from tdahub.store.bundle import MODEL, write_json
from tdahub.store.manifest import MANIFEST

_TO_COMPUTE = {
    "queries": "attributions[q, n]: how much training on row n raises the measurement of query q",
    "self_influence": "attributions[0, n]: the attribution of training row n to itself",
    "randomized": "attributions[0] for the trained model, attributions[1] for the random one",
}


def export_any(source: str, out: Path, max_eval_n: int | None, eval_seed: int | None) -> list[Path]:
    """Export the benchmarks of a board, or the one benchmark that `source` names."""
    if _is_board(source):
        if max_eval_n is not None or eval_seed is not None:
            raise ConfigError(
                f"{source} fixes its queries. Leave out --max-eval-n and --eval-seed."
            )
        return Leaderboard(source).export(out)
    bench = open_benchmark(source)
    pin = pin_of(bench, max_eval_n or 1000, 42 if eval_seed is None else eval_seed)
    with file_errors():
        return [export(pin, bench, bench.queries(pin.max_eval_n, pin.eval_seed), out)]


def _is_board(source: str) -> bool:
    if names_a_repo(source):
        return "@" not in source and BOARD in HubPlace(source, None).head().sizes
    return source not in builtin_cards() and Path(source, BOARD).expanduser().is_file()


def export(pin: Pin, bench: Benchmark, queries: Queries, out: Path) -> Path:
    """Write ``<out>/<id>`` and return it."""
    folder = out.expanduser() / pin.id
    if (folder / MANIFEST).exists():
        raise ConfigError(f"{folder} is a bundle. Export to another folder.")
    (folder / "export.json").unlink(missing_ok=True)
    inputs, labels = bench.train_dataset.take(torch.arange(len(bench.train_dataset)))
    asked = {"query_ids": queries.ids, **_named(queries.inputs), "targets": queries.targets}
    arrays = {"train.npz": {**_named(inputs), "labels": labels}, "queries.npz": asked}
    for name, tensors in arrays.items():
        with atomic_path(folder / name) as part, part.open("wb") as file:
            np.savez(file, allow_pickle=False, **{key: t.numpy() for key, t in tensors.items()})
    _write_texts(bench, queries, folder)
    weights = {
        "checkpoints": bench.checkpoints,
        "ensemble": bench._task.offered(bench._built).get("ensemble", []),
        "random": [bench._bundle.file(RANDOM_CHECKPOINT)] if len(pin.shape) == 3 else [],
    }
    for role, paths in (weights | {MODEL: bench._bundle.files_in(MODEL)}).items():
        for path in paths:
            with atomic_path(folder / role / path.name) as part:
                shutil.copyfile(path, part)
    about = {
        "format_version": FORMAT_VERSION,
        **pin.model_dump(include={"id", "task", "fingerprint", "repo_id", "commit", "shape"}),
        "compute": _TO_COMPUTE[bench._task.passes],
        "measurement": bench._task.measurement,
        **bench.config.model_dump(mode="json", include={"model", "training"}),
        **({} if bench._task.trains else {"task_args": bench.config.task_args}),  # the prompt
        **{role: [f"{role}/{path.name}" for path in paths] for role, paths in weights.items()},
    }
    write_json(folder / "export.json", about)
    return folder


def _named(inputs: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    return {"inputs": inputs} if isinstance(inputs, Tensor) else inputs


def _write_texts(bench: Benchmark, queries: Queries, folder: Path) -> None:
    """Write the strings of a text benchmark, a line for each row of its arrays."""
    data = bench._built.data
    if isinstance(data.train, TextExamples) and isinstance(data.pool, TextExamples):
        for name, rows in {"train": data.train, "queries": data.pool.subset(queries.ids)}.items():
            lines = (json.dumps({"texts": texts}) + "\n" for texts in rows.texts)
            write_text(folder / f"{name}.jsonl", "".join(lines))
