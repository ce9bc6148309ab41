"""TRAK (Park et al., 2023), with damping, and without its projection where that is not needed."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub._randomness import derive_seed
from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint, reads_queries
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer, Scored
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import count, positive
from tdahub.gradients.closed_forms import LogProb
from tdahub.gradients.curvature.ridge import Ridge, add_outer_products, kernel
from tdahub.gradients.drawn import Drawn
from tdahub.gradients.network import as_explainer_error
from tdahub.gradients.options import takes_options
from tdahub.gradients.per_example import Gradients
from tdahub.gradients.plan import Chunk
from tdahub.training.checkpoint_files import checkpoint_paths

_PROJ_DIM = 2048
_MOST_EXACT = 2**27  # numbers in the gradients and their Gram matrix, on any machine


class KernelTRAK(GradientExplainer):
    """``φ(query)ᵀ (ΦᵀΦ + λI)⁻¹ φ(example) (1 − p)``, where ``φ`` is the margin's gradient.

    Over several models, the product and ``1 − p`` are each averaged, as in TRAK. For generation,
    ``φ`` is the gradient of the answer's log-probability, and ``1 − p`` is left out. For
    other losses, ``φ`` is the gradient of the outputs along the unit vector in which the loss
    falls, and the slope of that fall takes the place of ``1 − p``. For diffusion, ``φ`` is the
    gradient of minus the loss, and ``1 − p`` is left out.

    Parameters
    ----------
    damping : float
        ``λ``, as a multiple of the mean of the ``min(N, P)`` eigenvalues of ``ΦᵀΦ``.
    proj_dim : int, optional
        Project the gradients to this size. By default they are exact while they and their Gram
        matrix have up to 134 million numbers, and else projected to 2,048.
    exact : bool
        Never project, whatever the size.
    features : str, optional
        For diffusion, the measurement whose gradient is ``φ``. ``"output_norm"`` gives D-TRAK
        (Zheng et al., 2024), whose scores are still of the loss.
    ensemble : list of paths, optional
        Checkpoints of independently trained models, to average over in place of `model`.
    average_checkpoints : bool
        With no ensemble, average over the `checkpoints`, if any, in place of `model`.
    seed : int
        Of the projections.
    **options
        The `GradientOptions`.
    """

    grid: ClassVar = {"damping": (0.03, 1.0, 30.0), "temperature": TEMPERATURES}
    _loads_checkpoints = has_token_scores = True

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        damping: float = 1.0,
        proj_dim: int | None = None,
        exact: bool = False,
        features: str | None = None,
        ensemble: Checkpoints = None,
        average_checkpoints: bool = True,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self._kept: dict[int, _Regression] = {}
        self.set_damping(damping)
        if features is not None:
            self._take_features(features)
        if exact and proj_dim is not None:
            raise ExplainerError("exact=True makes no projection. Leave out proj_dim.")
        history = self.checkpoints if average_checkpoints else []
        self._members: list[Any] = checkpoint_paths(ensemble) or history or [None]
        gradients, n, self._seed = self.gradients, len(self.train_dataset), seed
        size, item = gradients.n_parameters, gradients.network.dtype.itemsize
        in_kernel = n * (n + gradients.plan.row_bytes // item)
        if proj_dim is not None or not (exact or min(in_kernel, size * (n + size)) <= _MOST_EXACT):
            size = min(size, _PROJ_DIM if proj_dim is None else count("proj_dim", proj_dim))
        elif in_kernel <= size * (n + size):
            size = 0
        self._size = size  # of the features, or 0 for the kernel
        held = item * (size * (n + size) if size else in_kernel)
        self._keep = 2 * held * len(self._members) <= gradients.plan.budget.bytes
        what = f"{n:,} gradients" + (f" projected to {size}" if size else " and their kernel")
        held *= len(self._members) if self._keep else 1
        gradients.reserve(held, 4 * (size or n), what, "set a lower proj_dim")

    @as_explainer_error()
    def _take_features(self, features: str) -> None:
        derivatives = self.gradients.derivatives
        objective = derivatives.objective
        if not isinstance(derivatives, Drawn) or derivatives.measurement != objective.measurement():
            raise ExplainerError(
                "features stands in for a diffusion model's loss, and this explainer measures "
                f"{derivatives.measurement} of the objective {objective.name}. Leave it out."
            )
        derivatives.features = objective.measurement(features)

    def set_damping(self, damping: float) -> None:
        """Change the damping, and keep the gradients and their Gram matrix."""
        self._damping = positive("damping", damping)
        self._kept = {at: fit for at, fit in self._kept.items() if fit.ridge.reaches(damping)}

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        return super().explain(test_data, targets).mul_(self._mean_slopes)

    def self_influence(self, batch_size: int = 32) -> Tensor:
        return super().self_influence().mul_(self._mean_slopes)

    def _scores(self, test_data: Inputs, targets: Tensor) -> Iterator[Scored]:
        for fit in self._fits():
            for at, queries in self.gradients.queries(test_data, targets):
                for rows, products in fit.products(queries):
                    yield at, rows, products
            del fit  # before the next is made: the budget may hold only one

    def _vectors(self, test_data: Inputs, targets: Tensor, copies: int = 0) -> Iterator[Chunk]:
        for fit in self._fits():
            for at, queries in self.gradients.queries(test_data, targets, copies=copies):
                yield at, fit.vectors(queries, self.gradients)
            del fit

    def _row_scales(self, rows: Tensor) -> Tensor:
        return self._mean_slopes[rows]

    def _diagonal(self) -> Iterator[tuple[Tensor, Tensor]]:
        derivatives = self.gradients.derivatives
        for fit in self._fits():
            if isinstance(derivatives, LogProb):  # A row as a query has its own direction.
                rows = torch.cat(fit.rows)
                yield rows, fit.leverages() * derivatives.weights(fit.slopes[rows])
            else:
                for rows, queries, batch in self.gradients.as_queries():
                    yield rows, fit.paired(queries, batch, rows)
            del fit

    def _fits(self) -> Iterator["_Regression"]:
        """Load each model in turn, and yield its fit. Then set what scales their sum, ``[N]``."""
        slopes = []
        for index, member in enumerate(self._members):
            if member is not None:
                self._load(member)
            seed = derive_seed(self._seed, "member", index)
            fit = self._kept.get(index) or _Regression(
                self.gradients, self._size, seed, self._damping
            )
            if self._keep:
                self._kept[index] = fit
            fit.ridge.damp(self._damping)
            slopes.append(fit.slopes)
            yield fit
            del fit
        self._mean_slopes = torch.stack(slopes).mean(0).cpu() / len(slopes)


class _Regression:
    """One model's regression: on features of that `size` or, if it is 0, through the kernel."""

    def __init__(self, gradients: Gradients, size: int, seed: int, damping: float) -> None:
        self._size, self._seed, self._projects = size, seed, size < gradients.n_parameters
        self.rows, self._chunks, self.slopes = [], [], gradients.new_scores(1)[0]
        for rows, batch in gradients.training(keep=False):
            self.rows.append(rows)
            self._chunks.append(self._features(batch))
            self.slopes[rows] = batch.scales
            del batch  # before the next is made
        matrix = self.slopes.new_zeros(size, size) if size else kernel(self._chunks)
        for features in self._chunks if size else ():
            add_outer_products(matrix, features)
        self.ridge = Ridge(matrix, damping, min(len(self.slopes), gradients.n_parameters))

    def _features(self, batch: GradientBatch) -> Any:
        plain = batch.with_scales(1)
        if not self._size:
            return plain
        return plain.project(self._size, self._seed) if self._projects else plain.dense()

    def _solved(self, queries: GradientBatch) -> Tensor:
        found = self._features(queries)
        if not self._size:
            found = torch.cat([found.dot(chunk) for chunk in self._chunks], 1)
        return self.ridge.solve(found) * queries.scales[:, None]

    def products(self, queries: GradientBatch) -> Iterator[tuple[Tensor, Tensor]]:
        solved = self._solved(queries)
        if not self._size:
            yield torch.cat(self.rows), solved
            return
        for rows, features in zip(self.rows, self._chunks, strict=True):
            yield rows, solved @ features.T

    def vectors(self, queries: GradientBatch, gradients: Gradients) -> GradientBatch:
        """Return what gives `products` with the gradients themselves, if their scales are 1."""
        solved = self._solved(queries)
        if self._size:
            return gradients.pulled_back(solved, self._features)
        # (ΦᵀΦ + λI)⁻¹ q = (q − Φᵀ (ΦΦᵀ + λI)⁻¹ Φ q) / λ
        weights = solved[:, torch.cat(self.rows).argsort()]
        spanned = gradients.sums(lambda _, rows, __: weights[:, rows]).dense()
        return gradients.from_dense((queries.dense() - spanned) / self.ridge.shift)

    def paired(self, queries: GradientBatch, batch: GradientBatch, rows: Tensor) -> Tensor:
        """Return each query's product with the row in its own place, ``[B]``."""
        if self._size:
            return torch.linalg.vecdot(self._solved(queries), self._features(batch))
        return self._solved(queries)[:, torch.cat(self.rows).argsort()[rows]].diagonal()

    def leverages(self) -> Tensor:
        if not self._size:
            return self.ridge.leverages()
        return torch.cat([self.ridge.whiten(chunk).square_().sum(1) for chunk in self._chunks])
