"""Whether a model is the benchmark's, and how well it learnt its task."""

import torch
from torch import Tensor, nn

from tdahub._randomness import seeded
from tdahub.benchmarks.core.task_data import TaskData, Tensors, share
from tdahub.config.card import Card
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError, IntegrityError
from tdahub.objectives.base import FullObjective
from tdahub.training.predict import predict, quality

_PROBES = 32
_TOLERANCE = 1e-3  # of the largest logit: far above rounding on another processor


def check_model(
    model: nn.Module, objective: FullObjective, card: Card, data: TaskData, truth: Tensors
) -> None:
    """Refuse a model that does not give the stored logits. No fingerprint covers its code."""
    stored = truth["logits"][:_PROBES]
    logits = predict(model, data.pool.subset(torch.arange(len(stored))), objective)
    if not _agree(logits, stored):
        raise IntegrityError(
            f"The model {card.model.name!r} does not give the logits that {card.id} was built "
            "with. Register the code that built it, or pass that as model=; it must not be random "
            "in eval mode. Or build the card again under another id."
        )


@torch.no_grad()
def require_fixed_outputs(spare: nn.Module, objective: FullObjective, rows: Examples) -> None:
    """Refuse, before any training, what `check_model` would after it. This spoils `spare`."""
    with seeded(0):
        for weight in spare.parameters():
            if weight.ndim > 1 and not weight.any():  # as in an adapter: it hides what is below
                weight.normal_(0, 0.1)
        few = torch.arange(min(len(rows), 4))
        together = predict(spare, rows.subset(few), objective)
        apart = torch.cat([predict(spare, rows.subset(part), objective) for part in few.split(2)])
    if together.isfinite().all() and not _agree(apart, together):
        raise ConfigError(
            "In eval mode, the model's output for an example is random or depends on the rest of "
            "its batch, so no attribution is defined. Look for F.dropout without "
            "training=self.training, sampling, BatchNorm without running statistics, or "
            "padding that is not masked."
        )


def _agree(logits: Tensor, stored: Tensor) -> bool:
    limit = max(_TOLERANCE, 4 * torch.finfo(stored.dtype).eps) * stored.abs().max()
    return logits.shape == stored.shape and bool((logits - stored).abs().max() <= limit)


def freeze_as_built(model: nn.Module, card: Card, truth: Tensors) -> None:
    """Freeze what the build had frozen: it decides the gradients, and no logit shows it."""
    if (flags := truth.get("trainable")) is None:
        return
    weights = list(model.parameters())
    if flags.shape != (len(weights),):
        raise IntegrityError(
            f"The model has {len(weights)} parameters, and {card.id} was built with "
            f"{flags.numel()}. It must tie the same weights."
        )
    for weight, trainable in zip(weights, flags.tolist(), strict=True):
        weight.requires_grad_(bool(trainable))


def model_figures(model: nn.Module, objective: FullObjective, data: TaskData) -> dict[str, float]:
    sets = {"train": data.train, "val": data.val, "eval": data.held_out}
    figures = {
        f"{name}_{figure}": value
        for name, rows in sets.items()
        if rows
        for figure, value in quality(model, rows, objective).items()
    }
    return figures | _truncation(data)


def _truncation(data: TaskData) -> dict[str, float]:
    """Return the shares of text rows that are longer than the model reads."""
    sets = {"train": data.train, "eval": data.pool}
    return {
        f"{name}_truncated": share(rows.truncated)
        for name, rows in sets.items()
        if isinstance(rows, TextExamples)
    }
