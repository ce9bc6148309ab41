"""Per-example gradients straight from autograd: slow, and right for any model."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from tdahub.data.batches import Inputs
from tdahub.explainers.network import Network, rows_of
from tdahub.explainers.plain_run import plain_run
from tdahub.models.calling import logits_of


def one_by_one(
    network: Network,
    parameters: Mapping[str, Tensor],
    inputs: Inputs,
    cotangents: Tensor,
    outputs: list[int],
) -> dict[str, Tensor]:
    """Return ``[B, *shape]`` for each parameter: the gradients of ``cotangents · logits``.

    `outputs` says how many rows of the logits each example has.
    """
    found = {name: p.new_zeros(len(outputs), *p.shape) for name, p in parameters.items()}
    for row, cotangent in enumerate(cotangents.split(outputs)):
        logits = network.logits(network.row(inputs, row))
        if logits.requires_grad:
            grads = torch.autograd.grad(
                logits, list(parameters.values()), cotangent, allow_unused=True
            )
            for name, gradient in zip(parameters, grads, strict=True):
                if gradient is not None:
                    found[name][row] = gradient.to_dense()
    return found


def vectorised(
    network: Network, parameters: Mapping[str, Tensor], inputs: Inputs, cotangents: Tensor
) -> dict[str, Tensor]:
    """Return the same as `one_by_one`, for a model that `vmap` can trace."""
    model = _Logits(network.model)

    def output(weights: dict[str, Tensor], example: Inputs, cotangent: Tensor) -> Tensor:
        weights = {f"model.{name}": weight for name, weight in weights.items()}
        return functional_call(model, weights, (rows_of(example, None),)).flatten().dot(cotangent)

    weights = {name: parameter.detach() for name, parameter in parameters.items()}
    # grad ignores the outer no_grad, which only keeps the other parameters out of a graph.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return vmap(grad(output), (None, 0, 0))(weights, network.prepare(inputs), cotangents)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    @plain_run()
    def forward(self, inputs: Inputs) -> Tensor:
        return logits_of(self.model, inputs)
