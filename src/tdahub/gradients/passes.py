"""One forward pass, and the per-example gradients of any function of its logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tdahub.data.batches import Inputs
from tdahub.gradients.blocks import Block, Blocks, add, compact, dense
from tdahub.gradients.network import Network, count_rows
from tdahub.gradients.rules import RULES, Arguments, Rule

Layer = tuple[str, ...]  # one parameter's name, or a weight's and then its bias's
Exact = Callable[[Mapping[str, Tensor], Inputs, Tensor, list[int]], dict[str, Tensor]]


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


class ForwardPass:
    """The pass of `inputs` through `network`. Rules serve the `ruled` parameters, `exact` the rest.

    Attributes
    ----------
    logits : Tensor
        ``[B, C]``, detached and divided by `temperature`. Gradients are of the undivided logits.
    """

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(
        self,
        network: Network,
        inputs: Inputs,
        parameters: Mapping[str, Tensor],
        ruled: Sequence[str],
        exact: Exact,
        temperature: float = 1.0,
    ) -> None:
        self._inputs, self._parameters, self._exact = inputs, parameters, exact
        self._network, self._size = network, count_rows(inputs)
        with self._tape({name: parameters[name] for name in ruled}) as tape:
            self._output = network.logits(inputs)
        logits = self._output.detach()
        self.logits = logits if temperature == 1 else logits / temperature
        self.uses, self.differentiable = tape.uses, self._output.requires_grad

    @property
    def outputs(self) -> list[int]:
        """How many rows of `logits` each example has."""
        return [1] * self._size

    def reaches_parameters(self) -> bool:
        """Whether the logits depend on any of the parameters, as far as autograd can tell."""
        wanted = {use.output.node for use in self.uses}
        wanted |= {get_gradient_edge(parameter).node for parameter in self._parameters.values()}
        seen: set[Any] = {None}
        nodes: set[Any] = {self._output.grad_fn} - seen
        while nodes and not nodes & wanted:
            seen |= nodes
            nodes = {earlier for node in nodes for earlier, _ in node.next_functions} - seen
        return bool(nodes)

    def _tape(self, parameters: Mapping[str, Tensor]) -> Tape:
        return Tape(parameters, self._size)

    def _sum(self, terms: Sequence[Block], factored: bool) -> Block:
        return add(terms)

    @torch.inference_mode(False)
    @torch.no_grad()
    def gradients(
        self, cotangents: Tensor, layers: Sequence[Layer], *, factored: bool = False
    ) -> Blocks:
        """Differentiate each example's ``cotangents · logits``.

        With `factored`, a layer that has factors gives them even where its matrices are smaller.
        """
        cotangents = cotangents.clone() if cotangents.is_inference() else cotangents
        targets = [*(use.output for use in self.uses), *self._parameters.values()]
        grads: Sequence[Tensor | None] = [None] * len(targets)
        if self.differentiable:
            grads = torch.autograd.grad(
                self._output, targets, cotangents, retain_graph=True, allow_unused=True
            )
        reached: dict[str, dict[Use, Tensor]] = {name: {} for name in self._parameters}
        for use, grad in zip(self.uses, grads, strict=False):
            if grad is not None:
                for name in use.roles:
                    reached[name][use] = grad
        # What autograd still reaches has a use that no rule covers.
        loose = {
            name: parameter
            for (name, parameter), g in zip(
                self._parameters.items(), grads[len(self.uses) :], strict=True
            )
            if g is not None
        }
        with torch.enable_grad():
            exact = self._exact(loose, self._inputs, cotangents, self.outputs) if loose else {}
        blocks = [
            self._layer(layer, [reached[name] for name in layer], exact, factored)
            for layer in layers
        ]
        return Blocks(blocks if factored else [compact(block) for block in blocks])

    def _layer(
        self, layer: Layer, uses: list[dict[Use, Tensor]], exact: dict[str, Tensor], factored: bool
    ) -> Block:
        weight = self._parameter(layer[0], uses[0], exact, factored)
        if len(layer) == 1:
            return weight
        together = uses[0].keys() == uses[1].keys() and layer[1] not in exact
        if not isinstance(weight, Tensor) and together:
            # The bias is the weight of one more input, which is always 1.
            return weight.mapped(lambda left: left, lambda right: F.pad(right, (0, 1), value=1))
        return torch.cat(
            [dense(weight), dense(self._parameter(layer[1], uses[1], exact, False))], 2
        )

    def _parameter(
        self, name: str, uses: Mapping[Use, Tensor], exact: dict[str, Tensor], factored: bool
    ) -> Block:
        parameter = self._parameters[name]
        shape = (self._size, *matrix_shape(parameter))
        if name in exact:
            return exact[name].reshape(shape)
        terms = [
            use.rule.weight(_detached(use), grad, self._size, factored)
            if use.roles[name] == "weight"
            else use.rule.bias(use.arguments, grad, self._size)
            for use, grad in uses.items()
        ]
        return self._sum(terms, factored) if terms else parameter.new_zeros(shape)


def matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """Return ``(O, I)``: a vector is one column."""
    height = len(parameter) if parameter.ndim else 1
    return height, parameter.numel() // height


def _detached(use: Use) -> dict[str, object]:
    # A factor that is a view of the input would keep the whole graph alive.
    return {**use.arguments, "input": use.arguments["input"].detach()}
