"""Training a benchmark's model again from scratch, on some of its rows."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from tdahub._randomness import derive_seed, seeded
from tdahub.config.training import Training
from tdahub.data.batches import to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.models.pretrained import Pretrained
from tdahub.objectives.base import FullObjective
from tdahub.objectives.classification import Classification
from tdahub.objectives.drawing import Drawing
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import hash_tensors
from tdahub.training.devices import repeatable
from tdahub.training.fixed_run import train_fixed
from tdahub.training.frozen import FrozenLayers, own_state
from tdahub.training.precision import processor
from tdahub.training.predict import predict
from tdahub.training.single import DivergenceError, train_model
from tdahub.training.stack import predict_each, stack_size, train_stack
from tdahub.training.train_fn import TrainFn, train_by

# Raise this with any change that moves the bits of a retrained model: it empties the caches.
FORMAT_VERSION = 5


@dataclass(frozen=True, eq=False)
class Run:
    """One model to train on the rows in `mask` ``[N]``. In a `fixed` run those are row weights.

    Attributes
    ----------
    place
        Its place in a stack, which decides its rounding. Without one, its outcome follows from
        its mask and its seed alone.
    cache
        The folder that keeps its outcome, if any does.
    query
        The only query that is asked of it, if not all are.
    keep_logits, keep_weights
        Whether its outcome has logits in place of their summary, and whether it has weights.
    name
        What an error calls it.
    terms
        Bool ``[L]``: which terms of a language model's loss it trains on, if not on all.
    """

    mask: Tensor
    seed: int
    fixed: bool = False
    place: int | None = None
    cache: Path | None = None
    query: int | None = None
    keep_logits: bool = False
    keep_weights: bool = False
    name: str = ""
    terms: Tensor | None = None

    @cached_property
    def digest(self) -> str:
        terms = {} if self.terms is None else {"terms": self.terms}
        return hash_json([hash_tensors({"mask": self.mask, **terms}), self.seed, self.fixed])


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a run gives. Its `outputs` ``[Q, ...]`` are logits, or their `Retraining.summary`.

    The `weights` leave out frozen ones that the fresh model of seed 0 has too.
    """

    outputs: Tensor
    converged: bool
    weights: dict[str, Tensor]
    processor: str = ""  # of a fixed run


# Runs that train together, as a stack. Fresh ones have equally many rows, and fixed ones one seed.
Job = tuple[Run, ...]
Finish = Callable[[Job, list[Outcome]], None]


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
    own_targets: Tensor | None = None  # of the queries, if they may differ from their labels

    @cached_property
    def targets(self) -> Tensor:
        return self.queries.labels if self.own_targets is None else self.own_targets

    @property
    def is_users(self) -> bool:
        """Whether code from outside tdahub trains, which may do what no hash of it shows."""
        module = getattr(self.factory, "__module__", "")
        return bool(self.train_fn) or not module.startswith("tdahub.models.")

    @property
    def processor(self) -> str:
        return processor(self.device, bool(self.recipe and self.recipe.bfloat16))

    def fresh_model(self, seed: int, *, private: bool = False) -> nn.Module:
        """A `private` model reaches no user's code, and so may share its frozen weights."""
        with seeded(derive_seed(seed, "model")):
            if private and not self.train_fn and isinstance(self.factory, Pretrained):
                return self.factory(share_frozen=True)
            return self.factory(**self.model_args)

    def model_of(self, outcome: Outcome) -> nn.Module:
        """Return the trained model of a run that kept its weights."""
        model = self.fresh_model(0)
        model.load_state_dict(model.state_dict() | outcome.weights)
        return model

    def on(self, queries: Examples) -> Self:
        """Return the same retraining, with other `queries`."""
        return replace(self, queries=queries, own_targets=None)

    def shortened(self, rows: int, epochs: int, **changes: Any) -> Self:
        """Return a trial of the recipe: on the first `rows`, at one rate, and with one query."""
        assert self.recipe
        changes |= {"epochs": epochs, "num_checkpoints": 1, "warmup": 0.0}
        changes |= {"scheduler": "constant", "scheduler_kwargs": {}}
        return replace(
            self.on(self.queries.subset(torch.tensor([0]))),
            recipe=self.recipe.model_copy(update=changes),
            train=self.train.subset(torch.arange(min(rows, len(self.train)))),
        )

    def with_frozen_layers_run(self) -> Self:
        """Return the same retraining, in which no model need run a transformer's frozen layers."""
        if self.train_fn or not isinstance(self.train, TextExamples):
            return self
        frozen = FrozenLayers(self.fresh_model(0, private=True).to(self.device), self.train)
        return replace(
            self, train=frozen.run_once(self.train), queries=frozen.run_once(self.queries)
        )

    def stack_size(self) -> int:
        if not self.recipe or not isinstance(row := self.train[0][0], Tensor):
            return 1
        if isinstance(self.objective, Drawing):
            return 1  # A stack would run without it.
        if type(model := self.fresh_model(0)) is not self.factory:
            return 1  # A function may have changed the layers.
        return stack_size(model, self.recipe, row.shape, self.device)

    @torch.inference_mode(False)
    def run(self, job: Job) -> list[Outcome]:
        models = [self.fresh_model(run.seed, private=True).to(self.device) for run in job]
        flags, outcomes = self._train(models, job), []
        with seeded(job[0].seed, self.device):
            logits = self._predict(models, job)
        for run, model, converged, outputs in zip(job, models, flags, logits, strict=True):
            converged = converged and bool(outputs.isfinite().all())
            if not run.keep_logits:
                outputs = self.summary(outputs, slice(None) if run.query is None else [run.query])
            first = partial(self.fresh_model, 0, private=True)
            weights = own_state(model.cpu(), first) if run.keep_weights else {}
            kind = self.processor if run.fixed else ""
            outcomes.append(Outcome(outputs, converged, weights, kind))
        return outcomes

    def summary(self, logits: Tensor, queries: Any = slice(None)) -> Tensor:
        """Return a row for each of `queries`: the objective's measurements, then any class."""
        objective, targets = self.objective, self.targets[queries]
        columns = [
            objective.outcomes(logits[None, None].clone(), targets, name)[0, 0]
            for name in objective.measurements
        ]
        if objective.labels == "classes":
            columns.append(objective.classes(logits).to(columns[0].dtype))
        return torch.stack(columns, 1)

    def _train(self, models: list[nn.Module], job: Job) -> list[bool]:
        """Train `models` in place, and return for each whether it converged."""
        recipe, objective, device = self.recipe, self.objective, self.device
        masks, seeds = torch.stack([run.mask for run in job]), [run.seed for run in job]
        train = self.train
        if job[0].terms is not None:  # Text is never trained in a stack.
            assert isinstance(train, TextExamples)
            train = train.with_loss_terms(job[0].terms)
        if recipe and job[0].fixed:
            return train_fixed(models, masks, train, recipe, seeds[0], objective)
        rows = masks.nonzero()[:, 1].view(len(models), -1)
        if recipe and len(models) > 1:
            return train_stack(
                models, train, rows, recipe, seeds, device=device, objective=objective
            )
        with suppress(DivergenceError):
            model, subset = models[0], train.subset(rows[0])
            if self.train_fn:
                train_by(self.train_fn, model, subset, seeds[0], device, objective)
            elif recipe:
                train_model(model, subset, recipe, seeds[0], device=device, objective=objective)
            return [True]
        return [False]

    def _predict(self, models: list[nn.Module], job: Job) -> list[Tensor]:
        if all(run.query is None for run in job):
            return list(predict_each(models, self.queries, self.objective))
        asked = (
            self.queries if run.query is None else self.queries.subset(torch.tensor([run.query]))
            for run in job
        )
        return list(map(partial(predict, objective=self.objective), models, asked))

    def identity(self) -> str:
        """Hash what decides an outcome, but for the run and what only a probe shows."""
        model = self.fresh_model(0, private=True)
        recipe = self.recipe and self.recipe.model_dump(mode="json", exclude={"num_checkpoints"})
        return hash_json(
            {
                **self.origin,
                "objective": self.objective.identity(),
                "format_version": FORMAT_VERSION,
                "torch": torch.__version__,
                "device": self.device.type,
                "recipe": recipe,
                "factory": getattr(self.factory, "__qualname__", type(self.factory).__name__),
                "model_args": dict(self.model_args),
                "layers": [_describe(module) for module in model.modules()],
                "trainable": [weight.requires_grad for weight in model.parameters()],
                "shapes": {name: list(weight.shape) for name, weight in model.named_parameters()},
                "data": [self.train.content_hash(), self.queries.content_hash()],
                "targets": hash_tensors({"targets": self.targets}),
            }
        )

    def probe(self) -> Tensor:
        """Return a fresh model's logits on a few rows, in eval and in training mode.

        A user's registered name can come to mean other code, which this shows. It is compared
        within rounding, not hashed, so that shards from another kind of processor still count.
        """
        if not self.is_users:
            return torch.empty(0)
        model = self.fresh_model(0).to(self.device)
        rows = self.train.subset(torch.arange(min(8, len(self.train))))
        inputs, targets = rows.take(torch.arange(len(rows)))
        with seeded(0, self.device), repeatable(self.device), torch.no_grad():
            evaluating = predict(model, rows, self.objective)
            batch = to_device(inputs, self.device), targets.to(self.device)
            training = self.objective.forward(model.train(), *batch).cpu()
        return torch.cat([evaluating, training])


def _describe(module: nn.Module) -> list[str]:
    """Return a layer's class and its plain settings. A user's code is in `Retraining.origin`."""
    plain = bool | int | float | str
    settings = [f"{key}={value}" for key, value in vars(module).items() if isinstance(value, plain)]
    return [type(module).__qualname__, module.extra_repr(), *settings]
