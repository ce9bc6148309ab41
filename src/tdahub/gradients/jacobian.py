"""Products with the Jacobian of a batch's logits in the parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.data.batches import Inputs
from tdahub.gradients.network import Network


class Jacobian:
    """Of the network's logits on `inputs`, in `weights`. Use it in `twice_differentiable`."""

    def __init__(self, network: Network, weights: Sequence[Tensor], inputs: Inputs) -> None:
        self._weights, self._output = list(weights), network.logits(inputs)
        self.logits = self._output.detach()
        # Jᵀu is linear in u, so its own backward pass multiplies by J.
        self._dummy = torch.zeros_like(self.logits, requires_grad=True)
        self._pulled = self.backward(self._dummy, create_graph=True)

    def backward(self, cotangent: Tensor, create_graph: bool = False) -> list[Tensor]:
        """Return ``Jᵀ cotangent``, by parameter."""
        grads = torch.autograd.grad(
            self._output, self._weights, cotangent, True, create_graph, materialize_grads=True
        )
        return [grad.to_dense() for grad in grads]

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        """Return ``J`` times the vector that has these `parts`, one for each parameter."""
        pairs = zip(self._pulled, parts, strict=True)
        ends, starts = zip(*((g, x.reshape(g.shape)) for g, x in pairs if g.grad_fn), strict=True)
        return torch.autograd.grad(ends, self._dummy, starts, retain_graph=True)[0]


def require_second_derivatives(network: Network, weights: Sequence[Tensor]) -> None:
    """Autograd silently skips a layer of one's own that has no second derivative."""
    jacobian = Jacobian(network, weights, network.sample)
    logits = jacobian.logits
    noise = torch.randn(logits.shape, generator=generator(0, "adjoint")).to(logits)
    pulled = [network.widened(x) for x in jacobian.backward(noise)]
    # Each parameter counts alike, so that a faint one cannot hide.
    least = 1e-6 * (sum(float(x.square().sum()) for x in pulled) or 1.0)
    scaled = [x / x.square().sum().clamp_min(least) for x in pulled]
    expected = torch.stack([(x * y).sum() for x, y in zip(pulled, scaled, strict=True)]).sum()
    if not network.agree((jacobian.forward(scaled) * noise).sum(), expected):
        raise RuntimeError("a second derivative is not implemented, or wrong.")
