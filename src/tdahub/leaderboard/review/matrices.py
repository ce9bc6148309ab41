"""An entry's file of attributions: the board's queries in order, with no digit lost."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tdahub.benchmarks.evaluate.attribution_file import given_blocks
from tdahub.benchmarks.explain.attribution import Attribution, in_step
from tdahub.leaderboard.storage.formats import Pin, Refusal
from tdahub.metrics.blocks import check_shape, checked, row_blocks
from tdahub.store.tensors import save_tensors


def explained(pin: Pin, passes: Iterable[Attribution]) -> Iterator[Tensor]:
    """Return the attributions of `passes` over the board's queries, as `evaluate` gets them."""
    return in_step((each.blocks() for each in passes), row_blocks(*pin.shape[-2:]))


def blocks_of(pin: Pin, given: Any) -> Iterator[Tensor]:
    """Yield the board's rows of a file, or of a pair ``(attributions, query_ids)``."""
    source, ids = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    runs = row_blocks(*pin.shape[-2:])
    yield from given_blocks(source, ids, pin.query_ids, tuple(pin.shape), runs)


def write_matrix(path: Path, pin: Pin, blocks: Iterable[Tensor]) -> None:
    """Store `blocks`, consecutive runs of queries, as float32 unless that would round a value."""
    matrix, start = torch.empty(pin.shape, dtype=torch.float32), 0
    for block in blocks:
        rows = slice(start, start + block.shape[-2])
        block = checked(block, matrix[..., rows, :].shape, pin.query_ids[rows])
        if block.dtype == torch.float64 and not torch.equal(block.float().double(), block):
            matrix = matrix.double()
        matrix[..., rows, :], start = block, rows.stop
    check_shape([*pin.shape[:-2], start, pin.shape[-1]], pin.shape)
    save_tensors(path, {"attributions": matrix, "query_ids": torch.tensor(pin.query_ids)})


def check_matrix(path: Path, pin: Pin) -> None:
    """Refuse a file that `write_matrix` could not have written. Scoring checks its values."""
    try:
        with safe_open(path, framework="pt") as file:
            if (keys := sorted(file.keys())) != ["attributions", "query_ids"]:
                raise Refusal(f"It must hold attributions and query_ids alone, not {keys!r:.100}.")
            matrix, ids = file.get_slice("attributions"), file.get_slice("query_ids")
            check_shape(matrix.get_shape(), pin.shape)
            if matrix.get_dtype() not in ("F32", "F64"):
                raise Refusal(f"Attributions must be float32 or float64, not {matrix.get_dtype()}.")
            if (ids.get_dtype(), ids.get_shape()) != ("I64", [len(pin.query_ids)]) or (
                ids[:].tolist() != pin.query_ids
            ):
                raise Refusal("Its query_ids are not the board's, as int64 in the board's order.")
    except SafetensorError as error:
        raise Refusal(
            f"It is not a safetensors file ({error}). Pickles and other formats are never loaded."
        ) from None
