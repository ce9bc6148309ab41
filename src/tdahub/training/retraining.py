"""Jobs that retrain a model from scratch on subsets of its data."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tdahub._randomness import derive_seed, permutation, seeded
from tdahub.config.training import Training
from tdahub.data.batches import to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective
from tdahub.objectives.classification import Classification
from tdahub.objectives.generation import Generation
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import hash_tensors
from tdahub.training.fixed_run import FixedRun, processor, train_fixed
from tdahub.training.frozen import FrozenLayers, own_state
from tdahub.training.predict import predict
from tdahub.training.repeatable import repeatable
from tdahub.training.single import DivergenceError, train_model
from tdahub.training.stacked.models import stack_size
from tdahub.training.stacked.training import predict_each, train_stack
from tdahub.training.train_fn import TrainFn, train_by

# Raise this with any change that moves the bits of a retrained model: it empties the caches.
FORMAT_VERSION = 2
# The data implies these objectives, so a cache's key need not name them.
_IMPLIED = (Classification().identity(), Generation().identity())


@dataclass(frozen=True, eq=False)
class Job:
    """Models that train together: one for each of `masks` ``[K, N]`` and `seeds`.

    The members of a `fixed` run have one seed, and their masks are row weights.
    """

    masks: Tensor
    seeds: tuple[int, ...]
    keep_weights: bool = False
    fixed: bool = False


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a job gives: `logits` ``[K, Q, ...]``, `converged` ``[K]``, and K or no `weights`.

    The weights leave out frozen ones that the fresh model of seed 0 has too.
    """

    logits: Tensor
    converged: Tensor
    weights: list[dict[str, Tensor]]
    processor: str = ""  # of a fixed run

    def member(self, place: int) -> "Outcome":
        own = slice(place, place + 1)
        return Outcome(self.logits[own], self.converged[own], self.weights[own], self.processor)


@dataclass(frozen=True, eq=False)
class Retraining:
    """All that the jobs of one benchmark share. A worker needs nothing else, not even a disk."""

    factory: Callable[..., nn.Module]
    model_args: Mapping[str, Any]
    recipe: Training | None
    train: Examples
    queries: Examples
    device: torch.device
    # In place of `recipe`; and hashes of what the rest does not show, such as that function.
    train_fn: TrainFn | None = None
    origin: Mapping[str, str] = field(default_factory=dict)
    objective: FullObjective = field(default_factory=Classification)
    adopted: bool = False  # The main model was trained elsewhere.

    def fresh_model(self, seed: int) -> nn.Module:
        with seeded(derive_seed(seed, "model")):
            return self.factory(**self.model_args)

    def with_frozen_layers_run(self) -> "Retraining":
        """Return the same retraining, in which no model need run a transformer's frozen layers."""
        if self.train_fn or not isinstance(self.train, TextExamples):
            return self
        frozen = FrozenLayers(self.fresh_model(0).to(self.device), self.train)
        return replace(
            self, train=frozen.run_once(self.train), queries=frozen.run_once(self.queries)
        )

    def stack_size(self) -> int:
        model = self.fresh_model(0)
        row = self.train[0][0]
        # A function may have changed the layers.
        if not self.recipe or type(model) is not self.factory or not isinstance(row, Tensor):
            return 1
        return stack_size(model, self.recipe, row.shape, self.device)

    def require_replayable(self) -> None:
        """Refuse a run that cannot be repeated, or in which a row of weight 0 would still count."""
        if reason := self._unreplayable:
            raise ConfigError(f"There is no fixed run of this model, as {reason}, or a fresh run.")

    @cached_property
    def _unreplayable(self) -> str | None:
        if self.adopted:
            return "it was trained elsewhere. Use the card's training without checkpoints="
        if self.recipe is None:
            return "a train_fn cannot be replayed. Give the card a training section in its place"
        if self.recipe.scheduler == "reduce_on_plateau":
            return "under reduce_on_plateau the rates depend on the rows. Use another scheduler"
        if self.device.type not in ("cpu", "cuda"):
            return f"dropout cannot be replayed on {self.device.type}. Use cpu or cuda"
        model, ends = self.fresh_model(0).to(self.device), torch.tensor([0, len(self.train) - 1])
        return FixedRun(model, self.train.subset(ends), self.recipe, 0, self.objective).fault()

    @torch.inference_mode(False)
    def run(self, job: Job) -> Outcome:
        objective, device, seed = self.objective, self.device, job.seeds[0]
        models = [self.fresh_model(seed).to(device) for seed in job.seeds]
        flags = self._train(models, job)
        with seeded(seed, device):
            logits = predict_each(models, self.queries, objective)
        weights = [
            own_state(model.cpu(), partial(self.fresh_model, 0))
            for model in models
            if job.keep_weights
        ]
        converged = torch.tensor(flags) & logits.isfinite().flatten(1).all(1)
        return Outcome(logits, converged, weights, processor(device) if job.fixed else "")

    def _train(self, models: list[nn.Module], job: Job) -> list[bool]:
        """Train `models` in place, and return for each whether it converged."""
        recipe, objective, device, seed = self.recipe, self.objective, self.device, job.seeds[0]
        if recipe and job.fixed:
            return train_fixed(models, job.masks, self.train, recipe, seed, objective)
        rows = job.masks.nonzero()[:, 1].view(len(models), -1)
        if recipe and len(models) > 1:
            return train_stack(
                models, self.train, rows, recipe, job.seeds, device=device, objective=objective
            )
        with suppress(DivergenceError):
            model, subset = models[0], self.train.subset(rows[0])
            if self.train_fn:
                train_by(self.train_fn, model, subset, seed, device, objective)
            elif recipe:
                train_model(model, subset, recipe, seed, device=device, objective=objective)
            return [True]
        return [False]

    def identity(self) -> str:
        """Hash what decides an outcome, but for the job and what only `probe` shows."""
        model = self.fresh_model(0)
        recipe = self.recipe and self.recipe.model_dump(mode="json", exclude={"num_checkpoints"})
        objective = self.objective.identity()
        return hash_json(
            {
                **self.origin,
                **({} if objective in _IMPLIED else {"objective": objective}),
                "format_version": FORMAT_VERSION,
                "torch": torch.__version__,
                "device": self.device.type,
                "recipe": recipe,
                "factory": getattr(self.factory, "__qualname__", type(self.factory).__name__),
                "model_args": dict(self.model_args),
                "layers": [_describe(module) for module in model.modules()],
                "trainable": [weight.requires_grad for weight in model.parameters()],
                "shapes": {name: list(weight.shape) for name, weight in model.named_parameters()},
                "data": self._data_hash(),
            }
        )

    def _data_hash(self) -> str:
        # A summary of the logits depends on the queries' labels too.
        if not isinstance(self.train[0][0], Tensor) or self.objective.summarises:
            return hash_json([self.train.content_hash(), self.queries.content_hash()])
        inputs, labels = self.train.take(torch.arange(len(self.train)))
        queries, _ = self.queries.take(torch.arange(len(self.queries)))
        return hash_tensors({"inputs": inputs, "labels": labels, "queries": queries})

    def probe(self) -> Tensor:
        """Return a fresh model's logits on a few rows, in eval and in training mode.

        A user's registered name can come to mean other code, which this shows. It is compared
        within rounding, not hashed, so that shards from another kind of processor still count.
        """
        if getattr(self.factory, "__module__", "").startswith("tdahub.models."):
            return torch.empty(0)
        model = self.fresh_model(0).to(self.device)
        rows = self.train.subset(torch.arange(min(8, len(self.train))))
        inputs, targets = rows.take(torch.arange(len(rows)))
        with seeded(0, self.device), repeatable(self.device), torch.no_grad():
            evaluating = predict(model, rows, self.objective)
            batch = to_device(inputs, self.device), targets.to(self.device)
            training = self.objective.run(model.train(), *batch).cpu()
        return torch.cat([evaluating, training])


def _describe(module: nn.Module) -> list[str]:
    """Return a layer's class and its plain settings. A user's code is in `Retraining.origin`."""
    plain = bool | int | float | str
    settings = [f"{key}={value}" for key, value in vars(module).items() if isinstance(value, plain)]
    return [type(module).__qualname__, module.extra_repr(), *settings]


@dataclass(frozen=True)
class Subsets:
    """`count` random subsets of `size` in `rows` examples, each trained under `seeds` seeds.

    Subset ``m`` and its seeds follow from `seed`, `purpose` and ``m`` alone, so a larger `count`
    or more `seeds` only add to them. With a `main_seed`, each is a fixed run under that seed.
    """

    rows: int
    size: int
    count: int
    seeds: int
    seed: int
    purpose: str
    keep_weights: bool = False
    main_seed: int | None = None

    def masks(self, subsets: range) -> Tensor:
        """Return the members ``[len(subsets), N]`` of those subsets."""
        masks = torch.zeros(len(subsets), self.rows, dtype=torch.bool)
        for mask, subset in zip(masks, subsets, strict=True):
            mask[permutation(self.rows, self.seed, self.purpose, subset)[: self.size]] = True
        return masks

    def jobs(self, stack: int) -> list[tuple[int, range, Job]]:
        """Return each job, after the index of its seed and those of its subsets that count.

        A stack's size and a member's place in it decide the rounding, which training amplifies.
        So the last stack is filled up with the subsets that a larger `count` would have there.
        """
        jobs = []
        for first in range(0, self.count, stack):
            members = range(first, first + stack)
            masks = self.masks(members)
            for repeat in range(self.seeds):
                seeds = tuple(derive_seed(self.seed, self.purpose, m, repeat) for m in members)
                job = Job(masks, seeds, self.keep_weights)
                if self.main_seed is not None:
                    job = replace(job, seeds=(self.main_seed,) * stack, fixed=True)
                jobs.append((repeat, members[: self.count - first], job))
        return jobs


@dataclass(frozen=True, kw_only=True)
class LeftOut(Subsets):
    """Subset ``m`` has every row but ``left_out[m]``."""

    left_out: tuple[int, ...]

    def masks(self, subsets: range) -> Tensor:
        rows = torch.tensor([self.left_out[subset % self.count] for subset in subsets])
        return rows[:, None] != torch.arange(self.rows)
