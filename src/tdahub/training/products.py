"""The quicker matrix product for this processor. It is never chosen by timing, so runs repeat.

On AMD processors with AVX-512, torch's float32 product runs at under half of oneDNN's speed. And
where a processor lacks bfloat16, torch's product in it is up to 80 times slower than in float32.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
# Routing costs some microseconds an operation, which only a model with a matrix this large repays.
_LEAST_WEIGHT = 2**17
_LEAST_SIDE = 64  # of a product that goes to oneDNN
_TILE = 1024  # the side of the pieces in which a weight is widened
_THREAD = threading.local()
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_WIDENED_WHOLE = {
    aten.bmm.default,
    aten.baddbmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    _ATTENTION,
}


def fast_products(model: nn.Module, *, bfloat16: bool = False) -> AbstractContextManager[Any]:
    """Return a context for running `model`, backward passes included."""
    is_routed = any(isinstance(mode, _Routing) for mode in _get_current_dispatch_mode_stack())
    if is_routed or not (bfloat16 or prefers_onednn()):
        return nullcontext()
    weights = [weight for weight in model.parameters() if weight.is_cpu]
    large = any(weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHT for weight in weights)
    gains = (large and prefers_onednn()) or (weights and bfloat16 and not has_bfloat16())
    return _Routing() if gains else nullcontext()


@cache
def prefers_onednn() -> bool:
    is_amd = "AMD" in _capabilities().get("cpu_name", "")
    has_onednn = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_amd and has_onednn and bool(_capabilities().get("avx512_f"))


@cache
def has_bfloat16() -> bool:
    return any(_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _capabilities() -> Mapping[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()  # An older torch does not tell.


class _Routing(TorchDispatchMode):
    """It sits below autograd and autocast, and so sees the products that they make too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (aten.mm.default, aten.addmm.default, aten.addmm_.default) and not kwargs:
            *start, a, b = args
            if multiply := _quicker(a, b):
                found = multiply(a, b, *start)
                return start[0].copy_(found) if func is aten.addmm_.default else found
        if func in _WIDENED_WHOLE and _is_slow_bfloat16(args[0]):
            wide_args, wide_kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs or {}))
            found = func(*wide_args, **wide_kwargs)
            if func is _ATTENTION:  # Its second result is float32 under any precision.
                return found[0].bfloat16(), found[1]
            return tree_map_only(Tensor, Tensor.bfloat16, found)
        return func(*args, **(kwargs or {}))


def _quicker(a: Tensor, b: Tensor) -> Callable[..., Tensor] | None:
    if not a.is_cpu or a.dtype != b.dtype or not a.layout == b.layout == torch.strided:
        return None
    if _is_slow_bfloat16(a):
        return _widened
    if a.dtype == torch.float32 and prefers_onednn() and min(*a.shape, *b.shape) >= _LEAST_SIDE:
        return _onednn
    return None


def _is_slow_bfloat16(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.bfloat16 and not has_bfloat16()


def _onednn(a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
    # It reads either order of axes, but no other strides.
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    found = torch.ops.mkldnn._linear_pointwise(a.contiguous(), weight, None, "none", [], "")
    return found if start is None else found.add_(start)


def _widened(a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
    """Return ``start + a @ b``, summed in float32 and rounded once, with no whole copy."""
    found = a.new_zeros(len(a), b.shape[1])
    if start is not None:
        found.copy_(start)
    for part, columns in zip(found.split(_TILE, 1), b.split(_TILE, 1), strict=True):
        total = part.float()
        for left, right in zip(a.split(_TILE, 1), columns.split(_TILE), strict=True):
            total.addmm_(left.float(), _in_buffer(right))
        part.copy_(total)
    return found


def _in_buffer(tile: Tensor) -> Tensor:
    """Widen `tile` in reused memory. Fresh pieces would fragment the heap by gigabytes."""
    if tile.stride(0) < tile.stride(1):
        return _in_buffer(tile.T).T
    if len(getattr(_THREAD, "buffer", ())) < tile.numel():
        with torch.inference_mode(False):
            _THREAD.buffer = tile.new_empty(_TILE**2, dtype=torch.float32)
    return _THREAD.buffer[: tile.numel()].view(tile.shape).copy_(tile)
