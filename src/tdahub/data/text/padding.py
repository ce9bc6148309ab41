"""Sequences of different lengths in one batch, each of which gets what it would get alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from tdahub.errors import DataError

IGNORE = -100  # a position that has no target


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


def right_padded(inputs: Any, labels: Any = None, *, causal: bool = False) -> tuple[Any, Any]:
    """Move the padding of a batch to the right, and cut what no row needs.

    Models count positions from the left edge, so only then is a row's output what it is alone.
    `labels` have a tag for each position or, if `causal`, a token, and move too. Inputs without an
    ``attention_mask`` are returned as they are.
    """
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if mask is not None and mask.ndim == 3:  # Each choice is a text of its own.
        flat = {name: x.flatten(0, 1) for name, x in inputs.items() if x.shape[:3] == mask.shape}
        choices = {k: x.unflatten(0, mask.shape[:2]) for k, x in right_padded(flat)[0].items()}
        return {**inputs, **choices}, labels
    if mask is not None and mask.ndim == 2 and not mask.all():
        real = mask.bool()
        labelled = torch.zeros_like(real) if labels is None else labels.to(mask.device) != IGNORE
        if causal:
            # The label right after a row's tokens is predicted from them alone. It is the end
            # token wherever that also pads, and the mask is input_ids != pad_token_id.
            last = real & (real.cumsum(1) == real.sum(1, keepdim=True))
            real = real | (pad(last, (1, -1)) & labelled)
            inputs = {**inputs, "attention_mask": real.to(mask.dtype)}
        _check_padding(real, labelled, inputs.get("position_ids"))
        order = (~real).byte().argsort(dim=1, stable=True)[:, : max(int(real.sum(1).max()), 1)]
        rows = torch.arange(len(mask), device=mask.device)[:, None]
        inputs = {k: x[rows, order] if x.shape[:2] == mask.shape else x for k, x in inputs.items()}
        labels = None if labels is None else labels.to(mask.device)[rows, order]
    if causal and (positions := inputs.get("position_ids")) is not None:
        _refuse_packed(positions, inputs.get("attention_mask", torch.ones_like(positions)).bool())
    return inputs, labels


def trimmed(inputs: Any, targets: Tensor) -> tuple[Any, Tensor]:
    """Return some rows of a batch that is padded on the right, without what none of them needs."""
    if (mask := inputs.get("attention_mask")) is None or "input_ids" not in inputs or not len(mask):
        return inputs, targets
    width = int(mask.flatten(0, -2).any(0).nonzero().max()) + 1
    if targets.shape == mask.shape and (targets[:, width:] == IGNORE).all():
        targets = targets[:, :width]
    return {k: x[..., :width] if x.shape == mask.shape else x for k, x in inputs.items()}, targets


def decoder_targets(targets: Tensor) -> Tensor:
    """Return an encoder-decoder's answers ``[B, L]``, padded on the right."""
    try:
        return right_padded({"attention_mask": targets != IGNORE}, targets)[1]
    except DataError:
        raise DataError(
            "An encoder-decoder's targets are its answer alone, so −100 may only pad them."
        ) from None


def _check_padding(real: Tensor, labelled: Tensor, positions: Tensor | None) -> None:
    """Refuse rows whose loss would be another without their padding."""
    advice = "If the padding token is also the end token, make the mask from the rows' lengths."
    if (labelled & ~real).any():
        raise DataError(
            "A row has labels where its attention_mask is 0, and a loss on padding depends on the "
            f"batch. Give padding the label −100, and every real token the mask 1. {advice}"
        )
    starts = real & ~pad(real, (1, -1))
    if positions is None and (starts.sum(1) > 1).any():
        raise DataError(
            "A row's attention_mask is 0 between its tokens, which moves the positions of those "
            f"that follow. Pad only at the ends, and give every real token the mask 1. {advice}"
        )


def _refuse_packed(positions: Tensor, real: Tensor) -> None:
    """transformers keeps packed texts apart only without a mask, and so not in a padded batch."""
    if positions.shape == real.shape and (positions.diff() < 1)[real[:, 1:]].any():
        raise DataError(
            "The position_ids of a row start again, as where several texts are packed into one. "
            "Give each text a row of its own."
        )


def config_of(model: nn.Module | None) -> Any:
    """Return the configuration of the outermost `transformers` model in `model`, if it has one."""
    configs = (
        (getattr(module, "config", None) for module in model.modules()) if model is not None else ()
    )
    return next((config for config in configs if config is not None), None)


def length_classes(lengths: Tensor, model: nn.Module | None) -> Tensor:
    """Return a number for each row, which rises with its length. Rows of a batch must share it.

    LongRoPE turns every position otherwise once the batch is wider than the length that the model
    was pretrained on, and dynamic RoPE does so with each token beyond its own limit.
    """
    config = config_of(model)
    config = getattr(config, "text_config", None) or config
    settings = getattr(config, "rope_parameters", None) or {}
    classes = torch.zeros_like(lengths)
    for rope in (settings, *settings.values()):  # Kinds of layers may each have their own.
        kind = rope.get("rope_type", "") if isinstance(rope, Mapping) else ""
        if kind == "longrope":
            classes += lengths > rope["original_max_position_embeddings"]
        elif "dynamic" in kind:
            classes += (lengths - config.max_position_embeddings).clamp_min(0)
    return classes


def like_lengths(lengths: Tensor, tokens: int, model: nn.Module | None) -> list[Tensor]:
    """Return the places of rows in batches of at most `tokens` once padded, the longest first."""
    order = lengths.argsort(descending=True, stable=True)
    counts = length_classes(lengths[order], model).unique_consecutive(return_counts=True)[1]
    groups = []
    for left in order.split(counts.tolist()):
        while len(left):
            size = max(1, tokens // int(lengths[left[0]]))
            groups.append(left[:size])
            left = left[size:]
    return groups
