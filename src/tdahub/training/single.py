"""Training of one model."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from tdahub._progress import notice, progress
from tdahub._randomness import generator, seeded
from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.models.lenet import LeNet
from tdahub.models.resnet9 import ResNet9
from tdahub.objectives.base import FullObjective
from tdahub.training.batches import Part, epoch_batches, noise_seed, parts_of, resident
from tdahub.training.frozen import FrozenLayers
from tdahub.training.optimization import Optimization
from tdahub.training.predict import check_fit, quality
from tdahub.training.repeatable import repeatable
from tdahub.training.snapshot import Snapshot

# A last epoch whose loss is this many times the untrained model's has blown up, finite or not.
_BLOWN_UP = 10


class DivergenceError(ConfigError):
    """Training blew up."""


def train_model(
    model: nn.Module,
    data: Examples,
    recipe: Training,
    seed: int,
    *,
    device: str | torch.device = "cpu",
    val: Examples | None = None,
    on_checkpoint: Callable[[int, float], None] | None = None,
    snapshot: Path | None = None,
    objective: FullObjective | None = None,
) -> list[dict[str, float]]:
    """Train `model` in place, and leave it on `device` in eval mode.

    ``on_checkpoint(epoch, lr)`` gets the number of finished epochs and the mean learning rate of
    the last. Each epoch returns its ``epoch``, ``loss``, ``lr`` and, with `val`, the objective's
    figures, such as ``val_accuracy``. Finished epochs are kept in the file `snapshot`, from which
    the same call goes on.
    """
    device = torch.device(device)
    model.to(device)
    objective = check_fit(model, data, recipe, objective=objective)
    frozen = FrozenLayers(model, data)
    data = frozen.run_once(resident(data, device))
    steps = math.ceil(len(data) / recipe.batch_size)
    checkpoint_epochs = set(recipe.checkpoint_epochs())
    with (
        seeded(noise_seed(seed), device),
        # LeNet keeps full precision, as it must take the same steps alone and in a stack.
        repeatable(device, tf32=type(model) is not LeNet),
        torch.enable_grad(),
        _fast_layout(model),
        progress("Training", recipe.epochs * steps) as advance,
    ):
        optimization = Optimization(model.parameters(), recipe, len(data))
        changes = generator(seed, "augmentation")
        kept = Snapshot(snapshot, model, optimization, changes)
        done = kept.restore() or {"history": [], "untrained": math.inf}
        history, untrained = done["history"], done["untrained"]
        if history:
            notice(f"Resuming after epoch {len(history)} of {recipe.epochs}")
            advance(len(history) * steps)
        for epoch in range(len(history) + 1, recipe.epochs + 1):
            model.train()
            frozen.eval()
            total, rates = torch.zeros((), device=device), []
            for (rows,) in epoch_batches(len(data), recipe, [seed], epoch, data.labels.device):
                rates.append(optimization.settings["lr"])
                parts = parts_of(model, data, rows, recipe, changes, device)
                loss = optimization.step(_loss(objective, model, frozen, part) for part in parts)
                untrained = loss.item() if untrained == math.inf else untrained
                total += loss * len(rows)
                advance(1)
            model.eval()
            record = {
                "epoch": epoch,
                "loss": total.item() / len(data),
                "lr": statistics.mean(rates),
            }
            # An early spike may pass, so only the last epoch is held to the untrained loss.
            if not converged(
                model, record["loss"], untrained if epoch == recipe.epochs else math.inf
            ):
                raise DivergenceError(
                    f"Training diverged in epoch {epoch} (loss {record['loss']:.3g}). "
                    "Lower training.lr, or normalize the inputs and any numeric targets."
                )
            optimization.end_epoch(record["loss"])
            if val is not None:
                record |= {f"val_{k}": v for k, v in quality(model, val, objective).items()}
            history.append(record)
            if on_checkpoint and epoch in checkpoint_epochs:
                on_checkpoint(epoch, record["lr"])
            kept.keep({"history": history, "untrained": untrained})
    model.zero_grad()
    model.eval()
    return history


def _loss(objective: FullObjective, model: nn.Module, frozen: FrozenLayers, part: Part) -> Tensor:
    try:
        with frozen.skipped(part.inputs) as inputs:
            outputs = objective.run(model, inputs, part.targets)
    except ValueError as error:  # Batch normalisation refuses a last batch of one.
        raise ConfigError(
            f"The model cannot train on a batch of {len(part.rows)}: {error}. "
            "Change training.batch_size."
        ) from error
    return part.share_of(objective.mean_loss(outputs, part.targets))


def converged(model: nn.Module, loss: float, untrained: float = math.inf) -> bool:
    """Return whether the weights are finite, and `loss` not far above the `untrained` one."""
    return loss < _BLOWN_UP * max(untrained, 1) and all(
        weight.isfinite().all() for weight in model.parameters()
    )


@contextmanager
def _fast_layout(model: nn.Module) -> Iterator[None]:
    """Hold filters channels-last. Other people's models may call ``view``, which that breaks."""
    known = type(model) in (LeNet, ResNet9)
    filters = [weight for weight in model.parameters() if known and weight.ndim == 4]
    for weight in filters:
        weight.data = weight.data.clone(memory_format=torch.channels_last)
    try:
        yield
    finally:
        for weight in filters:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
