"""Whether a model and an objective are those that built a bundle, and how well the model learnt."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tdahub._randomness import seeded
from tdahub.benchmarks.core.rows import TaskData, Tensors, share
from tdahub.config.card import Card
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError, IntegrityError
from tdahub.objectives.base import OBJECTIVES, FullObjective
from tdahub.objectives.resolving import card_objective, default_objective
from tdahub.training.predict import predict, quality

_PROBES = 32
_TOLERANCE = 1e-3  # of the largest logit: far above rounding on another processor
_VALUES = "objective_values"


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
    for name, rows in {"train": data.train, "eval": data.pool}.items():
        if isinstance(rows, TextExamples):  # the share that is longer than the model reads
            figures[f"{name}_truncated"] = share(rows.truncated)
    return figures


class _Absent(FullObjective):
    """A user's objective whose code is not here. Scoring a matrix, as a board does, needs none."""

    measurements = ("measure",)

    def __init__(self, card: Card) -> None:
        assert card.objective
        self.name, self._id = card.objective.name, card.id

    def loss(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            f"{self._id} was built with its author's own objective, {self.name!r}. Pass that as "
            f"objective=, or run @register_objective({self.name!r}) first."
        )

    measured = loss


def stored_objective(card: Card, given: Any, truth: Tensors) -> FullObjective:
    """Return the objective of a bundle. `given` can stand in only for a user's own."""
    named = card.objective
    if named and _VALUES in truth:
        known = given is not None or named.name in OBJECTIVES
        return card_objective(card, given) if known else _Absent(card)
    built = card_objective(card)
    if not named and built.labels == "classes":
        built = default_objective(truth["logits"])
    if given is not None and card_objective(card, given).identity() != built.identity():
        raise ConfigError(
            f"{card.id} was built with the objective {built.name}, and its truth holds for no "
            "other. Leave out objective=."
        )
    return built


def to_recognise(objective: FullObjective, outputs: Tensor, data: TaskData) -> Tensors:
    """Return what a bundle stores of a user's objective, since no fingerprint covers its code."""
    return {} if objective.given is objective else {_VALUES: _values(objective, outputs, data)}


def main_measurements(
    objective: FullObjective, data: TaskData, truth: Tensors, name: str
) -> Tensor:
    """Return ``[P]``, of the main model. A user's objective is not needed, as they are stored."""
    if _VALUES in truth:
        return truth[_VALUES][2]
    return objective.outcomes(truth["logits"][None, None].clone(), data.pool.labels, name)[0, 0]


def check_objective(objective: FullObjective, card: Card, data: TaskData, truth: Tensors) -> None:
    if (stored := truth.get(_VALUES)) is None:
        return
    values = _values(objective, truth["logits"], data)
    if not torch.allclose(values, stored, rtol=1e-4, atol=1e-6):
        raise IntegrityError(
            f"The objective {objective.name!r} does not give the losses and measurements that "
            f"{card.id} was built with. Pass the one that built it as objective=, or build the "
            "card again under another id."
        )


@torch.no_grad()
def _values(objective: FullObjective, outputs: Tensor, data: TaskData) -> Tensor:
    """Return ``[4, P]``. Other rows' targets add the large errors that a fitted model lacks."""
    labels = data.pool.labels

    def measure(outputs: Tensor, targets: Tensor) -> Tensor:
        return objective.outcomes(outputs[None, None], targets)[0, 0]

    functions = (objective.row_losses, measure)
    values = [f(outputs.clone(), labels.roll(shift, 0)) for f in functions for shift in (0, 1)]
    return torch.stack(values).float().nan_to_num()
