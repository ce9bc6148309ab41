"""What the tasks that retrain share: a measurement, and a fresh or a fixed run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Self, TypeVar

import torch
from pydantic import Field, WrapValidator, field_validator, model_validator
from torch import Tensor, nn

from tdahub.benchmarks.core.model_checks import main_measurements
from tdahub.benchmarks.core.rows import Queries, Tensors
from tdahub.benchmarks.core.stages import Additions, Build, Built, Prepared, retrainer
from tdahub.benchmarks.core.task import Task, TaskArgs
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.config.card import Card
from tdahub.config.strict import in_lower_case
from tdahub.errors import ConfigError, MetricError, suggest
from tdahub.metrics.truth import Retrained, RetrainingTruth
from tdahub.objectives.base import FullObjective
from tdahub.objectives.diffusion import Diffusion
from tdahub.training.reproduction import replay_checks, require_replayable
from tdahub.training.single import DivergenceError

# A replay this far from the main model, in deviations of the measurement, is another model.
_FAR = 0.05


def _sizes(given: Any, check: Callable[[Any], list[Any]]) -> list[Any]:
    sizes = given if isinstance(given, list | tuple) else [given]
    if any(isinstance(size, bool) for size in sizes):
        raise ValueError("it must be a number, or a list of numbers")
    return sorted(set(check(sizes)))


# A list of sizes in rising order, each once. One number stands for a list of it.
listed = WrapValidator(_sizes)


class RunArgs(TaskArgs):
    seeds: int = Field(1, ge=1)
    measurement: str | None = Field(None, description="by default, the objective's first")
    run: Literal["fresh", "fixed"] | None = Field(None, description="by default, fresh")
    generated: bool | None = Field(None, description="whether a diffusion model makes the queries")

    _in_lower_case = field_validator(
        "measurement", "run", "correlation", mode="before", check_fields=False
    )(in_lower_case)

    @model_validator(mode="after")
    def _check_seeds(self) -> Self:
        if self.run == "fixed" and self.seeds > 1:
            raise ValueError("a fixed run has the main run's seed alone, so seeds must be 1")
        return self


class OnDemandArgs(RunArgs):
    """All rows' models share a seed's noise, so only several seeds can show it to an interval."""

    @model_validator(mode="before")
    @classmethod
    def _with_seeds(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and str(given.get("run")).strip().lower() != "fixed":
            return {"seeds": 3, **given}
        return given

    @model_validator(mode="after")
    def _check_fresh(self) -> Self:
        if self.run != "fixed" and self.seeds < 2:
            raise ValueError("fresh runs need 2 or more seeds for an interval. Or set run: fixed")
        return self


_Args = TypeVar("_Args", bound=RunArgs)


class RetrainingTask(Task[_Args]):
    """For a fixed run the truth holds ``replay``: the gap to the main model, and the smoothness."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.fresh_runs = self.args.run != "fixed"
        self.generates_queries = bool(self.args.generated)
        self.main_seed = None if self.fresh_runs else card.seed

    def objective(self, user: UserObjects, truth: Tensors | None = None) -> FullObjective:
        objective, name = super().objective(user, truth), self.args.measurement
        if name and name not in objective.measurements:
            raise ConfigError(
                f"task_args.measurement: the objective {objective.name} has no measurement "
                f"{name!r}. {suggest(name, objective.measurements)}"
            )
        return objective

    def measurement(self, objective: FullObjective) -> str:
        return self.args.measurement or objective.measurement()

    def summary_for(self, objective: FullObjective) -> str:
        measured = f"measurement: {self.measurement(objective)}"
        return f"{self.summary.removesuffix('.')} ({self.run_kind}; {measured})."

    @property
    def run_kind(self) -> str:
        """How the truth is retrained, in the glossary's words."""
        return "imported truth" if self.credit else "fresh runs" if self.fresh_runs else "fixed run"

    def check(self, prepared: Prepared) -> None:
        if not (self.card.training or prepared.user.train_fn or getattr(self.args, "truth", None)):
            raise ConfigError(
                f"{self.name} retrains the model, so beside checkpoints= it needs what trained "
                "them: a training section in the card, or train_fn."
            )
        if self.generates_queries and not isinstance(prepared.objective, Diffusion):
            raise ConfigError("task_args.generated needs the objective diffusion. Remove it.")
        if not self.fresh_runs:
            require_replayable(prepared.retraining())

    def extend(self, build: Build) -> Additions:
        if self.fresh_runs:
            return Additions()
        workers = build.options.workers
        replayed, smoothness = replay_checks(build.retraining(), self.card.seed, workers)
        objective, labels = build.objective, build.data.pool.labels
        outputs = torch.stack([build.truth["logits"], replayed])[None]
        ((main, again),) = objective.outcomes(outputs, labels, self.measurement(objective))
        return Additions({"replay": torch.tensor([(main - again).abs().max(), smoothness])})

    def caveats(self, built: Built, queries: Queries) -> list[str]:
        found = super().caveats(built, queries)
        if not (gap := built.truth.get("replay", [0.0])[0]):
            return found
        name = self.measurement(built.objective)
        if gap > _FAR * main_measurements(built.objective, built.data, built.truth, name).std():
            found.append(
                f"rounding alone moves a measurement of {self.card.id} by {gap:.3g}, so its truth "
                "is of another run than its model's"
            )
        return found

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        figures = built.truth.get("replay", torch.empty(0)).tolist()
        return dict(zip(("replay_gap", "metasmoothness"), figures, strict=False))


class OnDemandTask(RetrainingTask[_Args]):
    """Retrains while it scores, on rows that depend on the attributions."""

    by_token = False

    def extend(self, build: Build) -> Additions:
        if build.adopted:
            build.scheduler()  # A recipe that did not make the checkpoints is refused now.
        return super().extend(build)

    def ground_truth(self, built: Built, queries: Queries) -> RetrainingTruth:
        built.once(retrainer)
        return RetrainingTruth(queries.ids, partial(self._retrained, built))

    def _retrained(self, built: Built, keep: Tensor, rows: Tensor, seeds: int | None) -> Retrained:
        fixed, measurement = not self.fresh_runs, self.measurement(built.objective)
        seeds = seeds or self.args.seeds
        try:
            return built.retrained(keep, rows, seeds, fixed, measurement, self.by_token)
        except DivergenceError as error:  # of the rows that these attributions chose
            raise MetricError(str(error)) from None
