"""From decoded rows to a task's data. Building and loading share this, so they cannot differ."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from tdahub.benchmarks.core.architecture import Architecture
from tdahub.benchmarks.core.rows import GENERATED, TaskData, Tensors
from tdahub.benchmarks.core.task import TRUTH_SUMS, Task
from tdahub.data.examples import Examples
from tdahub.data.table import Table, joined_labels
from tdahub.errors import ConfigError, DataError, IntegrityError
from tdahub.store.manifest import hash_json

_TOKENS, _SUMS = "tokens_sha256", "row_sums"
_RESERVED = {"logits", "targets", "test_ids", "tune_ids", "trainable", "objective_values"}


def plant(
    task: Task[Any],
    decoded: dict[str, Table],
    architecture: Architecture,
    stored: Tensors | None = None,
) -> tuple[TaskData, Tensors]:
    """Transform `decoded` and plant the `stored` choices, or new ones if there are none."""
    specs = task.datasets()
    tables = {role: table.prepared(specs[role]) for role, table in decoded.items()}
    shape = tables["train"].row_shape
    for role, table in tables.items():
        if table.row_shape != shape:
            advice = "The transforms resize and channels can make them agree."
            raise DataError(
                f"The rows of {specs[role]} are {table.row_shape}, and the training rows are "
                f"{shape}. {advice if table.texts is None else 'Give both as many text columns.'}"
            )
    truth = _chosen(task, tables) if stored is None else dict(stored)
    changed = task.plant(tables, MappingProxyType(truth))

    if changed is not None and not torch.is_tensor(changed):
        raise ConfigError(
            f"plant of {task.name} must change the tables in place, and return None or a tensor "
            "with the numbers of the changed evaluation rows."
        )

    def examples(role: str) -> Examples:
        where = str(specs.get(role, f"the {role} data"))
        return architecture.examples(tables[role], task.kind, where)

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
            "pool": joined_labels([as_read[role].labels for role in parts]),
        },
    )
    if GENERATED in truth:
        data = data.with_generated(truth[GENERATED])
    if task.kind != "tensors":
        digest = hash_json([data.train.content_hash(), data.pool.content_hash()])
        tokens = torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8)
        if not torch.equal(truth.setdefault(_TOKENS, tokens), tokens):
            raise IntegrityError(
                f"The text of {task.card.id} does not give the tokens that it was built on. "
                "Install the version of tokenizers that its evidence.json names."
            )
    if not task.__module__.startswith("tdahub."):
        # No fingerprint covers another package's code, which may plant otherwise by now.
        sums = torch.cat([_row_sums(tables[role]) for role in ("train", *parts)])
        built = truth.setdefault(_SUMS, sums)
        if built.shape != sums.shape or not torch.allclose(built, sums, rtol=1e-4, atol=1e-4):
            raise IntegrityError(
                f"The task {task.name} does not plant the data that {task.card.id} was built on. "
                "Install the version that built it. Its plant must draw nothing at random."
            )
    return data, MappingProxyType(truth)


def _chosen(task: Task[Any], tables: dict[str, Table]) -> dict[str, Tensor]:
    choices = task.choose(tables)
    if not isinstance(choices, Mapping) or not all(map(torch.is_tensor, choices.values())):
        raise ConfigError(f"choose of {task.name} must return a dict of tensors.")
    if taken := choices.keys() & {*_RESERVED, _TOKENS, _SUMS, TRUTH_SUMS, GENERATED}:
        raise ConfigError(f"choose of {task.name} returns {min(taken)!r}, a key of tdahub's own.")
    return dict(choices)


def _row_sums(table: Table) -> Tensor:
    """Return ``[N, 2]`` sums of inputs and labels, which unlike a hash allow for rounding."""
    inputs = table.inputs
    if not torch.is_tensor(inputs):
        fields = table.examples().take(torch.arange(len(table)))[0].values()
        inputs = torch.cat([field.reshape(len(table), -1).float() for field in fields], 1)
    rows = (part.reshape(len(table), part[0].numel()) for part in (inputs, table.labels))
    # Weighted by place, so that moving a value counts too.
    return torch.stack([row.float() @ torch.arange(1, row.shape[1] + 1).cos() for row in rows], 1)


def _indices(rows: Tensor | None) -> list[int]:
    return [] if rows is None else rows.tolist()
