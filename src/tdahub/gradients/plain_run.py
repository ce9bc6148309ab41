"""Running a model without the devices that save time or memory in training.

Autocast would round gradients to three digits, and compiled code and reentrant checkpoints hide
their layers from hooks and from `torch.autograd.grad`. None changes what the model computes.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointFunction

from tdahub.errors import ExplainerError
from tdahub.training.devices import cuda_float32

_DEVICES = ("cpu", "cuda", "mps", "xpu")
# Fused attention rounds its logits otherwise in the backward pass. Up to GPT-2's 240 that changes
# a gradient by a millionth, and at Pythia's 75,000 by most of its length.
_LARGE_LOGIT = 1000


@contextmanager
def plain_run() -> Iterator[None]:
    """Run compiled code as it was written, and checkpointed code once."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if "apply" not in vars(CheckpointFunction):
            CheckpointFunction.apply = lambda function, _, *args: function(*args)  # type: ignore[method-assign]
            stack.callback(delattr, CheckpointFunction, "apply")
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Suspend the caller's autocast, and the TF32 that cuDNN's convolutions have by default."""
    with ExitStack() as stack:
        if torch.cuda.is_available():
            stack.enter_context(cuda_float32())
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def twice_differentiable(owner: str, remedy: str) -> Iterator[None]:
    """Let `owner` take second derivatives, or say why it cannot."""
    try:
        # The fused kernels of attention have no second derivative.
        with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("not implemented", "differentiate twice")):
            raise
        raise ExplainerError(
            f"{owner} differentiates the model's backward pass, but {error} {remedy}"
        ) from error


class Watch(TorchFunctionMode):
    """Notes which `foreign` tensors a model uses, and whether its attention may have large logits.

    It also ends the model's autocast, if that is to be `exact`.
    """

    def __init__(self, foreign: Mapping[int, str] | None = None, exact: bool = True) -> None:
        super().__init__()
        self._foreign, self._devices = foreign, _DEVICES if exact else ()
        self.used: list[str] = []
        self.autocasts = self.has_large_logits = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for device in filter(torch.is_autocast_enabled, self._devices):
            self.autocasts = True
            torch.set_autocast_enabled(device, False)  # until the model leaves its block
        if self._foreign:
            self.used += filter(None, map(self._foreign.get, map(id, tree_leaves((args, kwargs)))))
            if func is nn.functional.scaled_dot_product_attention:
                self.has_large_logits |= _logit_bound(*args, **(kwargs or {})) > _LARGE_LOGIT
            # No mode sees inside this one, so its logits may be of any size.
            self.has_large_logits |= func is nn.functional.multi_head_attention_forward
        return func(*args, **(kwargs or {}))


def _logit_bound(
    query: Tensor, key: Tensor, *_: Any, scale: float | None = None, **__: Any
) -> float:
    lengths = query.norm(dim=-1).max() * key.norm(dim=-1).max()
    return float(lengths) * (scale or query.shape[-1] ** -0.5)


def end_autocast(model: nn.Module) -> None:
    """Make `model` ignore its own autocast, whoever calls it."""
    model.forward = update_wrapper(partial(_within, Watch, model.forward), model.forward)


def end_fused_attention(model: nn.Module) -> None:
    """Make `model` use plain attention, whoever calls it."""
    plain = partial(sdpa_kernel, SDPBackend.MATH)
    model.forward = update_wrapper(partial(_within, plain, model.forward), model.forward)


def _within(context: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return forward(*args, **kwargs)
