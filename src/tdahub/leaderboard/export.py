"""Everything that another framework needs to compute attributions, and none of the truth."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.passes import RandomizedPass
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.loader import load
from tdahub.benchmarks.location import locate
from tdahub.config.builtin import builtin_cards
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.leaderboard.formats import BOARD, Pin
from tdahub.leaderboard.hub import HubPlace
from tdahub.leaderboard.pins import pin_of
from tdahub.leaderboard.place import names_a_repo
from tdahub.store.bundle import MODEL, write_json
from tdahub.store.disk import atomic_path, write_text
from tdahub.store.manifest import FROZEN, MANIFEST
from tdahub.store.tensors import frozen_file, frozen_hash

FORMAT_VERSION = 1


def export_benchmark(source: str, draw: Draw, out: Path) -> Path:
    bench = load(locate(source, build_on="cpu"))
    return export(pin_of(bench, draw), bench, bench.queries(draw), out)


def is_board(source: str) -> bool:
    if names_a_repo(source):
        return "@" not in source and BOARD in HubPlace(source, None).head().sizes
    return source not in builtin_cards() and Path(source, BOARD).expanduser().is_file()


def export(pin: Pin, bench: LoadedBenchmark, queries: Queries, out: Path) -> Path:
    """Write ``<out>/<id>`` and return it."""
    folder = out.expanduser() / pin.id
    if (folder / MANIFEST).exists():
        raise ConfigError(f"{folder} is a bundle. Export to another folder.")
    (folder / "export.json").unlink(missing_ok=True)
    inputs, labels = bench.data.train.take(torch.arange(len(bench.data.train)))
    asked = {"query_ids": queries.ids, **_named(queries.inputs), "targets": queries.targets}
    arrays = {"train.npz": {**_named(inputs), "labels": labels}, "queries.npz": asked}
    for name, tensors in arrays.items():
        with atomic_path(folder / name) as part, part.open("wb") as file:
            np.savez(file, allow_pickle=False, **{key: t.numpy() for key, t in tensors.items()})
    _write_texts(bench, queries, folder)
    weights = {
        "checkpoints": bench.bundle.checkpoints,
        "ensemble": bench.task.offered(bench).get("ensemble", []),
        "random": RandomizedPass().checkpoints(bench.bundle),
    }
    copies = {folder / role / path.name: path for role in weights for path in weights[role]}
    if frozen := any(map(frozen_hash, bench.bundle.checkpoints)):
        if bench.bundle.is_slim:
            bench.model()  # which takes them from the pretrained model
        copies[folder / FROZEN] = frozen_file(bench.bundle.checkpoints[-1])
    for target, path in copies.items():
        with atomic_path(target) as part:
            shutil.copyfile(path, part)
    if transformer := bench.architecture.transformer:
        transformer.save(folder / MODEL)
    about = {
        "format_version": FORMAT_VERSION,
        **pin.model_dump(include={"id", "task", "fingerprint", "repo_id", "commit", "shape"}),
        "compute": bench.task.passes[-1].meaning,
        "measurement": bench.task.measurement(bench.objective),
        **bench.card.model_dump(mode="json", include={"model", "training"}),
        **bench.card.model_dump(mode="json", include={"objective"}, exclude_none=True),
        **({"frozen": FROZEN} if frozen else {}),
        # Without weights, it is the prompt that makes the model.
        **({} if weights["checkpoints"] else {"task_args": bench.card.task_args}),
        **{role: [f"{role}/{path.name}" for path in paths] for role, paths in weights.items()},
    }
    write_json(folder / "export.json", about)
    return folder


def _named(inputs: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    return {"inputs": inputs} if isinstance(inputs, Tensor) else inputs


def _write_texts(bench: LoadedBenchmark, queries: Queries, folder: Path) -> None:
    """Write the strings of a text benchmark, a line for each row of its arrays."""
    data = bench.data
    if isinstance(data.train, TextExamples) and isinstance(data.pool, TextExamples):
        for name, rows in {"train": data.train, "queries": data.pool.subset(queries.ids)}.items():
            lines = (json.dumps({"texts": texts}) + "\n" for texts in rows.texts)
            write_text(folder / f"{name}.jsonl", "".join(lines))
