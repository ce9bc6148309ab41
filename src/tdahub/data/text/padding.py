"""Sequences of different lengths in one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from tdahub.data.table import IGNORE as IGNORE


def collate(items: Sequence[tuple[Any, Any]], pad_id: int = 0) -> tuple[Any, Tensor]:
    """Stack ``(input, target)`` pairs. Inputs with ``input_ids`` are padded on the right.

    A multiple-choice row is ``[K, T]``, and its batch ``[B, K, T]``.
    """
    first = items[0][0]
    if not (isinstance(first, Mapping) and "input_ids" in first):
        inputs, targets = default_collate(list(items))
        return inputs, targets
    rows = [{name: torch.as_tensor(value) for name, value in row.items()} for row, _ in items]
    for row in rows:
        row.setdefault("attention_mask", torch.ones_like(row["input_ids"]))
    fills = {"input_ids": pad_id, "labels": IGNORE}
    axis = rows[0]["input_ids"].ndim - 1
    inputs = {
        name: _stack([row[name] for row in rows], fills.get(name, 0), axis) for name in rows[0]
    }
    if "attention_mask" not in first and inputs["attention_mask"].all():
        del inputs["attention_mask"]  # The model may not take one, and nothing needs it.
    return inputs, _stack([torch.as_tensor(target) for _, target in items], IGNORE)


def _stack(rows: list[Tensor], fill: int, axis: int = 0) -> Tensor:
    """Stack `rows`, padded along the `axis` of their tokens if they have it."""
    if rows[0].ndim <= axis:
        return torch.stack(rows)
    padded = pad_sequence([row.movedim(axis, 0) for row in rows], True, fill)
    return padded.movedim(1, axis + 1).contiguous()


def right_padded(inputs: Any, targets: Tensor) -> tuple[Any, Tensor]:
    """Move the padding of a batch to the right, and cut what no row needs.

    Models count positions from the left edge, so only then is a row's output what it is alone.
    Inputs without an ``attention_mask`` are returned as they are. Targets with a token for each
    position move too, so an encoder-decoder's must not be passed.
    """
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if mask is None or mask.ndim < 2 or not len(mask):
        return inputs, targets
    if mask.ndim == 3:  # Each choice is a text of its own.
        flat = {name: x.flatten(0, 1) for name, x in inputs.items() if x.shape[:3] == mask.shape}
        flat = right_padded(flat, torch.empty(0))[0]
        choices = {name: x.unflatten(0, mask.shape[:2]) for name, x in flat.items()}
        return {**inputs, **choices}, targets
    real = mask.bool()
    order = (~real).byte().argsort(dim=1, stable=True)[:, : max(int(real.sum(1).max()), 1)]
    rows = torch.arange(len(mask), device=mask.device)[:, None]

    def moved(tensor: Tensor) -> Tensor:
        return tensor[rows, order] if tensor.shape[:2] == mask.shape else tensor

    if targets.shape == mask.shape and not targets.is_floating_point():
        targets = moved(targets.to(mask.device).masked_fill(~real, IGNORE))
    return {name: moved(tensor) for name, tensor in inputs.items()}, targets
