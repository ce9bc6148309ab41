"""Leave-one-out: does a row's attribution predict what the same run loses without it?"""

from typing import Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.tasks.causal.base import RunArgs
from tdahub.benchmarks.tasks.causal.stored_subsets import PUBLIC, SEALED, StoredSubsets
from tdahub.config.card import Card
from tdahub.errors import ConfigError
from tdahub.metrics import TaskType
from tdahub.training.subsets import LeftOut, Subsets

_MAX_ROWS = 100_000


class _LeaveOneOutArgs(RunArgs):
    rows: int = Field(100, ge=3, le=_MAX_ROWS, description="a random sample of the training rows")
    sealed_rows: int = Field(0, ge=0, le=_MAX_ROWS, description="a secret sample of the others")
    run: Literal["fixed"] = "fixed"

    @model_validator(mode="after")
    def _check_sealed(self) -> Self:
        if 0 < self.sealed_rows < 3:
            raise ValueError("sealed_rows must be 0, or at least 3 for a correlation")
        return self


@register_task
class LeaveOneOutTask(StoredSubsets[_LeaveOneOutArgs]):
    name = TaskType.LEAVE_ONE_OUT
    label = "LOO"
    summary = (
        "The Pearson correlation, across training rows, of attribution and the measurement that "
        "the same run loses without the row."
    )
    args_type = _LeaveOneOutArgs

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.seals = self.args.sealed_rows > 0

    def families(self, rows: int) -> list[Subsets]:
        if (wanted := self.args.rows + self.args.sealed_rows) > rows:
            raise ConfigError(
                f"task_args.rows and sealed_rows ask for {wanted:,} of the {rows:,} training rows. "
                "Lower them."
            )
        return [self._without(self._order(rows)[: self.args.rows], rows, PUBLIC)]

    def sealed_family(self, rows: int, secret: int) -> Subsets:
        others = self._order(rows)[self.args.rows :]
        drawn = others[permutation(len(others), secret, SEALED)[: self.args.sealed_rows]]
        return self._without(drawn, rows, SEALED)

    def _order(self, rows: int) -> Tensor:
        return permutation(rows, self.card.seed, self.name)

    def _without(self, drawn: Tensor, rows: int, role: str) -> LeftOut:
        seed, left_out = self.card.seed, tuple(drawn.tolist())
        return LeftOut(rows, rows - 1, len(drawn), 1, seed, role, main_seed=seed, left_out=left_out)
