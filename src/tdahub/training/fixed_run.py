"""A training run as a pure step, in which every row has a weight.

The initial weights, the batches and the dropout masks are those of `train_model` under the same
seed. A row of weight 0 stays in its batch, and the divisor of the batch's loss does not change.
"""

import hashlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tdahub._randomness import generator, seeded
from tdahub.config.training import Training
from tdahub.data.batches import Inputs, to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.objectives.base import FullObjective
from tdahub.training.augmentation import augment
from tdahub.training.frozen import FrozenLayers
from tdahub.training.optimization import schedule
from tdahub.training.predict import like_lengths
from tdahub.training.repeatable import repeatable
from tdahub.training.single import converged, epoch_order, noise_seed, resident
from tdahub.training.stacked.models import Stack
from tdahub.training.updates import UPDATES, Moments, Settings

_AS_IN_BATCH_NORM = "as in batch normalisation, so a dropped row would count. Use other layers"


@dataclass(frozen=True, eq=False)
class State:
    """A run after some `steps`: its trainable `weights` and the optimizer's `moments`, by name."""

    weights: Mapping[str, Tensor]
    moments: Mapping[str, Moments]
    steps: int
    random: Tensor  # the generator that dropout draws from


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
        self._sources = {
            name: first[weight]
            for prefix, module in model.named_modules(prefix="model")
            for name, weight in module.named_parameters(prefix, False, remove_duplicate=False)
            if weight in first
        }
        self._frozen.eval()

    def start(self) -> State:
        trained = {name: w.detach() for name, w in self.model.named_parameters() if w.requires_grad}
        random = torch.Generator(self._device).manual_seed(noise_seed(self._seed)).get_state()
        return State(trained, {name: {} for name in trained}, 0, random)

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
        named = {name: weights[source] for name, source in self._sources.items()}
        callers = random.get_state()
        try:
            random.set_state(state.random)
            with torch.enable_grad():
                arguments = (weights, batch, row_weights)
                grads = functional_call(self, named, arguments, tie_weights=False)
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
        return State(weights, moments, state.steps + 1, drawn)

    def run(self, row_weights: Tensor) -> None:
        """Train the model in place."""
        state, row_weights = self.start(), row_weights.float().to(self._device)
        with repeatable(self._device):
            for batch in self.batches():
                state = self.step(state, batch, row_weights)
        with torch.no_grad():
            for name, weight in state.weights.items():
                self.model.get_parameter(name).copy_(weight)
        self.model.eval()

    def forward(
        self, weights: Mapping[str, Tensor], batch: Batch, row_weights: Tensor
    ) -> dict[str, Tensor]:
        """Return the gradients, while `weights` are in the model: a backward pass may rerun it."""
        options: dict[str, Any] = {"create_graph": row_weights.requires_grad, "allow_unused": True}
        grads: dict[str, Tensor] = {}
        for rows, inputs, targets in batch.parts:
            with self._frozen.skipped(inputs) as own:
                outputs, loss = self._loss(own, targets)
            loss = loss * len(rows) / len(batch.rows) if len(batch.parts) > 1 else loss
            # A row's loss depends on its own outputs alone, so its weight can be applied there.
            scale = row_weights[..., rows].to(outputs)
            scale = scale.view(*scale.shape, *[1] * (outputs.ndim - scale.ndim))
            with outputs.register_hook(scale.mul):
                found = torch.autograd.grad(loss, list(weights.values()), **options)
            for name, grad in zip(weights, found, strict=True):
                if grad is not None:
                    grads[name] = grads[name] + grad if name in grads else grad
        return grads

    @torch.no_grad()
    def fault(self) -> str | None:
        """Try the model on two rows, and say what would keep a step from being pure."""
        inputs, targets = self._data.take(torch.tensor([0, len(self._data) - 1]))
        inputs, targets, random = (
            to_device(inputs, self._device),
            targets.to(self._device),
            self.start().random,
        )

        def first_row(given: Inputs) -> Tensor:
            self._generator().set_state(random)
            with self._frozen.skipped(given) as own:
                return self._loss(own, targets)[0][0]

        buffers = [buffer.clone() for buffer in self.model.buffers()]
        with seeded(0, self._device):
            first, again = first_row(inputs), first_row(inputs)
            beside_another = first_row(inputs[[0, 0]]) if isinstance(inputs, Tensor) else first
        close = partial(torch.allclose, first, rtol=1e-3, atol=1e-5)
        if not all(map(torch.equal, buffers, self.model.buffers())):
            return f"its buffers change as it trains, {_AS_IN_BATCH_NORM}"
        if not close(again):
            return "it draws from another generator than torch's. Draw from torch's"
        return None if close(beside_another) else f"it mixes a batch's rows, {_AS_IN_BATCH_NORM}"

    def _loss(self, inputs: Inputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the mean loss."""
        outputs = self._objective.run(self.model, inputs, targets)
        return outputs, self._objective.mean_loss(outputs, targets)

    def _generator(self) -> torch.Generator:
        if self._device.type == "cuda":
            return torch.cuda.default_generators[self._device.index]
        return torch.default_generator


class _StackedRun(FixedRun):
    """The same run for each member of a stack, with row weights ``[K, N]``."""

    def _loss(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(inputs[None])
        repeated = targets.expand(len(outputs), *targets.shape)
        return outputs, self._objective.stacked_losses(outputs, repeated).sum()


def train_fixed(
    models: Sequence[nn.Module],
    row_weights: Tensor,
    data: Examples,
    recipe: Training,
    seed: int,
    objective: FullObjective,
) -> list[bool]:
    """Train `models` in place, each at its `row_weights` ``[K, N]``, and say which converged.

    Only the weights can tell: the loss of rows that are not trained on may well grow.
    """
    if len(models) == 1:
        FixedRun(models[0], data, recipe, seed, objective).run(row_weights[0])
    else:
        stack = Stack([model.eval() for model in models], [])
        _StackedRun(stack, data, recipe, seed, objective).run(row_weights)
        stack.write_back()
    return [converged(model, 0) for model in models]


@cache
def processor(device: torch.device) -> str:
    """Name the kind of processor by how it rounds, since a fixed run amplifies just that."""
    values = torch.randn(96, 96, generator=generator(0, "processor")).to(device)
    with repeatable(device):
        sample = nn.functional.gelu(values @ values.T).softmax(1) @ values
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{name} {hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()[:8]}"
