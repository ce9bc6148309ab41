"""A training run as a pure step, in which every row has a weight.

The initial weights, the batches and the dropout masks are those of `train_model` under the same
seed. A row of weight 0 stays in its batch, and the divisor of the batch's loss does not change.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tdahub._randomness import generator
from tdahub.config.training import Training
from tdahub.data.batches import Inputs
from tdahub.data.examples import Examples
from tdahub.objectives.base import FullObjective, widened
from tdahub.training.batches import BatchPart, epoch_batches, noise_seed, parts_of, resident
from tdahub.training.devices import repeatable
from tdahub.training.frozen import FrozenLayers
from tdahub.training.optimization import schedule
from tdahub.training.precision import Precision
from tdahub.training.single import converged
from tdahub.training.stack import Stack
from tdahub.training.updates import UPDATES, Moments, Settings

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class State:
    """A run after some `steps`: its trainable `weights` and the optimizer's `moments`, by name."""

    weights: Mapping[str, Tensor]
    moments: Mapping[str, Moments]
    steps: int
    random: Tensor  # the generator that dropout draws from
    # How many of the steps gave each weight a gradient. An optimizer skips it in the others.
    updates: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Batch:
    """The training `rows` ``[B]`` of one step, whose learning rate is `lr`."""

    rows: Tensor
    parts: Sequence[BatchPart]
    settings: Settings
    number: int  # from 0
    changes: Tensor | None  # the generator that augmentation draws from, after this batch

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
        self.model, self.recipe, self._seed, self.objective = model, recipe, seed, objective
        self.device = next(model.parameters()).device
        self._frozen = FrozenLayers(model, data)
        self.precision = Precision(model, recipe.bfloat16, self._frozen.blocks)
        self.data = self._frozen.run_once(resident(data, self.device))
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
        self.steps = recipe.epochs * math.ceil(len(data) / recipe.batch_size)

    def start(self) -> State:
        trained = {name: w.detach() for name, w in self.model.named_parameters() if w.requires_grad}
        random = torch.Generator(self.device).manual_seed(noise_seed(self._seed)).get_state()
        return State(trained, {name: {} for name in trained}, 0, random, dict.fromkeys(trained, 0))

    def batches(self, after: Batch | None = None) -> Iterator[Batch]:
        """Yield every step's batch, or those that come `after` one of them."""
        data, recipe, device = self.data, self.recipe, self.device
        changes, each_epoch = generator(self._seed, "augmentation"), self.steps // recipe.epochs
        if after and after.changes is not None:
            changes.set_state(after.changes)
        first, settings = after.number + 1 if after else 0, schedule(recipe, len(data))
        for number in range(first, self.steps):
            epoch, place = divmod(number, each_epoch)
            if number == first or not place:
                rows_by_step = epoch_batches(
                    len(data), recipe, [self._seed], epoch + 1, data.labels.device
                )
            rows = rows_by_step[place][0].clone()
            parts = list(parts_of(self.model, data, rows, recipe, changes, device))
            drawn = changes.get_state() if recipe.augmentation else None
            yield Batch(rows.cpu(), parts, settings[number], number, drawn)

    def step(self, state: State, batch: Batch, row_weights: Tensor) -> State:
        """Return the state after `batch`, and change nothing.

        If `row_weights` ``[N]`` requires a gradient, the new state is differentiable in it.
        """
        keep_graph = row_weights.requires_grad
        moments, updates = dict(state.moments), dict(state.updates)
        weights = {
            name: weight
            if keep_graph and weight.requires_grad
            else weight.detach().requires_grad_()
            for name, weight in state.weights.items()
        }
        with self.drawing_from(state) as random:
            grads, drawn = self.gradients(weights, batch, row_weights), random.get_state()
        with torch.set_grad_enabled(keep_graph):
            if self.recipe.max_grad_norm:
                factor = self.clipping(grads)
                grads = {name: grad * factor for name, grad in grads.items()}
            for name, grad in grads.items():
                updates[name] += 1
                weights[name], moments[name] = UPDATES[self.recipe.optimizer](
                    weights[name], grad, moments[name], updates[name], batch.settings
                )
        return State(weights, moments, state.steps + 1, drawn, updates)

    @contextmanager
    def drawing_from(self, state: State) -> Iterator[torch.Generator]:
        """Have dropout draw the masks of the step after `state`."""
        random = self._generator()
        callers = random.get_state()
        try:
            yield random.set_state(state.random)
        finally:
            random.set_state(callers)

    @torch.enable_grad()
    def gradients(
        self, weights: Mapping[str, Tensor], batch: Batch, row_weights: Tensor
    ) -> dict[str, Tensor]:
        """Return the gradients of the batch's loss, for those of `weights` that it uses."""
        with self.precision.products:
            return self.holding(weights, partial(self._gradients, weights, batch, row_weights))

    def holding(self, weights: Mapping[str, Tensor], work: Callable[[], _T]) -> _T:
        """Do `work` with `weights` in the model, as a backward pass may rerun its layers."""
        named = {name: weights[source] for name, source in self._sources.items()}
        return functional_call(self, named, (work,), tie_weights=False)

    def forward(self, work: Callable[[], _T]) -> _T:
        return work()

    def clipping(self, grads: Mapping[str, Tensor]) -> Tensor:
        """Return the factor by which ``max_grad_norm`` scales `grads`."""
        norm = torch.stack([grad.norm() for grad in grads.values()]).norm()
        return (self.recipe.max_grad_norm / (norm + 1e-6)).clamp(max=1)

    def end(self, row_weights: Tensor) -> State:
        """Return the state after the last step."""
        state = self.start()
        with repeatable(self.device):
            for batch in self.batches():
                state = self.step(state, batch, row_weights)
        return state

    def run(self, row_weights: Tensor) -> None:
        """Train the model in place."""
        state = self.end(row_weights.float().to(self.device))
        with torch.no_grad():
            for name, weight in state.weights.items():
                self.model.get_parameter(name).copy_(weight)
        self.model.eval()

    def _gradients(
        self, weights: Mapping[str, Tensor], batch: Batch, row_weights: Tensor
    ) -> dict[str, Tensor]:
        options: dict[str, Any] = {"create_graph": row_weights.requires_grad, "allow_unused": True}
        grads: dict[str, Tensor] = {}
        for part in batch.parts:
            with self._frozen.skipped(part.inputs) as inputs:
                outputs, loss = self._loss(inputs, part.targets)
            loss = part.share_of(loss)
            # A row's loss depends on its own outputs alone, so its weight can be applied there.
            scale = row_weights[..., part.rows].to(outputs)
            scale = scale.view(*scale.shape, *[1] * (outputs.ndim - scale.ndim))
            with outputs.register_hook(scale.mul):
                found = torch.autograd.grad(loss, list(weights.values()), **options)
            for name, grad in zip(weights, found, strict=True):
                if grad is not None:
                    grads[name] = grads[name] + grad if name in grads else grad
        return grads

    def _loss(self, inputs: Inputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the mean loss."""
        with self.precision.forward():
            outputs = widened(self.objective.forward(self.model, inputs, targets))
        return outputs, self.objective.mean_loss(outputs, targets)

    def _generator(self) -> torch.Generator:
        if self.device.type == "cuda":
            return torch.cuda.default_generators[self.device.index]
        return torch.default_generator


class _StackedRun(FixedRun):
    """The same run for each member of a stack, with row weights ``[K, N]``."""

    def _loss(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        with self.precision.forward():
            outputs = widened(self.model(inputs[None]))
        repeated = targets.expand(len(outputs), *targets.shape)
        return outputs, self.objective.stacked_losses(outputs, repeated).sum()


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
