"""Truth that someone else computed: their subsets and outcomes, checked against the card's data."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from tdahub._progress import notice
from tdahub.benchmarks.core.model_checks import main_measurements
from tdahub.benchmarks.core.stages import Additions, Build
from tdahub.benchmarks.tasks.causal.bergson_bank import read_bank
from tdahub.benchmarks.tasks.causal.stored_subsets import SUBSETS
from tdahub.config.dataset import LOCAL_PREFIX
from tdahub.config.strict import Strict
from tdahub.data.text.padding import IGNORE
from tdahub.errors import ConfigError
from tdahub.objectives.base import FullObjective
from tdahub.store.bundle import EVIDENCE, Bundle
from tdahub.store.published import PublishedFile
from tdahub.store.tensors import UNREADABLE, load_tensors, load_whole, save_tensors

_BY_CHANCE = 1e-9
_LEAST_AGREEMENT = 0.5
_STANDARD_ERRORS = 3  # by which a figure below 0 is no chance
_File = str | PublishedFile | None


class TruthFiles(Strict):
    """Subsets and outcomes that someone else computed."""

    masks: _File = Field(None, description="a file of masks [M, N], or of M lists of rows")
    outcomes: _File = Field(None, description="a file of measurements [M, P] or [S, M, P]")
    bank: str | None = Field(None, description="or else, the folder in which bergson retrained")
    negate: bool = Field(False, description="true if the outcomes are losses")
    credit: str = Field(min_length=1, max_length=1000, description="who made the files, and where")

    @model_validator(mode="before")
    @classmethod
    def _asks_for_credit(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and not given.get("credit"):
            raise ValueError("add credit: who made these files, where they are, and their licence")
        return given

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        files = (self.masks, self.outcomes)
        if (any(files) or self.negate) if self.bank else not all(files):
            raise ValueError("give masks and outcomes, or else a bank, which needs no negate")
        return self

    def read(self, rows: int, queries: int) -> dict[str, Tensor]:
        """Return ``masks [M, rows]`` and ``outcomes [S, M, queries]``, or say what does not fit."""
        if self.bank:
            with self._reading("bank") as folder:
                left_out, outcomes = read_bank(folder, queries)
                return {"masks": ~_masks(left_out, rows), "outcomes": outcomes[None]}
        with self._reading("masks") as path:
            masks = _masks(_array(path, "masks"), rows)
        with self._reading("outcomes") as path:
            outcomes = _outcomes(_array(path, "outcomes"), len(masks), queries)
        return {"masks": masks, "outcomes": -outcomes if self.negate else outcomes}

    def check(self, rows: int, queries: int) -> None:
        """Refuse files that do not fit, and point out the one mistake that no shape can show."""
        if len(self.read(rows, queries)["masks"]) in (rows, queries) and not self.bank:
            notice(
                "task_args.truth has as many subsets as there are training or evaluation rows. "
                "Each subset is taken to be a row of its files, not a column."
            )

    def store(self, build: Build, measurement: str) -> Additions:
        """Write the truth into the bundle, unless it is plainly about something else."""
        truth = self.read(len(build.data.train), len(build.data.pool))
        ours = main_measurements(build.objective, build.data, build.truth, measurement)
        if self.bank:  # bergson takes the mean over a query's tokens, and log_prob is their sum.
            if build.objective.name != "generation":
                raise ConfigError("A bank holds a language model's losses. Set head: causal_lm.")
            _, targets = build.data.pool.take(torch.arange(len(ours)))
            ours = ours / (targets != IGNORE).sum(1)
        agreement = _agreement(truth["outcomes"], ours)
        if agreement * len(build.data.pool) ** 0.5 < -_STANDARD_ERRORS and not self.bank:
            raise ConfigError(
                f"Across queries, the outcomes in {self.outcomes} correlate at {agreement:.2f} "
                f"with the main model's {measurement}, so they have the wrong sign. Set "
                f"task_args.truth.negate to {str(not self.negate).lower()}."
            )
        figures = {"correlation_with_main_model": agreement}
        if has_classes(build.objective):
            figures["class_effect"] = _class_effect(truth, build)
        if figures.get("class_effect", 0) < -_STANDARD_ERRORS:
            raise ConfigError(
                f"By {self.masks}, a query does worse the more rows of its class are trained on. "
                "If those masks mark the rows that were left out, invert them. If the outcomes are "
                "losses, set task_args.truth.negate."
            )
        save_tensors(build.folder / SUBSETS, truth)
        return Additions(notes={"imported_truth": figures})

    def caveats(self, bundle: Bundle, objective: FullObjective) -> list[str]:
        """Say what the build has found that may mean a wrong sign, or rows in another order."""
        figures, found = bundle.read_json(EVIDENCE)["imported_truth"], []
        if (agreement := figures["correlation_with_main_model"]) < _LEAST_AGREEMENT:
            found.append(
                f"the imported outcomes of {bundle.card.id} correlate at only {agreement:.2f} with "
                "its model, so their sign, measurement or order of queries may be wrong"
            )
        if not has_classes(objective):
            found.append(
                f"the imported masks of {bundle.card.id} cannot be checked without classes, and "
                "may be inverted or in another order than its training rows"
            )
        if figures.get("class_effect", math.inf) < 2:
            found.append(
                f"the imported masks of {bundle.card.id} show no effect of a query's class, so its "
                "training rows may be in another order"
            )
        return found

    def changed_since(self, bundle: Bundle) -> list[str]:
        """Name the files that no longer hold the truth of `bundle`."""
        if str(self.bank or self.masks).startswith(LOCAL_PREFIX):  # the bundle's own card
            return []
        stored = load_tensors(bundle.file(SUBSETS))
        now = self.read(stored["masks"].shape[1], stored["outcomes"].shape[2])
        changed = (key for key in now if not now[key].equal(stored[key]))
        return [f"the {key} in {self.bank or getattr(self, key)}" for key in changed]

    @contextmanager
    def _reading(self, key: str) -> Iterator[Path]:
        """Yield the path under `key`, and name that key in any error."""
        name = getattr(self, key)
        try:
            if str(name).startswith(LOCAL_PREFIX):
                raise ValueError("a bundle's own card names no file. Give the file's path")
            yield name.fetched() if isinstance(name, PublishedFile) else Path(name)
        except (*UNREADABLE, ConfigError) as error:
            reason = str(error).rstrip(".")
            raise ConfigError(f"Cannot use {name} as task_args.truth.{key}: {reason}.") from error


def _array(path: Path, key: str) -> Any:
    """Return the array that is named `key`, or else the file's only one."""
    content = load_whole(path)
    if not isinstance(content, Mapping):
        return content
    if key not in content and len(content) != 1:
        names = ", ".join(map(str, list(content)[:10])) or "nothing"
        raise ValueError(f"it must hold one array, or one named {key}, but has {names}")
    return content.get(key, next(iter(content.values())))


def _agreement(outcomes: Tensor, ours: Tensor) -> float:
    """Correlate each query's mean outcome with the main model's measurement.

    A hard query is hard for most models, so a wrong sign or order of queries shows here.
    """
    both = torch.stack([ours.double(), outcomes.mean((0, 1))])
    return float(torch.corrcoef(both)[0, 1].nan_to_num())


def has_classes(objective: FullObjective) -> bool:
    """Return whether it is a built-in classifier's, whose measurements favour the right class."""
    return getattr(objective, "labels", None) == "classes" and objective.given is objective


def _class_effect(truth: Mapping[str, Tensor], build: Build) -> float:
    """Return, in standard errors, how far more rows of a query's class raise its outcome.

    That holds for any classifier, and only masks over the right rows in the right order show it.
    """
    train, queries = (rows.labels.flatten().long() for rows in (build.data.train, build.data.pool))
    classes = int(torch.cat([train, queries]).max()) + 1
    counts = torch.stack([train[mask].bincount(minlength=classes) for mask in truth["masks"]])
    shares = (counts / counts.sum(1, keepdim=True))[:, queries]
    outcomes = truth["outcomes"].mean(0)
    by_subset = ((shares - shares.mean(0)) * (outcomes - outcomes.mean(0))).mean(1)
    return float((by_subset.mean() / by_subset.std() * len(by_subset) ** 0.5).nan_to_num(0, 0, 0))


def _numbers(values: Any) -> Tensor:
    """Return real numbers of any type, byte order or container as float64."""
    if isinstance(values, Tensor) and not values.is_complex():
        return values.detach().to_dense().double()
    if isinstance(values, list | tuple) and values and not np.isscalar(values[0]):
        parts = [_numbers(part) for part in values]
        if len({part.shape for part in parts}) > 1:
            raise ValueError("its parts differ in shape. Save one array in it")
        return torch.stack(parts)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it must hold real numbers, not {array.dtype}")
    return torch.from_numpy(array.astype(np.float64))


def _masks(content: Any, rows: int) -> Tensor:
    """Return bool ``[M, rows]``. An array of only 0 and 1 is masks, and any other lists rows."""
    is_table = isinstance(content, list | tuple) or getattr(content, "ndim", 0) == 2
    # Subsets are converted one at a time, as all of them in float64 could fill the memory.
    if not is_table or len(content) < 2 or any(_numbers(part).ndim != 1 for part in content):
        raise ValueError(
            f"it must hold 2 or more subsets, as masks [M, {rows}] or as M lists of row numbers"
        )
    are_flags = all(((part == 0) | (part == 1)).all() for part in map(_numbers, content))
    masks = _from_flags(content, rows) if are_flags else _from_lists(content, rows)
    for number, size in enumerate(masks.sum(1).tolist()):
        if size in (0, rows):
            raise ValueError(
                f"subset {number} has {size:,} of the {rows:,} training rows, and a subset needs "
                "some but not all. Take it out of both files"
            )
    if (masks == masks[0]).all():
        raise ValueError("all its subsets are the same, so there is nothing to correlate")
    return masks


def _from_flags(subsets: Any, rows: int) -> Tensor:
    if widths := {len(subset) for subset in subsets} - {rows}:
        other = "Give train_dataset the same rows or, if these are row numbers, save them as masks"
        advice = "Transpose it" if len(subsets) == rows else other
        raise ValueError(
            f"it holds only 0 and 1, so it must be masks [M, {rows}] over the training rows, but "
            f"is {[len(subsets), min(widths)]}. {advice}"
        )
    return torch.stack([_numbers(subset).bool() for subset in subsets])


def _from_lists(subsets: Any, rows: int) -> Tensor:
    masks = torch.zeros(len(subsets), rows, dtype=torch.bool)
    for number, subset in enumerate(map(_numbers, subsets)):
        if len(wrong := subset[(subset != subset.round()) | (subset < 0) | (subset >= rows)]):
            raise ValueError(
                f"subset {number} holds {wrong[0]:.10g}. Masks hold only 0 and 1, and lists hold "
                f"the numbers of training rows, of which train_dataset has 0 to {rows - 1}"
            )
        listed, counts = subset.long().unique(return_counts=True)
        if len(repeated := listed[counts > 1]):
            raise ValueError(
                f"subset {number} lists row {repeated[0]} more than once. Masks hold only 0 and 1, "
                "and lists name a row once. If each subset is a column, transpose the array"
            )
        masks[number, listed] = True
    # Lists do not say how many rows they were drawn from, but random ones reach nearly the last.
    used = int(masks.any(0).nonzero().max()) + 1
    if (used / rows) ** int(masks.sum()) < _BY_CHANCE:
        raise ValueError(
            f"its lists use only the first {used:,} of the {rows:,} training rows. Set "
            "train_dataset.limit or, if that is meant, save the subsets as masks"
        )
    return masks


def _outcomes(content: Any, subsets: int, queries: int) -> Tensor:
    outcomes = _numbers(content)
    if (
        outcomes.ndim not in (2, 3)
        or outcomes.shape[-2:] != (subsets, queries)
        or not len(outcomes)
    ):
        transposed = outcomes.shape[-2:] == (queries, subsets)
        raise ValueError(
            f"it must be [{subsets}, {queries}] or [seeds, {subsets}, {queries}], with a row for "
            "each subset in masks and a column for each row of eval_dataset and then of any "
            f"tune_dataset, but is {list(outcomes.shape)}{'. Transpose it' * transposed}"
        )
    if len(wrong := (~outcomes.isfinite()).nonzero()):
        *_, subset, query = wrong[0].tolist()
        raise ValueError(
            f"the outcome of subset {subset} for query {query} is {outcomes[*wrong[0]]}. "
            "Take that subset out of both files"
        )
    return outcomes.reshape(-1, subsets, queries)
