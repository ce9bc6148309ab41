"""Multinomial logistic regression on soft labels, by Newton's method with conjugate gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from tdahub.errors import ExplainerError
from tdahub.explainers.network import in_float64

_MOST_INNER_STEPS = 200


def fit_softmax(features: Tensor, wanted: Tensor, decay: float, steps: int) -> Tensor:
    """Minimise the mean cross-entropy plus ``decay ‖W‖²``, and return the probabilities ``[N, C]``.

    `features` is ``[N, D]``, and its precision sets the tolerance; `wanted` is float64 ``[N, C]``.
    """
    dtype, features = features.dtype, in_float64(features)
    tolerance = 1e-7 if dtype == torch.float64 else 1e-5
    # A rotation changes no probability, and in this one a diagonal is a good preconditioner.
    x = torch.linalg.eigh(features.T @ features).eigenvectors.T @ features.T  # [D, N]
    # With the examples last, a softmax over a few classes is vectorised along them.
    wanted, squares, penalty = wanted.T.contiguous(), x.square(), 2 * decay * len(features)

    # A Newton step need only be rough, so it is found in the features' own precision.
    rough_x = x.to(dtype)

    def evaluate(weights: Tensor) -> tuple[Tensor, Tensor]:
        log_p = (weights @ x).log_softmax(0)
        return penalty / 2 * weights.square().sum() - (wanted * log_p).sum(), log_p.exp()

    def curve(direction: Tensor) -> Tensor:
        change = direction @ rough_x
        return (
            change.sub_((rough_p * change).sum(0)).mul_(rough_p) @ rough_x.T + penalty * direction
        )

    weights = x.new_zeros(len(wanted), len(x))
    loss, p = evaluate(weights)
    for _ in range(steps + 1):
        gradient = (p - wanted) @ x.T + penalty * weights
        # The representer theorem holds to the extent that the two terms of the gradient cancel.
        if gradient.norm() <= tolerance * penalty * weights.norm() + 1e-14 * len(features):
            return p.T
        rough_p, diagonal = p.to(dtype), (p * (1 - p)) @ squares.T + penalty
        step = _conjugate_gradients(curve, -gradient.to(dtype), diagonal.to(dtype)).double()
        for _ in range(60):
            new_loss, new_p = evaluate(weights + step)
            if new_loss <= loss * (1 + 1e-13) + 1e-4 * (gradient * step).sum():
                break
            step /= 2
        weights, loss, p = weights + step, new_loss, new_p
    raise ExplainerError(
        f"The classifier's refit did not converge in {steps} steps. Raise epoch, or damping."
    )


def _conjugate_gradients(
    multiply: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor
) -> Tensor:
    """Solve roughly: far from the optimum, an exact Newton step would be wasted."""
    solution, residual = torch.zeros_like(target), target.clone()
    direction = residual / diagonal
    size = first = (residual * direction).sum()
    for _ in range(_MOST_INNER_STEPS):
        product = multiply(direction)
        length = size / (direction * product).sum()
        solution += length * direction
        residual -= length * product
        size, previous = (residual.square() / diagonal).sum(), size
        if size <= 1e-2 * first:
            break
        direction = residual / diagonal + size / previous * direction
    return solution
