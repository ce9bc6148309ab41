"""The arithmetic of a training's passes: alone, in a stack and in the pure step alike."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn

from tdahub._randomness import generator
from tdahub.store.tensors import hash_tensors
from tdahub.training.devices import device_name, repeatable
from tdahub.training.products import fast_products, has_bfloat16


class Precision:
    """Runs `model` in float32, or with its products in `bfloat16`. Its weights stay as they are.

    The `idle` modules seldom run.

    Attributes
    ----------
    products
        The context for all passes, forward and backward.
    """

    def __init__(self, model: nn.Module, bfloat16: bool, idle: Sequence[nn.Module] = ()) -> None:
        self._bfloat16, self._device = bfloat16, next(model.parameters()).device
        is_native = bfloat16 and has_bfloat16()  # Then no product is left to route.
        self.products = nullcontext() if is_native else fast_products(model, bfloat16=bfloat16)
        # Autocast would convert a frozen matrix again in every pass.
        layers: set[Any] = {*model.modules()} - {*nn.ModuleList(idle).modules()}
        self._narrowed = {
            layer: nn.Parameter(layer.weight.bfloat16(), requires_grad=False)
            for layer in layers
            if bfloat16 and _is_frozen_linear(layer)
        }

    @contextmanager
    def forward(self) -> Iterator[None]:
        """The context for a forward pass. Losses are taken outside it, of `widened` outputs."""
        with ExitStack() as restore:
            if self._bfloat16:
                cast = torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False)
                restore.enter_context(cast)
            for layer, narrowed in self._narrowed.items():
                restore.callback(setattr, layer, "weight", layer.weight)
                layer.weight = narrowed
            yield


def _is_frozen_linear(layer: nn.Module) -> bool:
    is_linear = isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"  # GPT-2's
    weight = dict(layer.named_parameters(recurse=False)).get("weight") if is_linear else None
    return weight is not None and not weight.requires_grad and weight.dtype == torch.float32


@cache
def processor(device: torch.device, bfloat16: bool = False) -> str:
    """Name the kind of processor by how it rounds, since a fixed run amplifies just that."""
    samples = {}
    for side in (96, 512):  # Only the products of a large model are routed.
        values = torch.randn(side, side, generator=generator(0, "processor")).to(device) / side
        precision = Precision(nn.ParameterList([values]), bfloat16)
        with repeatable(device), precision.products, precision.forward():
            samples[str(side)] = nn.functional.gelu(side * values @ values.T).softmax(1) @ values
    return f"{device_name(device)} {hash_tensors(samples)[:8]}"
