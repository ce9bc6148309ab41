"""What an explainer gets if its constructor names ``trainer``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from tdahub._randomness import derive_seed
from tdahub.config.training import Training
from tdahub.errors import ConfigError, ExplainerError
from tdahub.training.devices import repeatable
from tdahub.training.fixed_run import Batch, FixedRun, State
from tdahub.training.reproduction import require_replayable
from tdahub.training.retraining import Retraining, Run
from tdahub.training.scheduler import Scheduler
from tdahub.training.subsets import checked_masks, is_fixed
from tdahub.training.workers import Workers


class Trainer:
    """Replays the benchmark's main run, and trains further models by its recipe.

    Nothing is cached, so a method's seconds include all its training.

    Attributes
    ----------
    models_trained
        How many runs have been replayed or trained so far. Calls of `step` count by the runs
        that so many steps make, rounded up.
    """

    def __init__(self, retraining: Callable[[], Retraining], seed: int, workers: Workers) -> None:
        self._source, self._seed, self._workers = retraining, seed, workers
        self.models_trained = self._steps = 0

    def replay(self) -> Iterator[tuple[State, Batch]]:
        """Yield the state before each step of the main run, and that step's batch."""
        state = self.main_run.start()
        self.models_trained += 1
        for batch in self.main_run.batches():
            yield state, batch
            state = self._step(state, batch, None)

    def step(self, state: State, batch: Batch, row_weights: Tensor | None = None) -> State:
        """Return the state after `batch`, with each row's loss times its `row_weights` ``[N]``.

        If they require a gradient, the new state is differentiable in them.
        """
        if self._steps % self.main_run.steps == 0:
            self.models_trained += 1
        self._steps += 1
        return self._step(state, batch, row_weights)

    def _step(self, state: State, batch: Batch, row_weights: Tensor | None) -> State:
        rows = len(self._retraining.train)
        if row_weights is not None and row_weights.shape != (rows,):
            raise ExplainerError(
                f"row_weights must have shape [N] = [{rows}], not {list(row_weights.shape)}."
            )
        weights = torch.ones(rows) if row_weights is None else row_weights
        graph = _differentiable() if weights.requires_grad else nullcontext()
        with repeatable(self._retraining.device), graph:
            return self.main_run.step(state, batch, weights.to(self._retraining.device))

    def train(self, keep: Any, *, seed: int = 0, run: str = "fresh") -> list[nn.Module]:
        """Return a new model, in eval mode, for each row of the bool masks `keep` ``[K, N]``.

        In a ``"fresh"`` run each has its own initial weights and order, which follow from `seed`.
        A ``"fixed"`` run has those of the main run.
        """
        retraining = self._retraining
        masks, fixed = checked_masks(keep, len(retraining.train)), is_fixed(run)
        if fixed:
            _as_refusal(partial(require_replayable, retraining))
        runs = []
        for place, mask in enumerate(masks):
            # No subset of a benchmark's truth is trained under a seed of this purpose.
            own = self._seed if fixed else derive_seed(self._seed, "trainer", seed, place)
            runs.append(Run(mask, own, fixed, place, keep_weights=True))
        outcomes = Scheduler(retraining, self._workers).outcomes(runs)
        models = list(map(retraining.model_of, outcomes))
        self.models_trained += len(models)
        return [model.to(retraining.device).eval() for model in models]

    def own_run(self, rows: Tensor, seed: int, recipe: Training, smoothing: float) -> FixedRun:
        """Return a fresh run on `rows`, yet to be taken.

        Its Adam has an ``eps_root`` of at least `smoothing` times the first gradient's mean square.
        """
        retraining = replace(self._retraining, recipe=recipe)
        _as_refusal(partial(require_replayable, retraining))
        own = derive_seed(self._seed, "trainer", seed, "run")
        model = retraining.fresh_model(own).to(retraining.device)
        run = FixedRun(model, retraining.train.subset(rows), recipe, own, retraining.objective)
        if (given := recipe.options("optimizer").get("eps_root")) is not None:
            batch = next(run.batches())
            with repeatable(run.device):
                first = run.step(run.start(), batch, torch.ones(len(rows), device=run.device))
            squares = torch.cat([x["square"].flatten() for x in first.moments.values() if x])
            mean = float(squares.mean()) / (1 - batch.settings["betas"][1])
            options = recipe.optimizer_kwargs | {"eps_root": max(given, smoothing * mean)}
            run.recipe = recipe.model_copy(update={"optimizer_kwargs": options})
        return run

    @cached_property
    def _retraining(self) -> Retraining:
        whole = _as_refusal(self._source)
        # Only weights are handed out, so no time is spent on the queries.
        first = whole.queries.subset(torch.tensor([0]))
        return whole.on(first).with_frozen_layers_run()

    @cached_property
    def main_run(self) -> FixedRun:
        retraining = self._retraining
        _as_refusal(partial(require_replayable, retraining))
        assert retraining.recipe
        model = retraining.fresh_model(self._seed).to(retraining.device)
        return FixedRun(
            model, retraining.train, retraining.recipe, self._seed, retraining.objective
        )


def required(trainer: Trainer | None, owner: str) -> Trainer:
    """Return the `trainer` that the explainer `owner` was given, or say how to get one."""
    if not isinstance(trainer, Trainer):
        raise ExplainerError(
            f"{owner} replays training, and needs the trainer that a benchmark gives it. Pass the "
            f"class to one, as in bench.evaluate({owner}). For a model of your own, make the "
            "benchmark with Benchmark.train, from a card that has a training section."
        )
    return trainer


@contextmanager
def _differentiable() -> Iterator[None]:
    """Let the caller differentiate a backward pass.

    The fused kernels of attention have no second derivative. And layers that are run again in the
    caller's backward pass would not have the step's weights.
    """
    refusal = "A step cannot be differentiated under gradient checkpointing. Turn that off."
    try:
        with disable_saved_tensors_hooks(refusal), sdpa_kernel(SDPBackend.MATH):
            yield
    except RuntimeError as error:
        if refusal not in str(error):
            raise
        raise ExplainerError(refusal) from None


def _as_refusal(work: Callable[[], Any]) -> Any:
    """Where a benchmark cannot train, only the explainer that asks is left out of its table."""
    try:
        return work()
    except ConfigError as error:
        raise ExplainerError(str(error)) from None
