"""What attributions are scored against."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tdahub.errors import MetricError


def _checked(name: str, value: Tensor, axes: str, *, flags: bool) -> Tensor:
    value = torch.as_tensor(value).detach().cpu()
    if value.ndim != len(axes.split()):
        raise MetricError(f"{name} must have shape [{axes}], got {list(value.shape)}.")
    if flags and value.dtype != torch.bool:
        raise MetricError(f"{name} must be boolean, got {value.dtype}. Convert it with .bool().")
    return value


@dataclass(frozen=True, eq=False)
class RelevanceTruth:
    """Which training examples ought to come first for each query.

    Attributes
    ----------
    relevant
        Bool ``[B, N]``.
    scored
        Bool ``[N]``, for mislabeling detection: the training rows of the split being scored.
        None means all. Metrics are given those columns alone.
    """

    relevant: Tensor
    scored: Tensor | None = None

    def __post_init__(self) -> None:
        relevant = _checked("relevant", self.relevant, "B, N", flags=True)
        object.__setattr__(self, "relevant", relevant)
        if self.scored is not None:
            scored = _checked("scored", self.scored, "N", flags=True)
            object.__setattr__(self, "scored", scored)
            if not scored.any():
                raise MetricError("scored marks no training row. Give None to score them all.")
            if len(scored) != relevant.shape[1]:
                raise MetricError(
                    f"scored must have shape [N] = [{relevant.shape[1]}], got [{len(scored)}]."
                )

    @property
    def shape(self) -> tuple[int, int]:
        """The shape ``(B, N)`` of the attributions that this is the truth for."""
        return self.relevant.shape[0], self.relevant.shape[1]

    def __getitem__(self, queries: slice) -> "RelevanceTruth":
        return RelevanceTruth(self.relevant[queries], self.scored)


@dataclass(frozen=True, eq=False, kw_only=True)
class StepTruth(RelevanceTruth):
    """Relevance, and what a training step on an example does to a query, measured on demand.

    Attributes
    ----------
    query_ids
        ``[B]``.
    rises
        Given query ids ``[P]`` and training rows ``[P]``, returns for each pair the rise in the
        probability of the query's answer after one step on the row.
    """

    query_ids: Tensor
    rises: Callable[[Tensor, Tensor], Tensor]

    def __getitem__(self, queries: slice) -> "StepTruth":
        return replace(self, relevant=self.relevant[queries], query_ids=self.query_ids[queries])


@dataclass(frozen=True, eq=False)
class SubsetTruth:
    """What retraining on subsets of the training data did to each query.

    Attributes
    ----------
    masks
        Bool ``[M, N]``: the members of each subset.
    outcomes
        ``[S, M, B]``: each query's measurement under S retraining seeds.
    """

    masks: Tensor
    outcomes: Tensor

    def __post_init__(self) -> None:
        masks = _checked("masks", self.masks, "M, N", flags=True)
        outcomes = _checked("outcomes", self.outcomes, "S, M, B", flags=False)
        object.__setattr__(self, "masks", masks)
        object.__setattr__(self, "outcomes", outcomes)
        if outcomes.shape[1] != len(masks) or len(outcomes) == 0:
            raise MetricError(
                f"outcomes must have shape [S, M, B] with at least one seed and M = {len(masks)} "
                f"as in masks, got {list(outcomes.shape)}."
            )
        if not outcomes.isfinite().all():
            seed, subset, query = (~outcomes.isfinite()).nonzero()[0].tolist()
            raise MetricError(
                f"The outcome of subset {subset} under seed {seed} is not finite for the query in "
                f"row {query}. Retrain that model; a diverged one cannot be scored."
            )

    @property
    def shape(self) -> tuple[int, int]:
        """The shape ``(B, N)`` of the attributions that this is the truth for."""
        return self.outcomes.shape[2], self.masks.shape[1]

    def __getitem__(self, queries: slice) -> "SubsetTruth":
        return SubsetTruth(self.masks, self.outcomes[:, :, queries])


def left_out(masks: Tensor) -> Tensor | None:
    """Return the row ``[M]`` that each subset lacks, or None unless each lacks exactly one."""
    lacks_one = masks.count_nonzero(1) == masks.shape[1] - 1
    return masks.view(torch.uint8).argmin(1) if lacks_one.all() else None


class Retrained(NamedTuple):
    """``[S, K, J]`` for J rows under each of K retrainings and S seeds.

    `classes` are the predicted ones, and `correct` says where they are right. Both are None if the
    objective has no classes.
    """

    measurements: Tensor
    classes: Tensor | None = None
    correct: Tensor | None = None


@dataclass(frozen=True, eq=False)
class RetrainingTruth:
    """What retraining does, measured on demand, since the rows depend on the attributions.

    Attributes
    ----------
    query_ids
        ``[B]``.
    retrain
        Given bool masks ``[K, N]`` of training rows, and for each the ids ``[K, J]`` of some
        evaluation rows, returns what the retrained models make of those. The third argument
        is the number of seeds, or None for all of the card's.
    held_out
        For data selection, the ids ``[H]`` of the evaluation rows that judge a model.
    """

    query_ids: Tensor
    retrain: Callable[[Tensor, Tensor, int | None], Retrained]
    held_out: Tensor | None = None


Truth = RelevanceTruth | SubsetTruth | RetrainingTruth | None
_Kind = TypeVar("_Kind", bound=RelevanceTruth | SubsetTruth | RetrainingTruth)


def require(kind: type[_Kind], ground_truth: object, metric: str) -> _Kind:
    """Return `ground_truth` if it is of the kind that `metric` scores against."""
    if not isinstance(ground_truth, kind):
        found = "none" if ground_truth is None else f"a {type(ground_truth).__name__}"
        raise MetricError(
            f"{metric} needs a {kind.__name__}, but was given {found}. Use it on another task."
        )
    if isinstance(ground_truth, RelevanceTruth) and ground_truth.scored is not None:
        raise MetricError(
            f"This truth scores only some training rows. Run {metric} through compute_metrics or "
            "a MetricSuite, which select them."
        )
    return ground_truth
