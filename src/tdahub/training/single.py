"""Training of one model, which can go on after an interruption."""

import io
import math
import pickle
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdahub._progress import notice, progress
from tdahub._randomness import generator, seeded
from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.models.architectures import LeNet, ResNet9
from tdahub.objectives.base import FullObjective, widened
from tdahub.store.disk import write_bytes
from tdahub.training.batches import BatchPart, epoch_batches, noise_seed, parts_of, resident
from tdahub.training.devices import attempt, repeatable
from tdahub.training.frozen import FrozenLayers
from tdahub.training.optimization import Optimization
from tdahub.training.precision import Precision
from tdahub.training.predict import check_fit, quality

# Epochs quicker than this are kept in runs, so that keeping them takes a small share of the time.
MIN_SECONDS = 1.0
_PATIENCE = 20
# A last epoch whose loss is this many times the untrained model's has blown up, finite or not.
_BLOWN_UP = 10


class ResumePoint:
    """All that the next epoch depends on, in the file `path`. With no path, nothing is kept."""

    def __init__(
        self,
        path: Path | None,
        model: nn.Module,
        optimization: Optimization,
        changes: torch.Generator,
    ) -> None:
        self._path, self._model = path, model
        self._optimization, self._changes = optimization, changes
        self._device = next(model.parameters()).device
        self._due = time.monotonic() + MIN_SECONDS

    def keep(self, progress: dict[str, Any]) -> None:
        if not self._path or (started := time.monotonic()) < self._due:
            return
        frozen = {
            name
            for name, parameter in self._model.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }
        kind, keys, *rest = np.random.get_state()
        state = {
            "progress": progress,
            "model": {k: v for k, v in self._model.state_dict().items() if k not in frozen},
            "optimizer": self._optimization.state(),
            "changes": self._changes.get_state(),
            "random": [random.getstate(), (kind, np.asarray(keys).tolist(), *rest)],
            "torch": [module.get_rng_state(*where) for module, where in self._generators()],
        }
        torch.save(state, buffer := io.BytesIO())
        write_bytes(self._path, buffer.getvalue())
        self._due = time.monotonic() + max(MIN_SECONDS, _PATIENCE * (time.monotonic() - started))

    def restore(self) -> dict[str, Any] | None:
        """Put everything back as it was kept, and return that `progress`; None if nothing was."""
        state = {}
        if self._path:
            with attempt(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
                state = torch.load(self._path, "cpu", weights_only=True)
        if "optimizer" not in state:  # Nothing was kept, or not in this form.
            return None
        self._model.load_state_dict(state["model"], strict=False)
        self._optimization.restore(state["optimizer"])
        self._changes.set_state(state["changes"])
        random.setstate(state["random"][0])
        np.random.set_state(state["random"][1])
        for (module, where), kept in zip(self._generators(), state["torch"], strict=True):
            module.set_rng_state(kept, *where)
        return state["progress"]

    def _generators(self) -> list[tuple[Any, tuple[torch.device, ...]]]:
        if self._device.type == "cpu":
            return [(torch, ())]
        return [(torch, ()), (torch.get_device_module(self._device), (self._device,))]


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
    threads: int = 1,
) -> list[dict[str, float]]:
    """Train `model` in place, and leave it on `device` in eval mode.

    ``on_checkpoint(epoch, lr)`` gets the number of finished epochs and the mean learning rate of
    the last. Each epoch returns its ``epoch``, ``loss``, ``lr`` and, with `val`, the objective's
    figures, such as ``val_accuracy``. Finished epochs are kept in the file `snapshot`, from which
    the same call goes on. The number of `threads` decides the rounding.
    """
    device = torch.device(device)
    model.to(device)
    objective = check_fit(model, data, recipe, objective=objective)
    frozen = FrozenLayers(model, data)
    precision = Precision(model, recipe.bfloat16, frozen.blocks)
    data = frozen.run_once(resident(data, device), same_bits=threads == 1)

    def loss_of(part: BatchPart) -> Tensor:
        try:
            with frozen.skipped(part.inputs) as inputs, precision.forward():
                outputs = objective.forward(model, inputs, part.targets)
        except ValueError as error:  # Batch normalisation refuses a last batch of one.
            key = "micro_batch_size" if recipe.micro_batch_size else "batch_size"
            raise ConfigError(
                f"The model cannot train on a batch of {len(part.rows)}: {error}. "
                f"Change training.{key}."
            ) from error
        return part.share_of(objective.mean_loss(widened(outputs), part.targets))

    steps = math.ceil(len(data) / recipe.batch_size)
    checkpoint_epochs = set(recipe.checkpoint_epochs())
    with (
        seeded(noise_seed(seed), device),
        # LeNet keeps full precision, as it must take the same steps alone and in a stack.
        repeatable(device, tf32=type(model) is not LeNet, threads=threads),
        torch.enable_grad(),
        _fast_layout(model),
        progress("Training", recipe.epochs * steps) as advance,
    ):
        optimization = Optimization(model.parameters(), recipe, len(data))
        changes = generator(seed, "augmentation")
        kept = ResumePoint(snapshot, model, optimization, changes)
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
                with precision.products:
                    loss = optimization.step(map(loss_of, parts))
                if untrained == math.inf:  # A batch whose loss terms were all removed has 0.
                    untrained = loss.item() or untrained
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


def converged(model: nn.Module, loss: float, untrained: float = math.inf) -> bool:
    """Return whether the trained weights are finite, and `loss` not far above the `untrained`."""
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    return loss < _BLOWN_UP * max(untrained, 1) and is_finite(trained)


def is_finite(weights: Iterable[Tensor]) -> bool:
    return all(weight.isfinite().all() for weight in weights)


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
