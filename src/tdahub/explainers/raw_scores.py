"""Trivial scores that count, compare or fit the raw rows, and never read the model."""

from functools import cached_property
from typing import Any

import torch
from scipy import sparse
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Explainer, reads_queries
from tdahub.explainers.raw_rows import RawRows, squared_distances
from tdahub.gradients.budget import count, positive
from tdahub.objectives.resolving import ObjectiveLike

_SHARPNESS = 8.0  # turns a regression's outputs, of about 0 to 1, into logits


class _RawScore(Explainer):
    def __init__(
        self, model: nn.Module, train_dataset: Any, objective: ObjectiveLike | None
    ) -> None:
        super().__init__(model, train_dataset)
        self._raw = RawRows(self._read_rows(), objective)
        self.query_block_size = min(1024, self._raw.group_size)

    def self_influence(self, batch_size: int = 32) -> Tensor:
        raise ExplainerError(f"{type(self).__name__} scores rows for a query, and there is none.")

    def _in_order(self, groups: list[Tensor]) -> Tensor:
        """Join the scores ``[..., n]`` of each group into ``[..., N]``."""
        return torch.cat(groups, -1)[..., torch.cat(self._raw.groups).argsort()]


class WeightedOverlap(_RawScore):
    """The summed weights of the marks that a row shares with the query.

    A mark is a token, or a pixel or column at one of 17 levels.

    Parameters
    ----------
    rarity : float
        The power of a mark's inverse document frequency in its weight.
    link : float
        The power of its odds: the training rows that have it with the target's label, over those
        with another. Unless this is 0, only rows of that label score. Numbers have two labels:
        above and below their mean.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        *,
        rarity: float = 1,
        link: float = 0,
        objective: ObjectiveLike | None = None,
    ) -> None:
        super().__init__(model, train_dataset, objective)
        self._rarity, self._link = rarity, link
        if link:
            self._raw.require_labels()

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        raw = self._raw
        weights = raw.marks(test_data, targets)
        weights.data = raw.rarity[weights.indices] ** self._rarity
        if self._link:
            by_label = sparse.csr_array(raw.sides(targets).numpy()) @ self._counts_by_label
            inside = by_label[weights.tocoo().coords]
            outside = raw.counts[weights.indices] - inside
            weights.data *= ((inside + 1) / (outside + 1)) ** self._link
        groups = []
        for _, inputs, labels in raw:
            shared = torch.from_numpy((weights @ raw.marks(inputs, labels).T).toarray())
            if self._link:
                shared *= raw.sides(targets) @ raw.sides(labels).T
            groups.append(shared)
        return self._in_order(groups)

    @cached_property
    def _counts_by_label(self) -> Any:
        raw = self._raw
        return sum(sparse.csr_array(raw.sides(y).T.numpy()) @ raw.marks(x, y) for _, x, y in raw)


class KernelLearner(_RawScore):
    """What a kernel ridge regression on the raw inputs loses on the query without a row.

    For classes that is the margin of the target. Without labels it is the row's weight in
    whatever the regression would predict for the query.

    Parameters
    ----------
    width : float
        Of the Gaussian kernel, as a multiple of the mean squared distance between rows.
    ridge : float
    labels : bool
        Whether to regress the labels, where the rows have any.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        *,
        width: float = 1.0,
        ridge: float = 0.3,
        labels: bool = True,
        objective: ObjectiveLike | None = None,
        measurement: str | None = None,
    ) -> None:
        super().__init__(model, train_dataset, objective)
        self._width, self._ridge = positive("width", width), positive("ridge", ridge)
        self._regresses = labels and (self._raw.has_classes or self._raw.has_numbers)
        self._measurement = measurement

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        raw, groups = self._raw, []
        queries = raw.points(test_data, targets)
        for _, inputs, labels in raw:
            points = raw.points(inputs, labels)
            inverse, scale = self._fit(points)
            weights = (squared_distances(queries, points) / -scale).exp() @ inverse
            if self._regresses:
                known = raw.labels(labels)
                wanted = self._rising(raw.labels(targets), weights @ known)
                weights *= wanted @ _left_out_errors(inverse, known).T
            groups.append(weights)
        return self._in_order(groups)

    def self_influence(self, batch_size: int = 32) -> Tensor:
        """Return how far the regression on the other rows misses each row's label."""
        raw = self._raw
        errors = (
            _left_out_errors(self._fit(raw.points(x, y))[0], raw.labels(y)) for _, x, y in raw
        )
        return self._in_order([each.norm(dim=1) for each in errors])

    def _fit(self, points: Any) -> tuple[Tensor, float]:
        """Return the inverse of the kernel matrix with its ridge, and the kernel's scale."""
        kernel = squared_distances(points, points)
        scale = self._width * float(kernel.mean()) or 1.0
        kernel.div_(-scale).exp_().diagonal().add_(self._ridge)
        return torch.cholesky_inverse(torch.linalg.cholesky(kernel)), scale

    def _rising(self, targets: Tensor, predictions: Tensor) -> Tensor:
        """Return ``[B, C]``: the direction of the predictions in which the measurement rises."""
        if self._raw.has_classes:
            return targets - (_SHARPNESS * predictions).masked_fill(
                targets > 0, -torch.inf
            ).softmax(1)
        return torch.ones_like(targets) if self._measurement == "output" else targets - predictions


def _left_out_errors(inverse: Tensor, labels: Tensor) -> Tensor:
    """Return ``[n, C]``: each row's label, less what the other rows predict for it."""
    return inverse @ labels / inverse.diagonal()[:, None]


class NeighbourLabels(_RawScore):
    """Whether a row's label agrees with those of its neighbours among the raw inputs.

    Parameters
    ----------
    among : {"queries", "rows", "none"}
        With queries, the rows nearest to one count for it if their labels agree, and else against
        it. With rows, the score is a row's agreement with the nearest others, whatever the query.
        With none, no label is read, and the score is minus the squared distance to the query.
    k : int
        How many neighbours count.
    shift : int
        Among rows: count the neighbours whose class is this many after the row's own, less those
        whose class is as many before it. That finds labels which were all moved one way.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        *,
        among: str = "queries",
        k: int = 15,
        shift: int = 0,
        objective: ObjectiveLike | None = None,
    ) -> None:
        super().__init__(model, train_dataset, objective)
        if among not in (known := ("queries", "rows", "none")):
            raise ExplainerError(f"Unknown among={among!r}. {suggest(str(among), known)}")
        if among != "none":
            self._raw.require_labels()
        if shift and not self._raw.has_classes:
            raise ExplainerError("shift moves classes, and these rows have none.")
        self._among, self._k, self._shift = among, count("k", k), shift

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        raw = self._raw
        if self._among == "rows":
            return self._agreements.expand(len(targets), -1)
        queries = raw.points(test_data, targets)
        far = self._in_order([squared_distances(queries, raw.points(x, y)) for _, x, y in raw])
        if self._among == "none":
            return -far
        places = far.argsort(dim=1, stable=True).argsort(dim=1)
        agreements = self._in_order([self._signed(targets) @ raw.labels(y).T for _, _, y in raw])
        return agreements / (1 + (places.double() / self._k).square())

    def self_influence(self, batch_size: int = 32) -> Tensor:
        return -self._agreements

    @cached_property
    def _agreements(self) -> Tensor:
        raw, groups = self._raw, []
        for rows, inputs, targets in raw:
            points, labels = raw.points(inputs, targets), raw.labels(targets)
            far = squared_distances(points, points).fill_diagonal_(torch.inf)
            nearest = far.topk(min(self._k, len(rows) - 1), largest=False).indices
            votes = torch.zeros_like(far).scatter_(1, nearest, 1 / self._k) @ labels
            if self._shift:
                votes = votes.roll(-self._shift, 1) - votes.roll(self._shift, 1)
            groups.append((votes * labels).sum(1))
        return self._in_order(groups)

    def _signed(self, targets: Tensor) -> Tensor:
        """Return labels whose product with another's is positive only if the two agree."""
        labels = self._raw.labels(targets)
        return 2 * labels - 1 if self._raw.has_classes else labels
