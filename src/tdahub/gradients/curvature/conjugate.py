"""Solving with the damped Gauss-Newton matrix, from its products alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.gradients.caveats import caveat
from tdahub.gradients.network import agree
from tdahub.gradients.per_example import Gradients
from tdahub.gradients.plain_run import twice_differentiable

_ADVICE = "solver='cg'", "Use EKFAC."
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

    def __init__(self, gradients: Gradients) -> None:
        self._gradients, self._network = gradients, gradients.network
        layers = gradients.engine.layers.values()
        self._weights = [self._network.parameters[name] for layer in layers for name in layer]
        self._check()

    def times(self, rows: Tensor) -> Tensor:
        """Return `rows` ``[B, P]`` times the matrix. Each batch runs forward once for them all."""
        gradients, total = self._gradients, torch.zeros_like(rows)
        vectors, totals = (
            [list(gradients.by_parameter(row).values()) for row in each] for each in (rows, total)
        )
        derivatives, temperature = gradients.derivatives, gradients.engine.temperature
        for _, inputs, targets in gradients.training_batches("Conjugate gradients"):
            batch, labels = self._network.labelled(inputs, derivatives.targets(inputs, targets))
            with twice_differentiable(*_ADVICE):
                logits, forward, backward = self._jacobian(batch)
                hessian = derivatives.hessian(logits / temperature, labels)
                for vector, sums in zip(vectors, totals, strict=True):
                    for part, term in zip(sums, backward(hessian(forward(vector))), strict=True):
                        part.add_(term.reshape(part.shape))
            del logits, forward, backward, hessian  # before the next pass is made
        return total

    def _jacobian(
        self, inputs: Inputs
    ) -> tuple[Tensor, Callable[[list[Tensor]], Tensor], Callable[[Tensor], list[Tensor]]]:
        """Return the logits, and what multiplies by ``J`` and by ``Jᵀ``."""
        logits = self._network.logits(inputs)

        def backward(cotangent: Tensor, create_graph: bool = False) -> list[Tensor]:
            grads = torch.autograd.grad(
                logits, self._weights, cotangent, True, create_graph, materialize_grads=True
            )
            return [grad.to_dense() for grad in grads]

        # Jᵀu is linear in u, so its own backward pass multiplies by J.
        dummy = torch.zeros_like(logits, requires_grad=True)
        pulled = backward(dummy, create_graph=True)

        def forward(parts: list[Tensor]) -> Tensor:
            pairs = zip(pulled, parts, strict=True)
            ends, starts = zip(
                *((g, x.reshape(g.shape)) for g, x in pairs if g.grad_fn), strict=True
            )
            return torch.autograd.grad(ends, dummy, starts, retain_graph=True)[0]

        return logits.detach(), forward, backward

    def _check(self) -> None:
        """Autograd silently skips a layer of one's own that has no second derivative."""
        with twice_differentiable(*_ADVICE):
            logits, forward, backward = self._jacobian(self._network.sample)
            noise = torch.randn(logits.shape, generator=generator(0, "adjoint")).to(logits)
            pulled = backward(noise)
            # Each parameter counts alike, so that a faint one cannot hide.
            scaled = [x / x.square().sum().clamp_min(1e-6 * _squares(pulled)) for x in pulled]
            expected = sum((x * y).sum() for x, y in zip(pulled, scaled, strict=True))
            if not agree((forward(scaled) * noise).sum(), torch.as_tensor(expected)):
                raise RuntimeError("a second derivative is not implemented, or wrong.")


def _squares(tensors: list[Tensor]) -> float:
    return sum(float(x.square().sum()) for x in tensors) or 1.0
