"""Influence functions (Koh and Liang, 2017), with the exact Gauss-Newton matrix."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer, Scored
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.budget import FEWER_LAYERS, count, positive
from tdahub.gradients.curvature.conjugate import GaussNewton, conjugate_gradients
from tdahub.gradients.curvature.kronecker import KroneckerFit, KroneckerInverse
from tdahub.gradients.curvature.ridge import Ridge, add_outer_products, kernel
from tdahub.gradients.directions import Directions
from tdahub.gradients.factors import rank_one
from tdahub.gradients.options import takes_options
from tdahub.gradients.per_example import Gradients

# The time is cubic in the side, and a larger one is taken only within a memory_gb that is given.
_LONGEST_SIDE = 2**14
_MOST_TRACED = 1_000  # up to which conjugate gradients take the trace exactly
_SOLVERS = ("exact", "cg")
_VECTORS = 8  # that conjugate gradients hold for each query


class Influence(GradientExplainer):
    """``∇measurement(query)ᵀ (H + λI)⁻¹ (−∇loss(example))``: what leaving the example out loses.

    ``H`` is the Gauss-Newton matrix of the summed training loss.

    Parameters
    ----------
    damping : float
        ``λ``, as a multiple of the mean eigenvalue of ``H``.
    solver : {"exact", "cg"}
        ``"exact"`` inverts ``H`` as it is, ``P×P``, or through its kernel, of side ``N(C − 1)`` for
        a classifier and else ``NC``, whichever is smaller. ``"cg"`` never forms it: it runs
        conjugate gradients, preconditioned by EK-FAC, with a pass over the training set for each
        query and iteration.
    tolerance, max_iterations : float, int
        A query's iterations stop at this relative residual or, with a warning, at this number.
        The defaults may take hundreds. A tolerance of 0.01 leaves errors of a few percent.
    seed : int
        Where ``"exact"`` would take over 1,000 backward passes a batch, as for a real vocabulary,
        ``"cg"`` estimates the mean eigenvalue from one random direction a token.
    **options
        The `GradientOptions`. ``"cg"`` runs the model in float32, which it needs to converge.
    """

    grid: ClassVar = {"damping": (0.03, 1.0, 30.0), "temperature": TEMPERATURES}

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        damping: float = 1.0,
        solver: str = "exact",
        tolerance: float = 1e-4,
        max_iterations: int = 1000,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if solver not in _SOLVERS:
            raise ExplainerError(f"Unknown solver {solver!r}. {suggest(solver, _SOLVERS)}")
        if solver == "cg":
            options["precision"] = options.get("precision") or "float32"
            if options["precision"] == "bfloat16":
                raise ExplainerError("Conjugate gradients do not converge in bfloat16. Use EKFAC.")
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self.set_damping(damping)
        stop = positive("tolerance", tolerance), count("max_iterations", max_iterations)
        gradients = self.gradients
        self._solver = _Iterated(gradients, seed, stop) if solver == "cg" else _exact(gradients)

    def set_damping(self, damping: float) -> None:
        """Change the damping, and keep the curvature."""
        self._damping = positive("damping", damping)

    def _prepare(self) -> None:
        self._solver.damp(self._damping)

    def _precondition(self, queries: GradientBatch) -> GradientBatch:
        if isinstance(self._solver, _InKernel):
            return queries
        solved = self._solver.solve(queries.with_scales(1).dense())
        return self.gradients.from_dense(solved).with_scales(queries.scales)

    def _products(self, at: Tensor, queries: GradientBatch) -> Iterator[Scored]:
        if isinstance(self._solver, _InKernel):
            yield at, self._solver.rows, self._solver.scores(queries)
        else:
            yield from super()._products(at, queries)

    def _diagonal(self) -> Iterator[tuple[Tensor, Tensor]]:
        self._prepare()
        for rows, queries, batch in self.gradients.as_queries():
            if isinstance(solver := self._solver, _InKernel):
                # A sure row's leverage is below rounding error, so it cannot be 1 − λ(K + λI)⁻¹.
                yield rows, solver.scores(queries)[:, solver.rows.argsort()[rows]].diagonal()
            else:
                yield rows, self._paired(queries, batch)


def _exact(gradients: Gradients) -> "_InKernel | _InParameters":
    """Return the solver with the smaller matrix, or refuse one that is too large."""
    item, budget = gradients.network.dtype.itemsize, gradients.plan.budget
    rows = len(gradients.dataset) * Directions(gradients.derivatives, "exact").count
    in_kernel, in_parameters = (
        rows * (rows * item + gradients.plan.row_bytes),
        gradients.n_parameters**2 * item,
    )
    uses_kernel = in_kernel < in_parameters and not gradients.network.by_token
    side = rows if uses_kernel else gradients.n_parameters
    what, advice = (
        f"the exact {side:,}×{side:,} curvature",
        f"{FEWER_LAYERS}, or use EKFAC or solver='cg'",
    )
    if side > _LONGEST_SIDE and not budget.is_given:
        raise ExplainerError(
            f"Influence may take hours for {what}, whose side is over {_LONGEST_SIDE:,}. Give "
            f"memory_gb to go ahead, or {advice}."
        )
    gradients.reserve(in_kernel if uses_kernel else in_parameters, 3 * side, what, advice)
    return _InKernel(gradients) if uses_kernel else _InParameters(gradients)


class _InParameters:
    """Inverts ``H = JᵀJ`` itself."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self.ridge: Any = None

    def damp(self, damping: float) -> None:
        if not (self.ridge and self.ridge.reaches(damping)):
            self.ridge = None  # frees the old one first
            self.ridge = Ridge(self._matrix(), damping, self._gradients.n_parameters)
        self.ridge.damp(damping)

    def solve(self, rows: Tensor) -> Tensor:
        return self.ridge.solve(rows)

    def _matrix(self) -> Tensor:
        size = self._gradients.n_parameters
        matrix = self._gradients.network.zeros(size, size)
        for _, factors, _ in self._gradients.hessian_factors():
            terms = [list(map(rank_one, factor.directions().values())) for factor in factors]
            if terms and all(term and term.positions == 1 for each in terms for term in each):
                _add_rank_one_curvature(matrix, terms)
            else:
                for factor in factors:
                    add_outer_products(matrix, factor.dense())
        return matrix


class _InKernel(_InParameters):
    """``(H + λI)⁻¹Jᵀ = Jᵀ(JJᵀ + λI)⁻¹``, and a loss gradient is a sum of rows of ``J``."""

    def scores(self, queries: GradientBatch) -> Tensor:
        """Return ``[Q, N]``, in the order of `rows`."""
        plain, shares = queries.with_scales(1), self._shares
        solved = self.ridge.solve(torch.cat([plain.dot(chunk) for chunk in self._chunks], 1))
        terms = solved[:, : shares.numel()].unflatten(1, shares.shape) * shares
        return terms.sum(1) * queries.scales[:, None]

    def _matrix(self) -> Tensor:
        rows, factors, shares = zip(*self._gradients.hessian_factors(), strict=True)
        self.rows, self._shares = torch.cat(rows), torch.cat(list(map(torch.stack, shares)), 1)
        self._chunks = [chunk for direction in zip(*factors, strict=True) for chunk in direction]
        return kernel(self._chunks)


class _Iterated:
    """Conjugate gradients, preconditioned by EK-FAC, which `stop` at a tolerance or a count."""

    def __init__(self, gradients: Gradients, seed: int, stop: tuple[float, int]) -> None:
        is_small = gradients.derivatives.n_hessian_factors <= _MOST_TRACED
        self._fit = KroneckerFit(gradients, "exact" if is_small else "sampled", seed)
        vectors = _VECTORS * gradients.n_parameters
        needed = 2 * vectors * gradients.network.dtype.itemsize
        gradients.plan.budget.require(needed, "one query's iterations", FEWER_LAYERS)
        self._fit.reserve(vectors)
        self._gradients, self._stop = gradients, stop
        self._matrix = GaussNewton(gradients, "solver='cg'")

    def damp(self, damping: float) -> None:
        # A rotation keeps the trace, so EK-FAC's λ is that of H itself.
        self.inverse = KroneckerInverse(self._gradients, self._fit.layers, damping, {})

    @torch.inference_mode(False)
    def solve(self, rows: Tensor) -> Tensor:
        def times(rows: Tensor) -> Tensor:
            return self._matrix.times(rows).add_(rows, alpha=self.inverse.shift)

        def precondition(rows: Tensor) -> Tensor:
            return self.inverse.times(self._gradients.from_dense(rows)).dense()

        return conjugate_gradients(times, precondition, rows, *self._stop)


def _add_rank_one_curvature(matrix: Tensor, factors: Sequence[Sequence[Any]]) -> None:
    """Add ``Σ (Σ_c g gᵀ) ⊗ a aᵀ``.

    A layer's input ``a`` is the same for all directions, so summing over them first
    makes the large product that many times smaller.
    """
    inputs = [term.right for term in factors[0]]
    grads = [torch.stack([term.left for term in layer], 1) for layer in zip(*factors, strict=True)]
    top = 0
    for layer, ours in enumerate(inputs):
        for output in range(grads[layer].shape[2]):
            column, left = grads[layer][:, None, :, output], top
            later = [grads[layer][:, :, output:], *grads[layer + 1 :]]
            for others, theirs in zip(later, inputs[layer:], strict=True):
                rows = ((column @ others).mT * theirs[:, None]).flatten(1)
                matrix[top : top + ours.shape[1], left : left + rows.shape[1]].addmm_(ours.T, rows)
                left += rows.shape[1]
            top += ours.shape[1]
