"""For each kind of layer: its weight's per-example gradient, from its input and output gradient.

The rules are for torch's functions, not its modules, so they also cover subclasses, and weights
that are used without calling their module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from tdahub.gradients.factors import Factors, Matrices, Term, worth_factoring

Arguments = dict[str, Any]


class Padded(NamedTuple):
    """Factors as a layer sees them, before the positions that do not count are dropped."""

    left: Tensor  # [B, T, O]; for an embedding, the [B, T] ids of one-hot rows
    right: Tensor  # [B, T, I]
    height: int  # O
    transposed: bool  # as in `Factors`


@dataclass(frozen=True)
class Rule:
    """How to differentiate one function. An example may fill several rows of its input."""

    names: tuple[str, ...]  # of the function's positional arguments
    # (arguments, output gradient, B, whether to give factors even where they cost more)
    weight: Callable[[Arguments, Tensor, int, bool], Matrices | Padded]
    channels_first: bool = False
    applies: Callable[[Arguments], bool] = lambda arguments: True
    transposed: bool = False  # the weight is [I, O], so the bias is no further column of it
    own_bias: Callable[[Tensor], Tensor] | None = None  # from the output gradient

    def bias(self, arguments: Arguments, grad: Tensor, size: int) -> Tensor:
        if self.own_bias is not None:
            return self.own_bias(grad)
        return _sum_positions(grad, size, arguments["bias"], self.channels_first)


def _sum_positions(values: Tensor, size: int, like: Tensor, channels_first: bool) -> Tensor:
    """Sum over all that the parameter `like` was broadcast along, giving ``[B, O, I]``."""
    if channels_first and values.ndim > 2:
        values = values.sum(tuple(range(2, values.ndim)))
    return values.reshape(size, -1, like.numel()).sum(1).view(size, len(like), -1)


def _linear(arguments: Arguments, grad: Tensor, size: int, factored: bool) -> Padded:
    height, width = arguments["weight"].shape
    inputs = arguments["input"].reshape(size, -1, width)
    return Padded(grad.reshape(size, -1, height), inputs, height, False)


def _transposed_linear(arguments: Arguments, grad: Tensor, size: int, factored: bool) -> Padded:
    height, width = arguments["weight"].shape
    inputs = arguments["input"].reshape(size, -1, height)
    return Padded(inputs, grad.reshape(size, -1, width), height, True)


def head_weight(answers: tuple[int, ...], arguments: Arguments, grad: Tensor, *_: Any) -> Factors:
    """A language model's head runs on one row, of all the `answers`' tokens."""
    return Factors((Term(grad[0], arguments["input"][0], answers),), grad.shape[2])


def head_bias(answers: tuple[int, ...], grad: Tensor) -> Tensor:
    return torch.stack([part.sum(0) for part in grad[0].split(answers)])[..., None]


def _embedding(arguments: Arguments, grad: Tensor, size: int, factored: bool) -> Padded:
    height, width = arguments["weight"].shape
    ids, grad = arguments["input"].reshape(size, -1).long(), grad.reshape(size, -1, width)
    if arguments.get("padding_idx") is not None:
        grad = grad * (ids != arguments["padding_idx"] % height)[..., None]
    return Padded(ids, grad, height, True)


def _convolution(arguments: Arguments, grad: Tensor, size: int, factored: bool) -> Tensor | Padded:
    inputs, weight = arguments["input"], arguments["weight"]
    stride, dilation = arguments.get("stride", 1), arguments.get("dilation", 1)
    padding, groups = arguments.get("padding", 0), arguments.get("groups", 1)
    one_dimensional = weight.ndim == 3
    if one_dimensional:
        inputs, weight, grad = inputs[:, :, None], weight[:, :, None], grad[:, :, None]

    def pair(value: Any, neutral: int) -> tuple[int, int]:
        values = [value] if isinstance(value, int) else list(value)
        return (neutral if one_dimensional else values[0], values[-1])

    stride, dilation, kernel = pair(stride, 1), pair(dilation, 1), weight.shape[2:]
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(p, p) for p in pair(0 if padding == "valid" else padding, 0)]
    if any(map(any, margins)):
        inputs = F.pad(inputs, (*margins[1], *margins[0]))

    rows, height, width = len(inputs), len(weight), weight[0].numel()
    positions = grad.numel() // (size * height)
    if groups == 1 and (factored or worth_factoring(positions, height, width)):
        windows = inputs.unfold(2, spans[0], stride[0]).unfold(3, spans[1], stride[1])
        patches = windows[..., :: dilation[0], :: dilation[1]].permute(0, 2, 3, 1, 4, 5)
        grad = grad.permute(0, 2, 3, 1).reshape(size, -1, height)
        return Padded(grad, patches.reshape(size, -1, width), height, False)
    # With every row as a group of its own, one convolution gives all their weight gradients.
    matrices = conv2d_weight(
        inputs.reshape(1, -1, *inputs.shape[2:]),
        (rows * height, *weight.shape[1:]),
        grad.reshape(1, -1, *grad.shape[2:]),
        stride=stride,
        dilation=dilation,
        groups=rows * groups,
    ).reshape(size, -1, height, width)
    return matrices[:, 0] if rows == size else matrices.sum(1)


def _scale(
    function: Callable[..., Tensor],
    channels_first: bool,
    arguments: Arguments,
    grad: Tensor,
    size: int,
    factored: bool,
) -> Tensor:
    bare = {key: value for key, value in arguments.items() if key not in ("weight", "bias")}
    return _sum_positions(grad * function(**bare), size, arguments["weight"], channels_first)


def _normalisation(function: Callable[..., Tensor], names: str, channels_first: bool) -> Rule:
    return Rule(tuple(names.split()), partial(_scale, function, channels_first), channels_first)


_CONVOLUTION = Rule(
    ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    _convolution,
    channels_first=True,
    applies=lambda a: a["input"].ndim == a["weight"].ndim,
)
_STATISTICS = "input running_mean running_var weight bias"

RULES: dict[Callable[..., Tensor], Rule] = {
    F.linear: Rule(("input", "weight", "bias"), _linear, applies=lambda a: a["weight"].ndim == 2),
    F.conv1d: _CONVOLUTION,
    F.conv2d: _CONVOLUTION,
    F.embedding: Rule(
        ("input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"),
        _embedding,
        applies=lambda a: not a.get("scale_grad_by_freq"),
    ),
    F.layer_norm: _normalisation(F.layer_norm, "input normalized_shape weight bias eps", False),
    F.rms_norm: _normalisation(F.rms_norm, "input normalized_shape weight eps", False),
    F.group_norm: _normalisation(F.group_norm, "input num_groups weight bias eps", True),
    F.batch_norm: _normalisation(F.batch_norm, f"{_STATISTICS} training momentum eps", True),
    F.instance_norm: _normalisation(
        F.instance_norm, f"{_STATISTICS} use_input_stats momentum eps", True
    ),
    # Layers that transformers writes out itself: GPT-2's Conv1D, and the scale of Llama's RMSNorm.
    torch.addmm: Rule(
        ("bias", "input", "weight"),
        _transposed_linear,
        applies=lambda a: len(a) == 3 and a["bias"].shape == a["weight"].shape[1:],
        transposed=True,
    ),
    Tensor.mul: Rule(
        ("weight", "input"),
        partial(_scale, lambda input: input, False),
        applies=lambda a: a["input"].ndim > 1 and a["weight"].shape == a["input"].shape[-1:],
    ),
}
