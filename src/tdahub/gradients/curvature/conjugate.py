"""Solving with the damped Gauss-Newton matrix, from its products alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.gradients.caveats import caveat
from tdahub.gradients.engine import Engine
from tdahub.gradients.network import agree
from tdahub.gradients.plain_run import twice_differentiable
from tdahub.gradients.training_set import sweep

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

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._weights = [engine.parameters[name] for layer in engine.layers for name in layer]
        self._check()

    def times(self, rows: Tensor) -> Tensor:
        """Return `rows` ``[B, P]`` times the matrix. Each batch runs forward once for them all."""
        engine, total = self._engine, torch.zeros_like(rows)
        vectors = [(self._parts(x), self._parts(y)) for x, y in zip(rows, total, strict=True)]
        spans = engine.training_batches(1024)
        for _, inputs, targets in sweep(engine.training_rows(), spans, "Conjugate gradients"):
            batch, labels = engine.labelled(inputs, engine.derivatives.targets(inputs, targets))
            with twice_differentiable(*_ADVICE):
                logits, forward, backward = self._jacobian(batch)
                hessian = engine.derivatives.hessian(logits / engine.temperature, labels)
                for vector, sums in vectors:
                    for part, term in zip(sums, backward(hessian(forward(vector))), strict=True):
                        part.add_(term.reshape(part.shape))
            del logits, forward, backward, hessian  # before the next pass is made
        return total

    def _parts(self, row: Tensor) -> list[Tensor]:
        """Return a view of `row` ``[P]`` for each parameter, as a matrix."""
        engine, parts = self._engine, []
        for layer, matrix in zip(engine.layers, engine.matrices(row), strict=True):
            parts += [matrix] if len(layer) == 1 else [matrix[:, :-1], matrix[:, -1:]]
        return parts

    def _jacobian(
        self, inputs: Inputs
    ) -> tuple[Tensor, Callable[[list[Tensor]], Tensor], Callable[[Tensor], list[Tensor]]]:
        """Return the logits, and what multiplies by ``J`` and by ``Jᵀ``."""
        logits = self._engine.network.logits(inputs)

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
            logits, forward, backward = self._jacobian(self._engine.network.sample)
            noise = torch.randn(logits.shape, generator=generator(0, "adjoint")).to(logits)
            pulled = backward(noise)
            # Each parameter counts alike, so that a faint one cannot hide.
            scaled = [x / x.square().sum().clamp_min(1e-6 * _squares(pulled)) for x in pulled]
            expected = sum((x * y).sum() for x, y in zip(pulled, scaled, strict=True))
            if not agree((forward(scaled) * noise).sum(), torch.as_tensor(expected)):
                raise RuntimeError("a second derivative is not implemented, or wrong.")


def _squares(tensors: list[Tensor]) -> float:
    return sum(float(x.square().sum()) for x in tensors) or 1.0
