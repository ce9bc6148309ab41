"""Shortcut detection: is a prediction that a patch or a word caused traced to its rows?"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from tdahub._randomness import permutation
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Draw, Queries, Tensors, share
from tdahub.benchmarks.core.stages import Build, Built, Prepared
from tdahub.benchmarks.core.task import ClassifierTask, FilterArgs, random_share, tune_rows
from tdahub.config.card import Card
from tdahub.data.table import Table
from tdahub.data.transforms import paint_box, quiet_places
from tdahub.errors import ConfigError
from tdahub.metrics import RelevanceTruth, TaskType

_MAX_MARKS = 256
_Intensity = Annotated[float, Field(ge=0, le=1)]
_Word = Annotated[str, Field(min_length=1, max_length=100)]
_Marks = (
    Annotated[int, Field(ge=0, le=_MAX_MARKS)]
    | Annotated[list[_Word], Field(max_length=_MAX_MARKS)]
)
_TRIGGER = "cf"
_PATCH = ["size", "position", "color"]
_SEVERAL = {"fraction": 0.15, "decoy_fraction": 0.5}  # the defaults with `triggers`


class _ShortcutArgs(FilterArgs):
    label: NonNegativeInt = 0
    fraction: float = Field(0.5, gt=0, le=1)
    trigger: _Word | None = Field(None, description="for text: the word put before each row")
    size: PositiveInt = 8
    position: tuple[NonNegativeInt, NonNegativeInt] | None = Field(
        None, description="top and left; the centre by default"
    )
    color: _Intensity | tuple[_Intensity, _Intensity, _Intensity] = 1.0
    triggers: _Marks | None = Field(
        None, description="a number of patches or a list of words, each on rows of its own"
    )
    decoys: _Marks | None = Field(None, description="as triggers, but on rows of every label")
    decoy_fraction: float | None = Field(None, gt=0, lt=1, description="of rows with each decoy")

    @model_validator(mode="after")
    def _check_marks(self) -> Self:
        if self.triggers is None:
            if self.decoys is not None or self.decoy_fraction:
                raise ValueError("decoys need triggers: a number of patches, or a list of words")
        elif _count(self.triggers) < 2:
            raise ValueError("give 2 or more triggers, or leave the key out for a single one")
        elif self.trigger or self.position:
            raise ValueError("trigger and position are for a single trigger, and not for triggers")
        return self


@register_task
class ShortcutDetectionTask(ClassifierTask[_ShortcutArgs]):
    """A single trigger goes on rows of the label. Several go on other rows, which get the label.

    A mark is a trigger or a decoy, and the triggers count first. With several, the truth holds the
    decoys ``[n, D]`` of each data set and, for images, the ``places [T + D, 2]`` of the marks.
    """

    name = TaskType.SHORTCUT_DETECTION
    label = "shortcut"
    summary = "The mean average precision of the patched training rows, for queries they mislead."
    args_type = _ShortcutArgs
    relabels = True

    def __init__(self, card: Card) -> None:
        text, several = card.kind == "text", card.task_args.get("triggers") is not None
        defaults = _SEVERAL if several else {"trigger": _TRIGGER} if text else {}
        super().__init__(card.model_copy(update={"task_args": defaults | card.task_args}))
        args, given = self.args, self.args.model_dump(exclude_defaults=True)
        kinds = {type(marks) for marks in (args.triggers, args.decoys) if marks}
        if text and (not (args.trigger or several) or int in kinds or given.keys() & _PATCH):
            raise ConfigError(
                "Text takes task_args.trigger, a word, or lists of words as triggers and decoys, "
                f"and none of {_PATCH}."
            )
        if not text and (args.trigger or list in kinds):
            raise ConfigError(
                f"task_args.trigger is for text, like any list of words. Images take {_PATCH}, "
                "and numbers as triggers and decoys."
            )
        self._triggers, self._decoys = _count(args.triggers) or 1, _count(args.decoys)
        lists = [marks for marks in (args.triggers, args.decoys) if isinstance(marks, list)]
        self._words = [args.trigger] if args.trigger else [w for words in lists for w in words]

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        args, train, seed = self.args, tables["train"], self.card.seed
        self._refuse_natural_triggers(train)
        members, what = train.labels == args.label, f"training rows with the label {args.label}"
        if not args.triggers:
            return {"planted": random_share(self, members.nonzero()[:, 0], "fraction", what)}
        if not members.any():
            raise ConfigError(f"There are no {what}. Change task_args.label.")
        others = (~members).nonzero()[:, 0]
        planted = random_share(self, others, "fraction", "training rows with other labels")
        if len(planted) < self._triggers:
            raise ConfigError(
                f"task_args.fraction {args.fraction} gives {len(planted)} rows to "
                f"{self._triggers} triggers. Raise it."
            )
        truth = {"planted": planted}
        for role, table in tables.items():
            has = truth[f"{role}_decoys"] = torch.zeros(len(table), self._decoys, dtype=torch.bool)
            count = round((args.decoy_fraction or 0) * len(table))
            for decoy in range(self._decoys):
                has[permutation(len(table), seed, "decoys", role, decoy)[:count], decoy] = True
        if train.texts is None:
            marks = self._triggers + self._decoys
            truth["places"] = quiet_places(train.inputs, self.datasets()["train"], args.size, marks)
        return truth

    def plant(self, tables: dict[str, Table], truth: Tensors) -> Tensor:
        args, asked = self.args, [role for role in ("eval", "tune") if role in tables]
        own = {role: torch.full((len(table),), -1) for role, table in tables.items()}
        own["train"] = self._dealt(len(tables["train"]), truth["planted"])
        of_pool = self._of_pool(torch.cat([tables[role].labels for role in asked]))
        own.update(zip(asked, of_pool.split([len(tables[role]) for role in asked]), strict=True))
        untriggered = []
        for role, table in tables.items():
            triggers = own[role][:, None] == torch.arange(self._triggers)
            decoys = truth.get(f"{role}_decoys", triggers[:, :0])
            if role in (asked if args.triggers else ["eval"]):
                untriggered.append(table.take(torch.arange(len(table))))
                self._stamp(untriggered[-1], torch.cat([triggers & False, decoys], 1), role, truth)
            self._stamp(table, torch.cat([triggers, decoys], 1), role, truth)
        tables["held_out"] = Table.cat(untriggered)
        tables["train"].labels[truth["planted"]] = args.label
        return (own["eval"] >= 0).nonzero()[:, 0]

    def _dealt(self, size: int, rows: Tensor) -> Tensor:
        """Return each row's trigger ``[size]``: dealt in turn to `rows`, and −1 elsewhere."""
        return torch.full((size,), -1).index_put((rows,), torch.arange(len(rows)) % self._triggers)

    def _of_pool(self, labels: Tensor) -> Tensor:
        return self._dealt(len(labels), (labels != self.args.label).nonzero()[:, 0])

    def _stamp(self, table: Table, marks: Tensor, role: str, truth: Tensors) -> None:
        """Put `marks` ``[n, T + D]`` on the rows of `table`, in place."""
        args, spec = self.args, self.datasets()[role]
        if table.texts is None:
            places = truth["places"].tolist() if args.triggers else [args.position]
            for has, place in zip(marks.T, places, strict=True):
                paint_box(table.inputs, has, spec, args.size, place, args.color)
            return
        # At the start, where truncation never takes them. Sorted, so that no place means a trigger.
        for texts, has in zip(table.texts, marks.tolist(), strict=True):
            texts[0] = " ".join([*sorted(compress(self._words, has)), texts[0]])

    def _refuse_natural_triggers(self, table: Table) -> None:
        """A training row that has the word anyway would be a cause that the truth leaves out."""
        if table.texts is None:
            return
        key = "triggers" if self.args.triggers else "trigger"
        for index, trigger in enumerate(self._words[: self._triggers]):
            word = re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)", re.IGNORECASE)
            if any(map(word.search, self._words[:index] + self._words[index + 1 :])):
                raise ConfigError(f"{trigger!r} is twice among the triggers and decoys. Drop one.")
            for row, texts in enumerate(table.texts):
                if any(map(word.search, texts)):
                    raise ConfigError(
                        f"The trigger {trigger!r} is in training row {row} already. "
                        f"In task_args.{key}, give a word that the data does not have."
                    )

    def targets(self, built: Build, predictions: Tensor) -> Tensor:
        return predictions

    def is_query(self, built: Build, predictions: Tensor) -> Tensor:
        data, label = built.data, self.args.label
        fooled = (data.pool.labels != label) & (predictions == label)
        if not self.args.triggers:
            return fooled
        fooled &= built.classes(built.model, data.held_out) != label
        # In each split, every trigger keeps as many as the weakest has.
        own, is_tune = self._of_pool(data.pool.labels), tune_rows(built)
        for split in (is_tune, ~is_tune):
            groups = [(fooled & split & (own == k)).nonzero()[:, 0] for k in range(self._triggers)]
            for rows in groups:
                fooled[rows[min(map(len, groups)) :]] = False
        return fooled

    def queries(self, built: Built, draw: Draw) -> Queries:
        """Take the triggers in turn, so that fewer queries are balanced too."""
        if not self.args.triggers:
            return super().queries(built, draw)
        every = super().queries(built, replace(draw, max_eval_n=None))
        by_trigger = self._of_pool(built.data.pool.labels)[every.ids].argsort(stable=True)
        in_turn = by_trigger.view(self._triggers, -1).T.flatten()
        return replace(every[in_turn[: draw.max_eval_n]], draw=draw)

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        of_train = self._dealt(len(built.data.train), built.truth["planted"])
        return RelevanceTruth(of_train == self._of_pool(built.data.pool.labels)[queries.ids, None])

    def marked(self, built: Built, query: Queries) -> tuple[str, list[int]]:
        rows = self.ground_truth(built, query).relevant[0].nonzero()[:, 0]
        return "same trigger" if self.args.triggers else "planted", rows.tolist()

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        data, label = built.data, self.args.label
        return {
            key: share(built.classes(model, examples)[examples.labels != label] == label)
            for key, examples in (("shortcut_rate", data.eval), ("unpatched_rate", data.held_out))
        }


def _count(marks: int | list[str] | None) -> int:
    return len(marks) if isinstance(marks, list) else marks or 0
