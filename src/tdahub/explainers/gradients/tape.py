"""A record of the layers that one forward pass applies its parameters in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from tdahub.explainers.gradients.rules import RULES, Arguments, Rule


@dataclass(frozen=True, eq=False)
class Use:
    """One call of a function that has a rule."""

    rule: Rule
    arguments: Arguments
    output: GradientEdge  # still the layer's own output after an in-place activation
    roles: Mapping[str, str]  # parameter name -> "weight" or "bias"
    output_bytes: int


class Tape(TorchFunctionMode):
    """Records each use of `parameters` that has a rule, and hides that use from autograd.

    So a parameter that autograd can still reach was used in some other way, and cannot be missed.
    """

    rules = RULES

    def __init__(self, parameters: Mapping[str, Tensor], size: int) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._size = size
        self.uses: list[Use] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        rule = self.rules.get(func)
        if rule is None or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        arguments = {**dict(zip(rule.names, args, strict=False)), **kwargs}
        watched = [role for role in ("weight", "bias") if id(arguments.get(role)) in self._names]
        tensors = watched and isinstance(arguments.get("input"), Tensor)
        rule = self._suited(func, rule, arguments) if tensors else None
        if rule is None:
            return func(*args, **kwargs)
        roles = {self._names[id(arguments[role])]: role for role in watched}
        for role in watched:
            arguments[role] = arguments[role].detach().requires_grad_()
        positional = [arguments[name] for name in rule.names[: len(args)]]
        output = func(*positional, **{name: arguments[name] for name in kwargs})
        # Changing a view in place reroutes its history around the edge that is taken here.
        if output._base is not None:
            output = output.clone()
        self.uses.append(Use(rule, arguments, get_gradient_edge(output), roles, output.nbytes))
        return output

    def _suited(self, func: Callable[..., Any], rule: Rule, arguments: Arguments) -> Rule | None:
        """Return the rule for this call, if it has one."""
        inputs = arguments["input"]
        by_example = inputs.ndim > 0 and inputs.numel() > 0 and len(inputs) % self._size == 0
        return rule if by_example and rule.applies(arguments) else None
