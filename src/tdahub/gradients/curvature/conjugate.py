"""Solving with the damped Gauss-Newton matrix, from its products alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from tdahub.errors import ExplainerError
from tdahub.gradients.caveats import caveat
from tdahub.gradients.jacobian import Jacobian, require_second_derivatives
from tdahub.gradients.per_example import Gradients
from tdahub.gradients.plain_run import twice_differentiable

Operator = Callable[[Tensor], Tensor]


def conjugate_gradients(
    times: Operator, precondition: Operator, rows: Tensor, tolerance: float, iterations: int
) -> Tensor:
    """Return `rows` ``[B, P]`` times the inverse of a matrix, which `times` multiplies rows by.

    Each row stops on its own, so none depends on the others.
    """
    solved, residual = torch.zeros_like(rows), rows.clone()
    direction = precondition(residual)
    errors = torch.linalg.vecdot(residual, direction)  # squared, under the preconditioner
    first = errors.clone()
    for _ in range(iterations):
        if not len(active := (errors > tolerance**2 * first).nonzero()[:, 0]):
            break
        moving = direction[active]
        product = times(moving)
        step = (errors[active] / torch.linalg.vecdot(moving, product))[:, None]
        solved.index_add_(0, active, step * moving)
        residual.index_add_(0, active, product.mul_(-step))
        del product
        turned = precondition(residual[active])
        left = torch.linalg.vecdot(residual[active], turned)
        direction[active] = turned.addcmul_(moving, (left / errors[active])[:, None])
        errors[active] = left
    if not solved.isfinite().all() or not errors.isfinite().all():
        raise ExplainerError("Conjugate gradients overflowed. Raise damping.")
    if (unfinished := errors > tolerance**2 * first).any():
        worst = float((errors / first)[unfinished].max().sqrt())
        caveat(
            f"After {iterations} iterations, conjugate gradients leave a relative residual of "
            f"up to {worst:.0e}, above the tolerance {tolerance:g}.",
            "Raise max_iterations or damping.",
        )
    return solved


class GaussNewton:
    """``Σ Jᵀ H J`` over the training set, where ``J`` is the Jacobian of an example's logits."""

    def __init__(self, gradients: Gradients, owner: str) -> None:
        self._gradients, self._advice = gradients, (owner, "Use EKFAC.")
        with gradients.network.running(), twice_differentiable(*self._advice):
            require_second_derivatives(gradients.network, gradients.weights)

    def times(self, vectors: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return `vectors` ``[B, P]`` times the matrix, of all the network's rows or of `rows`."""
        gradients, total = self._gradients, torch.zeros_like(vectors)
        parts, totals = (
            [list(gradients.by_parameter(row).values()) for row in each]
            for each in (vectors, total)
        )
        network, derivatives = gradients.network, gradients.derivatives
        for _, inputs, targets in gradients.training_batches("Curvature", rows=rows):
            batch, labels = network.labelled(inputs, derivatives.targets(inputs, targets))
            with twice_differentiable(*self._advice):
                jacobian = Jacobian(network, gradients.weights, batch)
                hessian = derivatives.hessian(
                    jacobian.logits / gradients.engine.temperature, labels
                )
                for vector, sums in zip(parts, totals, strict=True):
                    terms = jacobian.backward(hessian(jacobian.forward(vector)))
                    for part, term in zip(sums, terms, strict=True):
                        part.add_(term.reshape(part.shape))
            del jacobian, hessian  # before the next pass is made
        return total
