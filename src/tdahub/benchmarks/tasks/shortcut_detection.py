"""Shortcut detection: is a prediction that a patch or a word caused traced to its rows?"""

import re
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.stages import Build, Built, Prepared
from tdahub.benchmarks.core.task import ClassifierTask, FilterArgs, planted_truth, random_share
from tdahub.benchmarks.core.task_data import Tensors, share
from tdahub.config.card import Card
from tdahub.data.images.patches import paint_box
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.metrics import RelevanceTruth, TaskType

_Intensity = Annotated[float, Field(ge=0, le=1)]
_TRIGGER = "cf"
_PATCH = ["size", "position", "color"]


class _Args(FilterArgs):
    label: NonNegativeInt = 0
    fraction: float = Field(0.5, gt=0, le=1)
    trigger: str | None = Field(
        None, min_length=1, max_length=100, description="for text: the word put before each row"
    )
    size: PositiveInt = 8
    position: tuple[NonNegativeInt, NonNegativeInt] | None = Field(
        None, description="top and left; the centre by default"
    )
    color: _Intensity | tuple[_Intensity, _Intensity, _Intensity] = 1.0


@register_task
class ShortcutDetectionTask(ClassifierTask[_Args]):
    name = TaskType.SHORTCUT_DETECTION
    label = "shortcut"
    summary = "The mean average precision of the patched training rows, for queries they mislead."
    args_type = _Args

    def __init__(self, card: Card) -> None:
        if card.kind == "text":
            card = card.model_copy(update={"task_args": {"trigger": _TRIGGER} | card.task_args})
        super().__init__(card)
        given = self.args.model_dump(exclude_defaults=True)
        if card.kind == "text" and (self.args.trigger is None or given.keys() & _PATCH):
            raise ConfigError(f"Text takes task_args.trigger, a word, and none of {_PATCH}.")
        if card.kind != "text" and self.args.trigger:
            raise ConfigError(f"task_args.trigger is for text. Images take {_PATCH}.")

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        self._refuse_natural_triggers(tables["train"])
        members = (tables["train"].labels == self.args.label).nonzero()[:, 0]
        what = f"training rows with the label {self.args.label}"
        return {"planted": random_share(self, members, "fraction", what)}

    def plant(self, tables: dict[str, Table], truth: Tensors) -> Tensor:
        args, specs = self.args, self.datasets()
        tables["held_out"] = tables["eval"].take(torch.arange(len(tables["eval"])))
        rows = {"train": truth["planted"]} | {
            role: (tables[role].labels != args.label).nonzero()[:, 0]
            for role in ("eval", "tune")
            if role in tables
        }
        for role, patched in rows.items():
            inputs, texts = tables[role].inputs, tables[role].texts
            if texts is None:
                paint_box(inputs, patched, specs[role], args.size, args.position, args.color)
            else:  # At the start, where truncation never takes it.
                texts[patched.numpy(), 0] = f"{args.trigger} " + texts[patched.numpy(), 0]
        return rows["eval"]

    def _refuse_natural_triggers(self, table: Table) -> None:
        """A training row that has the word anyway would be a cause that the truth leaves out."""
        if table.texts is None:
            return
        word = re.compile(rf"(?<!\w){re.escape(self.args.trigger or '')}(?!\w)", re.IGNORECASE)
        for row, texts in enumerate(table.texts):
            if any(map(word.search, texts)):
                raise ConfigError(
                    f"The trigger {self.args.trigger!r} is in training row {row} already. "
                    "Set task_args.trigger to a word that the data does not have."
                )

    def targets(self, built: Build, predictions: Tensor) -> Tensor:
        return predictions

    def is_query(self, built: Build, predictions: Tensor) -> Tensor:
        return (built.data.pool.labels != self.args.label) & (predictions == self.args.label)

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        return planted_truth(built, queries)

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        data, label = built.data, self.args.label
        return {
            key: share(built.classes(model, examples)[data.eval.labels != label] == label)
            for key, examples in (("shortcut_rate", data.eval), ("unpatched_rate", data.held_out))
        }
