"""From decoded rows to a task's data. Building and loading share this, so they cannot differ."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tdahub.benchmarks.core.architecture import Architecture, ModelFactory, architecture_of
from tdahub.benchmarks.core.task import Built, Task, TaskData, Tensors
from tdahub.config.dataset import DatasetSpec
from tdahub.data.examples import Examples
from tdahub.data.sources.references import load_table
from tdahub.data.table import Table
from tdahub.data.text.tokenizing import tokenize
from tdahub.data.transforms import prepare
from tdahub.errors import ConfigError, DataError, IntegrityError
from tdahub.store.bundle import TRUTH, Bundle
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import load_tensors

_TOKENS = "tokens_sha256"


def plant(
    task: Task[Any],
    decoded: dict[str, Table],
    architecture: Architecture,
    truth: Tensors | None = None,
) -> tuple[TaskData, Tensors]:
    """Transform `decoded` and plant the choices in `truth`, or new ones if there is none."""
    specs = task.datasets()
    tables = {role: _prepared(table, specs[role]) for role, table in decoded.items()}
    shape = tables["train"].row_shape
    for role, table in tables.items():
        if table.row_shape != shape:
            advice = "The transforms resize and channels can make them agree."
            raise DataError(
                f"The rows of {specs[role]} are {table.row_shape}, and the training rows are "
                f"{shape}. {advice if table.texts is None else 'Give both as many text columns.'}"
            )
    truth = task.choose(tables) if truth is None else truth
    changed = task.plant(tables, truth)

    def examples(role: str) -> Examples:
        table = tables[role]
        if table.texts is None:
            return Examples(table.inputs, table.labels)
        where, generation = str(specs.get(role, f"the {role} data")), task.kind == "generation"
        return tokenize(table, architecture.tokenizer, generation=generation, where=where)

    parts = [role for role in ("eval", "tune") if role in tables]
    if "tune" in tables:
        tables["pool"] = Table.cat([tables[role] for role in parts])
    evaluation, as_read = examples("eval"), tables | decoded
    data = TaskData(
        train=examples("train").planted(_indices(truth.get("planted"))),
        eval=evaluation.planted(_indices(changed)),
        pool=examples("pool") if "pool" in tables else evaluation,
        held_out=examples("held_out") if "held_out" in tables else evaluation,
        val=examples("val") if "val" in tables else None,
        classes={
            "train": decoded["train"].labels,
            "pool": torch.cat([as_read[role].labels for role in parts]),
        },
    )
    if task.kind != "tensors":
        digest = hash_json([data.train.content_hash(), data.pool.content_hash()])
        tokens = torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8)
        if not torch.equal(truth.setdefault(_TOKENS, tokens), tokens):
            raise IntegrityError(
                f"The text of {task.card.id} does not give the tokens that it was built on. "
                "Install the version of tokenizers that its evidence.json names."
            )
    return data, truth


def load_built(
    task: Task[Any],
    bundle: Bundle,
    *,
    offline: bool,
    token: str | None,
    model: ModelFactory | None = None,
) -> Built:
    """Read a bundle's data and plant the choices that it stores."""
    decoded = {
        role: load_table(bundle, role, spec, kind=task.kind, offline=offline, token=token)
        for role, spec in task.datasets().items()
    }
    architecture = architecture_of(task, bundle, model)
    data, truth = plant(task, decoded, architecture, load_tensors(bundle.file(TRUTH)))
    return Built(bundle, data, truth, architecture)


def _prepared(table: Table, spec: DatasetSpec) -> Table:
    """Return a copy to plant in, with the card's transforms applied."""
    if table.texts is None and table.inputs.dtype in (torch.uint8, torch.float32):
        return prepare(table, spec)
    if spec.transforms:
        raise ConfigError(f"transforms change numbers and images, and {spec} is text. Remove them.")
    copied = table.take(torch.arange(len(table)))
    return replace(table, inputs=copied.inputs, labels=copied.labels, texts=copied.texts)


def _indices(rows: Tensor | None) -> list[int]:
    return [] if rows is None else rows.tolist()
