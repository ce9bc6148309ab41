"""A training run as a pure step, in which every row has a weight.

The initial weights, the batches and the dropout masks are those of `train_model` under the same
seed. A row of weight 0 stays in its batch, and the divisor of the batch's loss does not change.
"""

import hashlib
import math
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from tdahub._randomness import generator, seeded
from tdahub.config.training import Training
from tdahub.data.batches import Inputs, to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective
from tdahub.training.augmentation import augment
from tdahub.training.frozen import FrozenLayers
from tdahub.training.optimization import schedule
from tdahub.training.predict import like_lengths
from tdahub.training.repeatable import repeatable
from tdahub.training.single import converged, epoch_order, noise_seed, resident
from tdahub.training.stacked.models import Stack
from tdahub.training.updates import UPDATES, Moments, Settings


@dataclass(frozen=True, eq=False)
class State:
    """A run after some `steps`: its trainable `weights` and the optimizer's `moments`, by name."""

    weights: Mapping[str, Tensor]
    moments: Mapping[str, Moments]
    steps: int
    random: Tensor  # the generator that dropout draws from
    loss: Tensor  # of the last batch, with every row at weight 1


@dataclass(frozen=True, eq=False)
class Batch:
    """The training `rows` ``[B]`` of one step. Text comes in `parts` of like length."""

    rows: Tensor
    parts: Sequence[tuple[Tensor, Inputs, Tensor]]  # rows, inputs and targets
    settings: Settings

    @property
    def lr(self) -> float:
        return self.settings["lr"]


class FixedRun(nn.Module):
    """The run that starts from the weights of `model`, which nothing else may use."""

    def __init__(
        self,
        model: nn.Module,
        data: Examples,
        recipe: Training,
        seed: int,
        objective: FullObjective,
    ) -> None:
        super().__init__()
        self.model, self._recipe, self._seed, self._objective = model, recipe, seed, objective
        self._device = next(model.parameters()).device
        self._frozen = FrozenLayers(model, data)
        self._data = self._frozen.run_once(resident(data, self._device))
        model.train()
        # Found once, since functional_call would look for tied weights at every step.
        first = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
        every = model.named_parameters("model", remove_duplicate=False)
        self._sources = {name: first[weight] for name, weight in every if weight in first}
        self._frozen.eval()

    def start(self) -> State:
        trained = {name: w.detach() for name, w in self.model.named_parameters() if w.requires_grad}
        random = torch.Generator(self._device).manual_seed(noise_seed(self._seed)).get_state()
        return State(trained, {name: {} for name in trained}, 0, random, torch.tensor(math.nan))

    def batches(self) -> Iterator[Batch]:
        data, recipe, device = self._data, self._recipe, self._device
        settings, changes = iter(schedule(recipe, len(data))), generator(self._seed, "augmentation")
        for epoch in range(1, recipe.epochs + 1):
            order = epoch_order(len(data), self._seed, epoch).to(data.labels.device)
            for rows in order.split(recipe.batch_size):
                parts = []
                is_text = isinstance(data, TextExamples)
                for group in like_lengths(data, rows, device) if is_text else [rows]:  # type: ignore[arg-type]
                    inputs, targets = data.take(group)
                    if recipe.augmentation:
                        inputs = augment(inputs, recipe.augmentation, changes)
                    parts.append((group.to(device), to_device(inputs, device), targets.to(device)))
                yield Batch(rows.cpu(), parts, next(settings))

    def step(self, state: State, batch: Batch, row_weights: Tensor) -> State:
        """Return the state after `batch`, and change nothing.

        If `row_weights` ``[N]`` requires a gradient, the new state is differentiable in it.
        """
        keep_graph, random = row_weights.requires_grad, self._generator()
        weights = {
            name: weight
            if keep_graph and weight.requires_grad
            else weight.detach().requires_grad_()
            for name, weight in state.weights.items()
        }
        callers = random.get_state()
        try:
            random.set_state(state.random)
            with torch.enable_grad():
                grads, loss = self._gradients(weights, batch, row_weights)
            drawn = random.get_state()
        finally:
            random.set_state(callers)
        moments, update = dict(state.moments), UPDATES[self._recipe.optimizer]
        with torch.set_grad_enabled(keep_graph):
            if most := self._recipe.max_grad_norm:
                norm = torch.stack([grad.norm() for grad in grads.values()]).norm()
                grads = {n: grad * (most / (norm + 1e-6)).clamp(max=1) for n, grad in grads.items()}
            for name, grad in grads.items():
                weights[name], moments[name] = update(
                    weights[name], grad, moments[name], state.steps + 1, batch.settings
                )
        return State(weights, moments, state.steps + 1, drawn, loss)

    def run(self, row_weights: Tensor) -> tuple[list[float], list[float]]:
        """Train the model in place. Return each member's last epoch's loss, and its first loss."""
        state, losses, row_weights = self.start(), [], row_weights.float().to(self._device)
        with seeded(noise_seed(self._seed), self._device), repeatable(self._device):
            for batch in self.batches():
                state = self.step(state, batch, row_weights)
                losses.append(state.loss.view(-1))
        with torch.no_grad():
            for name, weight in state.weights.items():
                self.model.get_parameter(name).copy_(weight)
        self.model.eval()
        last_epoch = losses[-(len(losses) // self._recipe.epochs) :]
        return torch.stack(last_epoch).mean(0).tolist(), losses[0].tolist()

    def forward(self, inputs: Inputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the mean loss."""
        with self._frozen.skipped(inputs) as own:
            outputs = self._objective.run(self.model, own, targets)
        return outputs, self._objective.mean_loss(outputs, targets)

    def _gradients(
        self, weights: Mapping[str, Tensor], batch: Batch, row_weights: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        named = {name: weights[source] for name, source in self._sources.items()}
        options: dict[str, Any] = {"create_graph": row_weights.requires_grad, "allow_unused": True}
        grads: dict[str, Tensor] = {}
        losses = []
        for rows, inputs, targets in batch.parts:
            outputs, loss = functional_call(self, named, (inputs, targets), tie_weights=False)
            loss = loss * len(rows) / len(batch.rows) if len(batch.parts) > 1 else loss
            # A row's loss depends on its own outputs alone, so its weight can be applied there.
            scale = row_weights[..., rows].to(outputs)
            scale = scale.view(*scale.shape, *[1] * (outputs.ndim - scale.ndim))
            with outputs.register_hook(scale.mul):
                found = torch.autograd.grad(loss.sum(), list(weights.values()), **options)
            for name, grad in zip(weights, found, strict=True):
                if grad is not None:
                    grads[name] = grads[name] + grad if name in grads else grad
            losses.append(loss.detach())
        return grads, sum(losses[1:], losses[0])

    def _generator(self) -> torch.Generator:
        if self._device.type == "cuda":
            return torch.cuda.default_generators[self._device.index]
        return torch.default_generator


class _StackedRun(FixedRun):
    """The same run for each member of a stack, with row weights ``[K, N]``."""

    def forward(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(inputs[None])
        repeated = targets.expand(len(outputs), *targets.shape)
        return outputs, self._objective.stacked_losses(outputs, repeated)


def train_fixed(
    models: Sequence[nn.Module],
    row_weights: Tensor,
    data: Examples,
    recipe: Training,
    seed: int,
    objective: FullObjective,
) -> list[bool]:
    """Train `models` in place, each at its `row_weights` ``[K, N]``, and say which converged."""
    if len(models) == 1:
        last, first = FixedRun(models[0], data, recipe, seed, objective).run(row_weights[0])
    else:
        stack = Stack([model.eval() for model in models], [])
        last, first = _StackedRun(stack, data, recipe, seed, objective).run(row_weights)
        stack.write_back()
    return list(map(converged, models, last, first))


def require_replayable(model: nn.Module, recipe: Training | None, device: torch.device) -> None:
    """Refuse a run that cannot be repeated, or in which a row of weight 0 would still count."""
    if recipe is None:
        reason = "a train_fn cannot be replayed. Give the card a training section in its place"
    elif any(isinstance(module, _BatchNorm) for module in model.modules()):
        reason = "batch normalisation would still see a dropped row. Use another normalisation"
    elif recipe.scheduler == "reduce_on_plateau":
        reason = "under reduce_on_plateau the rates depend on the rows. Use another scheduler"
    elif device.type not in ("cpu", "cuda"):
        reason = f"dropout cannot be replayed on {device.type}. Use cpu or cuda"
    else:
        return
    raise ConfigError(f"There is no fixed run of this model, as {reason}, or a fresh run.")


@cache
def processor(device: torch.device) -> str:
    """Name the kind of processor by how it rounds, since a fixed run amplifies just that."""
    values = torch.randn(96, 96, generator=generator(0, "processor")).to(device)
    with repeatable(device):
        sample = nn.functional.gelu(values @ values.T).softmax(1) @ values
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{name} {hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()[:8]}"
