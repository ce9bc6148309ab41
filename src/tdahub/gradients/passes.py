"""One forward pass, and the per-row gradients of any function of its logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tdahub.data.batches import Inputs
from tdahub.gradients.factors import Factors, Matrices, Term, add, dense
from tdahub.gradients.network import Network
from tdahub.gradients.rules import RULES, Arguments, Padded, Rule, head_bias, head_weight

Layer = tuple[str, ...]  # one parameter's name, or a weight's and then its bias's
Exact = Callable[[Mapping[str, Tensor], Inputs, Tensor], dict[str, Tensor]]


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

    def __init__(self, parameters: Mapping[str, Tensor], network: Network, inputs: Inputs) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._outputs, self._copies = network.outputs(inputs), network.embedding_copies(inputs)
        self._head = network.head
        self.uses: list[Use] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(func)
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
        # A factor that is a view of the input itself would keep the whole graph alive.
        arguments["input"] = arguments["input"].detach()
        self.uses.append(Use(rule, arguments, get_gradient_edge(output), roles, output.nbytes))
        return output

    def _suited(self, func: Callable[..., Any], rule: Rule, arguments: Arguments) -> Rule | None:
        """Return the rule for this call, if it has one."""
        inputs, outputs = arguments["input"], self._outputs
        if func is F.embedding and inputs.ndim == 2 and len(inputs) == 1:
            # One row of positions serves the batch. A copy each gives each its own gradient.
            inputs = arguments["input"] = inputs.expand(self._copies, -1)
        is_head = func is F.linear and arguments["weight"] is self._head
        if is_head and inputs.shape[:-1] == (1, sum(outputs)):
            return replace(
                rule, weight=partial(head_weight, outputs), own_bias=partial(head_bias, outputs)
            )
        by_row = inputs.ndim > 0 and inputs.numel() > 0 and len(inputs) % len(outputs) == 0
        return rule if by_row and rule.applies(arguments) else None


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
        ruled: Sequence[str],
        exact: Exact,
        temperature: float = 1.0,
    ) -> None:
        self.network, self.inputs, self._exact = network, inputs, exact
        with Tape({name: network.parameters[name] for name in ruled}, network, inputs) as tape:
            self._output = network.logits(inputs)
        logits = self._output.detach()
        self.logits = logits if temperature == 1 else logits / temperature
        self.uses = tape.uses

    def reaches_parameters(self) -> bool:
        """Whether the logits depend on any of the parameters, as far as autograd can tell."""
        wanted = {use.output.node for use in self.uses}
        wanted |= {get_gradient_edge(p).node for p in self.network.parameters.values()}
        seen: set[Any] = {None}
        nodes: set[Any] = {self._output.grad_fn} - seen
        while nodes and not nodes & wanted:
            seen |= nodes
            nodes = {earlier for node in nodes for earlier, _ in node.next_functions} - seen
        return bool(nodes)

    @torch.inference_mode(False)
    def backward(self, cotangents: Tensor, *, last: bool = False) -> "BackwardPass":
        """Differentiate each row's ``cotangents · logits``. The `last` frees the graph."""
        cotangents = cotangents.clone() if cotangents.is_inference() else cotangents
        parameters = self.network.parameters
        targets = [*(use.output for use in self.uses), *parameters.values()]
        grads: Sequence[Tensor | None] = [None] * len(targets)
        with self.network.running(), torch.enable_grad():
            if self._output.requires_grad:
                grads = torch.autograd.grad(
                    self._output, targets, cotangents, retain_graph=not last, allow_unused=True
                )
            # What autograd still reaches has a use that no rule covers.
            others = zip(parameters, grads[len(self.uses) :], strict=True)
            loose = {name: parameters[name] for name, grad in others if grad is not None}
            exact = self._exact(loose, self.inputs, cotangents) if loose else {}
        reached = {use: g for use, g in zip(self.uses, grads, strict=False) if g is not None}
        return BackwardPass(self.network, self.inputs, reached, exact)


class BackwardPass:
    """The output gradient of each use that was `reached`, and the `exact` gradients of the rest."""

    def __init__(
        self,
        network: Network,
        inputs: Inputs,
        reached: Mapping[Use, Tensor],
        exact: Mapping[str, Tensor],
    ) -> None:
        self._network, self._inputs, self._grads, self._exact = network, inputs, reached, exact
        self._size = len(network.outputs(inputs))
        self._uses: dict[str, list[Use]] = {name: [] for name in network.parameters}
        for use in reached:
            for name in use.roles.keys() - exact.keys():
                self._uses[name].append(use)

    @torch.inference_mode(False)
    @torch.no_grad()
    def gradients(self, layers: Sequence[Layer], *, factored: bool = False) -> dict[str, Matrices]:
        """Return each layer's matrices, under the name of its first parameter.

        With `factored`, a layer that has factors gives them even where its matrices are smaller,
        and at every position that is not padding.
        """
        with self._network.running():
            uses = [u for x in layers for u in self._uses[x[0]] if u.roles[x[0]] == "weight"]
            weights = self._packed({use: self._weight(use, factored) for use in uses}, factored)
            return {layer[0]: self._layer(layer, weights) for layer in layers}

    def _weight(self, use: Use, factored: bool) -> Matrices | Padded:
        widened = self._network.widened
        arguments = {
            name: widened(x) if isinstance(x, Tensor) and name not in ("weight", "bias") else x
            for name, x in use.arguments.items()
        }
        found = use.rule.weight(arguments, widened(self._grads[use]), self._size, factored)
        if isinstance(found, Padded) and not factored and found.left.ndim == 3:
            _, positions, width = found.right.shape
            if not self._network.keeps_factors(positions, found.height, width):
                return found.left.mT @ found.right
        return found

    def _packed(self, found: dict[Use, Matrices | Padded], every: bool) -> dict[Use, Matrices]:
        """Put the positions that count end to end. The host waits for the device only once."""
        padded = {use: x for use, x in found.items() if isinstance(x, Padded)}
        grads = [x.right if x.transposed else x.left for x in padded.values()]
        masks = self._network.counted_positions(self._inputs, grads, every)
        packed: dict[Use, Any] = found
        for (use, (left, right, height, transposed)), mask in zip(
            padded.items(), masks, strict=True
        ):
            counts = (right.shape[1],) * self._size
            left, right = left.flatten(0, 1), right.flatten(0, 1)
            # The others have no gradient, so a few of them do less harm than a copy would.
            if mask is not None and mask.double().mean() < (1 if every else 0.9):
                places = mask.flatten().nonzero()[:, 0].to(right.device, non_blocking=True)
                left, right = left.index_select(0, places), right.index_select(0, places)
                counts = tuple(mask.sum(1).tolist())
            packed[use] = Factors((Term(left, right, counts),), height, transposed)
        return packed

    def _layer(self, layer: Layer, weights: Mapping[Use, Matrices]) -> Matrices:
        weight = self._parameter(layer[0], weights)
        if len(layer) == 1:
            return weight
        if isinstance(weight, Factors) and self._uses[layer[0]] == self._uses[layer[1]]:
            # The bias is the weight of one more input, which is always 1.
            return weight.mapped(lambda left: left, lambda right: F.pad(right, (0, 1), value=1))
        return torch.cat([dense(weight), dense(self._parameter(layer[1], weights))], 2)

    def _parameter(self, name: str, weights: Mapping[Use, Matrices]) -> Matrices:
        network = self._network
        shape = (self._size, *matrix_shape(network.parameters[name]))
        if name in self._exact:
            return network.widened(self._exact[name]).reshape(shape)
        terms = [
            weights[use]
            if use.roles[name] == "weight"
            else use.rule.bias(use.arguments, network.widened(self._grads[use]), self._size)
            for use in self._uses[name]
        ]
        return add(terms) if terms else network.zeros(*shape)


def matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """Return ``(O, I)``: a vector is one column."""
    height = len(parameter) if parameter.ndim else 1
    return height, parameter.numel() // height
