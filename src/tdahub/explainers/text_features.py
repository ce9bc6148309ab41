"""The activations of a text model's layers, as one vector a text."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.text.padding import IGNORE
from tdahub.explainers.network import require_called, require_finite
from tdahub.explainers.plain_run import plain_run
from tdahub.explainers.text_rows import Form, Text, real_tokens
from tdahub.models.calling import logits_of
from tdahub.models.generation import with_decoder_inputs


class _Enough(Exception):
    """Ends a forward pass early."""


@torch.no_grad()
def text_features(
    model: nn.Module, inputs: Text, form: Form, modules: Sequence[nn.Module], entering: bool
) -> tuple[Tensor, Tensor]:
    """Return ``[B, D]``, each a mean over the row's tokens, and a classifier's logits.

    What enters the head is taken only at the positions whose logits count.
    """
    seen: dict[nn.Module, Tensor] = {}
    size, logits = len(inputs["input_ids"]), torch.empty(0)
    real = real_tokens(inputs).flatten(0, -2)
    masks = dict.fromkeys(modules, real)
    called: Any = inputs
    if form is not Form.ROW:
        labels = inputs.pop("labels")
        counted = labels[:, 1:] != IGNORE
        if form is Form.ANSWERS:
            counted = nn.functional.pad(counted, (0, 1))
        if entering:
            masks = dict.fromkeys(modules, counted)
        elif form is Form.DECODED:
            encoder = {m for n, m in model.named_modules() if "encoder" in n.split(".")}
            masks |= dict.fromkeys(set(modules) - encoder, counted)
        if form is Form.DECODED:
            called = with_decoder_inputs(model, inputs, labels)

    def record(module: nn.Module, args: Any, output: Any = None) -> None:
        value = args if entering else output
        value = value if isinstance(value, Tensor) else value[0]
        # Prompt tuning puts tokens of its own first.
        seen[module] = (value[:, -masks[module].shape[1] :] if value.ndim == 3 else value).clone()
        if form is not Form.ROW and len(seen) == len(masks):
            raise _Enough

    with ExitStack() as hooks, plain_run(), suppress(_Enough):
        for module in masks:
            hook = module.register_forward_pre_hook if entering else module.register_forward_hook
            hooks.enter_context(hook(record))
        logits = logits_of(model, called)
    require_called(model, seen, modules, len(real))
    if entering and form is Form.ROW and seen[head := modules[0]].ndim == 3:
        # A decoder's classifier runs on every token, and returns one token's logits.
        returned = torch.isclose(head(seen[head]), logits[:, None]).all(2) & real
        masks[head] = torch.where(returned.any(1, True), returned, real)
    features = torch.cat([_pooled(seen[module], masks[module]) for module in modules], 1)
    require_finite(features)
    return features.unflatten(0, (size, -1)).mean(1), logits  # over the choices, if there are any


def _pooled(values: Tensor, counted: Tensor) -> Tensor:
    if values.ndim < 3 or values.shape[:2] != counted.shape:
        return values[..., None].flatten(1)
    total = values.flatten(2).masked_fill(~counted[..., None], 0).sum(1)
    return total / counted.sum(1, keepdim=True).clamp_min(1)
