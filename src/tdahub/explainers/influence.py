"""Influence functions (Koh and Liang, 2017), with the exact Gauss-Newton matrix."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.containers import Collate
from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Checkpoints, LoadCheckpoint, diagonal
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.gradients.blocks import Blocks, is_rank_one
from tdahub.gradients.budget import count, positive
from tdahub.gradients.curvature.conjugate import GaussNewton, conjugate_gradients
from tdahub.gradients.curvature.kronecker import EIGENBASES, KroneckerCurvature, KroneckerFit
from tdahub.gradients.curvature.ridge import Ridge, add_outer_products, kernel
from tdahub.gradients.engine import FEWER_LAYERS
from tdahub.gradients.network import Layers
from tdahub.gradients.training_set import training_passes
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike

# Backward passes a batch. A real vocabulary would need millions.
_MOST_FACTORS = 10_000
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
    temperature : float
        Divides the logits in every probability. Above 1, well-fitted examples count for more.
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
    objective, loss_fn, measurement, layers, batch_size, memory_gb, collate_fn
        As for `GradDot`.
    """

    grid: ClassVar = {"damping": (0.03, 1.0, 30.0), "temperature": TEMPERATURES}

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        damping: float = 1.0,
        temperature: float = 1.0,
        solver: str = "exact",
        tolerance: float = 1e-4,
        max_iterations: int = 1000,
        seed: int = 0,
        objective: ObjectiveLike | None = None,
        loss_fn: PerExample | None = None,
        measurement: str = "margin",
        layers: Layers = None,
        batch_size: int | None = None,
        memory_gb: float = 1.0,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(
            model,
            train_dataset,
            checkpoints,
            checkpoints_load_func,
            temperature=temperature,
            objective=objective,
            loss_fn=loss_fn,
            measurement=measurement,
            layers=layers,
            batch_size=batch_size,
            memory_gb=memory_gb,
            collate_fn=collate_fn,
        )
        self._damping = positive("damping", damping)
        engine, factors = self._engine, self._derivatives.n_hessian_factors
        self._stop = positive("tolerance", tolerance), count("max_iterations", max_iterations)
        if solver not in _SOLVERS:
            raise ExplainerError(f"Unknown solver {solver!r}. {suggest(solver, _SOLVERS)}")
        self._iterates, self._in_kernel = solver == "cg", False
        if self._iterates:
            curvature = "exact" if factors <= _MOST_TRACED else "sampled"
            self._fit = KroneckerFit(engine, curvature, seed, None, self._budget)
            vectors = _VECTORS * engine.n_parameters
            self._budget.require(
                2 * vectors * engine.itemsize, "one query's iterations", FEWER_LAYERS
            )
            self._reserve(self._fit.held, vectors, EIGENBASES, FEWER_LAYERS)
            self._expect_several_passes()
            self._matrix = GaussNewton(engine)
            return
        if engine.network.generates and factors > _MOST_FACTORS:
            raise ExplainerError(
                f"Influence does not apply to generation at this size: its exact curvature takes "
                f"{factors:,} backward passes a batch, one for each token of the vocabulary and of "
                f"the longest answer, and the limit is {_MOST_FACTORS:,}. Use EKFAC or solver='cg'."
            )
        rows, columns = len(self.train_dataset) * factors, engine.n_parameters
        in_kernel = rows * (rows * engine.itemsize + engine.row_bytes)
        in_parameters = columns**2 * engine.itemsize
        self._in_kernel = in_kernel < in_parameters and not engine.network.by_token
        side = rows if self._in_kernel else columns
        self._reserve(
            in_kernel if self._in_kernel else in_parameters,
            3 * side,
            f"the exact {side:,}×{side:,} curvature",
            "name fewer layers with layers=, or use EKFAC or solver='cg'",
        )

    def _scores(self, test_data: Inputs, targets: Tensor) -> Tensor:
        if not self._in_kernel:
            return super()._scores(test_data, targets)
        # With H = JᵀJ, (H + λI)⁻¹Jᵀ = Jᵀ(JJᵀ + λI)⁻¹, and a loss gradient is a sum of rows of J.
        scores = self._new_scores(test_data, targets)
        chunks, ridge, shares = self._kernel
        for rows, gradients, weights in self._queries(test_data, targets):
            solved = ridge.solve(torch.cat([gradients.dot(chunk) for chunk in chunks], 1))
            terms = solved[:, : shares.numel()].unflatten(1, shares.shape) * shares
            scores[rows] = (terms.sum(1) * weights[:, None]).cpu()
        return scores

    def _diagonal(self) -> Tensor:
        if not self._in_kernel:
            return super()._diagonal()
        # A sure example's leverage is far below rounding error, so it cannot be 1 − λ(K + λI)⁻¹.
        return diagonal(self._scores, self._engine.network.rows, self.query_block_size or 1)

    def _precondition(self, gradients: Blocks) -> Blocks:
        solve = self._iterated if self._iterates else self._ridge.solve
        return Blocks(self._engine.matrices(solve(gradients.flat())))

    def _self_products(self, gradients: Blocks) -> Tensor:
        if self._iterates:
            return torch.linalg.vecdot(rows := gradients.flat(), self._iterated(rows))
        return self._ridge.whiten(gradients.flat()).square_().sum(1)

    def _iterated(self, rows: Tensor) -> Tensor:
        layers, shift = self._preconditioner

        def times(rows: Tensor) -> Tensor:
            return self._matrix.times(rows).add_(rows, alpha=shift)

        def precondition(rows: Tensor) -> Tensor:
            pairs = zip(layers, self._engine.matrices(rows), strict=True)
            return Blocks([layer.precondition(block) for layer, block in pairs]).flat()

        with torch.inference_mode(False):
            return conjugate_gradients(times, precondition, rows, *self._stop)

    @cached_property
    def _preconditioner(self) -> tuple[list[KroneckerCurvature], float]:
        # A rotation keeps the trace, so EK-FAC's λ is that of H itself.
        return self._fit.inverted(self._damping)

    def _hessian_factors(self) -> Iterator[tuple[list[Blocks], list[Tensor]]]:
        """Yield each batch's rows of ``J``, and ``−∇loss`` as multiples ``[B]`` of the first."""
        engine, derivatives = self._engine, self._derivatives
        size = engine.rows_within(1 / 8, derivatives.n_hessian_factors * engine.row_bytes, 256)
        for _, run, targets in training_passes(engine, "Curvature", size):
            factors = list(derivatives.hessian_factors(run.logits, targets))
            shares = [share for _, share in factors if share is not None]
            yield [run.gradients(factor, engine.layers) for factor, _ in factors], shares
        derivatives.require_curvature()

    @cached_property
    def _kernel(self) -> tuple[list[Blocks], Ridge, Tensor]:
        factors, shares = zip(*self._hessian_factors(), strict=True)
        chunks = [chunk for direction in zip(*factors, strict=True) for chunk in direction]
        ridge = Ridge(kernel(chunks), self._damping, self._engine.n_parameters)
        return chunks, ridge, torch.cat([torch.stack(batch) for batch in shares], 1)

    @cached_property
    def _ridge(self) -> Ridge:
        network, size = self._engine.network, self._engine.n_parameters
        matrix = torch.zeros(size, size, dtype=network.dtype, device=network.device)
        for factors, _ in self._hessian_factors():
            if factors and all(is_rank_one(block) for block in factors[0].blocks):
                _add_rank_one_curvature(matrix, [factor.blocks for factor in factors])
            else:
                for factor in factors:
                    add_outer_products(matrix, factor.flat())
        return Ridge(matrix, self._damping, size)


def _add_rank_one_curvature(matrix: Tensor, factors: Sequence[Sequence[Any]]) -> None:
    """Add ``Σ (Σ_c g gᵀ) ⊗ a aᵀ``.

    A layer's input ``a`` is the same for all directions, so summing over them first
    makes the large product that many times smaller.
    """
    inputs = [block.right[:, 0] for block in factors[0]]
    grads = [torch.cat([block.left for block in layer], 1) for layer in zip(*factors, strict=True)]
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
