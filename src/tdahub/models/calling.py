"""Calling a model on a tensor or on a dict of inputs."""

import inspect
from collections.abc import Mapping

from torch import Tensor, nn

from tdahub.data.batches import Inputs


def logits_of(model: nn.Module, inputs: Inputs) -> Tensor:
    """Run `model`, and unwrap its output's ``logits``.

    A dict of inputs is passed by keyword, or whole to a model like ``forward(self, batch)``. One
    with numbers for names stands for a tuple.
    """
    if isinstance(inputs, Mapping) and all(str(key).isdecimal() for key in inputs):
        output = model(tuple(inputs[key] for key in sorted(inputs, key=int)))
    elif isinstance(inputs, Mapping) and _binds(model, inputs):
        output = model(**inputs)
    else:
        output = model(inputs)
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return getattr(output, "logits", output)


def _binds(model: nn.Module, inputs: Mapping[str, Tensor]) -> bool:
    """Say whether to pass `inputs` by keyword: unless one required parameter has no key."""
    required = [
        name
        for name, p in inspect.signature(getattr(model, "forward", model)).parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return len(required) != 1 or required[0] in inputs
