"""Which parameters have rules, how they make layers, and passes through the model under them."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.func import functional_call, grad, vmap

from tdahub._progress import notice
from tdahub._randomness import generator
from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.gradients.budget import Budget
from tdahub.gradients.factors import Factors, Matrices, rank_one
from tdahub.gradients.network import Network, require_finite, rows_of
from tdahub.gradients.passes import ForwardPass, Layer, matrix_shape
from tdahub.gradients.plain_run import plain_run
from tdahub.gradients.plan import Plan
from tdahub.models.calling import logits_of
from tdahub.training.devices import attempt


class Engine:
    """Differentiates `network` in its parameters.

    The rules assume that a layer's input has the rows along its first axis, which no shape can
    prove. So each parameter's rule is first compared with autograd on a few training rows, and one
    that fails, or cannot be compared, is left to autograd.

    Attributes
    ----------
    layers, shapes : dict
        The parameters and the ``(O, I)`` of each layer, under the name of its first parameter.
    factored, rank_one, dense : set of str
        The layers that have a vector on each side, those that have just one pair for each row, and
        those whose gradients are kept as whole matrices.
    """

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(
        self, network: Network, temperature: float, batch_size: int, budget: Budget
    ) -> None:
        self.network, self.temperature = network, temperature
        self._ruled, self._traceable = list(network.parameters), set[str]()
        with network.running():
            run = self._trial()
            noise = torch.randn(run.logits.shape, generator=generator(0, "rules")).to(run.logits)
            backward = run.backward(noise)
            singly = backward.gradients([(name,) for name in network.parameters])
            if self._choose_rules(run, noise, singly):
                run = ForwardPass(network, network.sample, self._ruled, self._exact)
                backward = run.backward(noise)
        self.layers = {layer[0]: layer for layer in self._pair_biases(run)}
        usual = backward.gradients(list(self.layers.values()))
        self.shapes = {name: (x.shape[1], x.shape[2]) for name, x in usual.items()}
        self.dense = {name for name, x in usual.items() if isinstance(x, Tensor)}
        self.rank_one = {name for name, x in usual.items() if rank_one(x) and not network.by_token}
        self.factored = {
            name
            for name, x in backward.gradients(list(self.layers.values()), factored=True).items()
            if isinstance(x, Factors) and not any(term.one_hot for term in x.terms)
        }
        self.plan = Plan(network, budget, batch_size, usual, run.uses, self._saved_bytes)

    def forward(self, inputs: Inputs) -> ForwardPass:
        run = ForwardPass(self.network, inputs, self._ruled, self._exact, self.temperature)
        require_finite(run.logits)
        return run

    def _exact(
        self, parameters: Mapping[str, Tensor], inputs: Inputs, cotangents: Tensor
    ) -> dict[str, Tensor]:
        route = vectorised if parameters.keys() <= self._traceable else one_by_one
        return route(self.network, parameters, inputs, cotangents)

    def _trial(self) -> ForwardPass:
        """Return the sample's pass, with every rule and nothing else."""
        network = self.network
        make = partial(ForwardPass, network, network.sample, self._ruled, lambda *_: {})
        run = None
        with attempt(RuntimeError):
            run = make()
        if run is None:
            network.copies_embeddings = False  # prompt tuning makes the copies itself
            run = make()
        if not run.reaches_parameters():
            raise ExplainerError(
                "The model's output has no gradient in the chosen parameters. Name layers that it "
                "uses, and check that its forward does not detach or run under no_grad."
            )
        return run

    def _choose_rules(self, run: ForwardPass, noise: Tensor, found: dict[str, Matrices]) -> bool:
        """Keep the rules that are right, and say whether any parameter is left to autograd."""
        network, right = self.network, self._judge(noise)
        verdicts = {name: right(name, matrices) for name, matrices in found.items()}
        proven = {name for name in verdicts if verdicts[name]}
        uses = {name: [use.roles for use in run.uses if name in use.roles] for name in found}
        # A bias like that of attention's keys has no gradient to compare, only rounding error.
        self._ruled = [
            name
            for name, own in uses.items()
            if name in proven or (own and all(x[name] == "bias" and x.keys() & proven for x in own))
        ]
        rest = {name: p for name, p in network.parameters.items() if name not in self._ruled}
        if failed := [name for name in rest if uses[name] and verdicts[name] is not None]:
            notice(
                f"{failed[0]} is used in a way that has no fast gradient ({len(failed):,} such "
                "parameters in all). Autograd takes over, and EK-FAC's curvature is diagonal there."
            )
        if rest and network.has_equal_rows:
            with attempt(RuntimeError, NotImplementedError, ValueError):
                traced = vectorised(network, rest, network.sample, noise)
                self._traceable = {
                    name for name, x in traced.items() if right(name, x.reshape(found[name].shape))
                }
        return bool(rest)

    def _judge(self, cotangents: Tensor) -> Callable[[str, Matrices], bool | None]:
        """Return a test of whether a parameter's gradients are autograd's; None if it has none.

        It compares one mixture of the sample's gradients, each matrix times a random vector. That
        takes one backward pass, and never holds the whole of even one gradient.
        """
        network, random = self.network, generator(0, "probes")
        # Powers of two change no rounding, which matters in bfloat16.
        mixture = (-2.0) ** torch.arange(len(network.sample_targets))
        shares = mixture.repeat_interleave(torch.tensor(network.outputs(network.sample)))
        probes = {
            name: torch.randn(matrix_shape(parameter)[1], generator=random).to(cotangents)
            for name, parameter in network.parameters.items()
        }
        truth: dict[str, Tensor] = {}

        def record(name: str, parameter: Any) -> None:
            matrix = network.widened(parameter.grad.to_dense()).reshape(matrix_shape(parameter))
            truth[name], parameter.grad = matrix @ probes[name], None

        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(record, name))
            for name, parameter in network.parameters.items()
        ]
        network.model.zero_grad()
        self._weighed_pass().backward(
            cotangents * shares.to(cotangents)[:, None], inputs=list(network.parameters.values())
        )
        for hook in hooks:
            hook.remove()

        def right(name: str, found: Matrices) -> bool | None:
            if name not in truth or not truth[name].any():
                return None
            return network.agree(_mixed(found, mixture.to(cotangents), probes[name]), truth[name])

        return right

    def _weighed_pass(self) -> Tensor:
        """Return the sample's logits, and note how much autograd keeps beside weights."""
        shapes = {tuple(sorted(weight.shape)) for weight in self.network.model.parameters()}
        saved = {}

        def note(tensor: Tensor) -> Tensor:
            if not tensor.is_sparse and tuple(sorted(tensor.shape)) not in shapes:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with saved_tensors_hooks(note, lambda tensor: tensor):
            logits = self.network.logits(self.network.sample)
        self._saved_bytes = sum(saved.values())
        return logits

    def _pair_biases(self, run: ForwardPass) -> list[Layer]:
        """Make one layer of each weight matrix and the bias that is always added with it."""
        parameters = self.network.parameters
        company = {
            name: {tuple(use.roles) for use in run.uses if name in use.roles} for name in parameters
        }
        pairs = {
            names[0]: names
            for names in (tuple(use.roles) for use in run.uses if not use.rule.transposed)
            if len(names) == 2
            and company[names[0]] == company[names[1]] == {names}
            and parameters[names[0]].ndim > parameters[names[1]].ndim == 1
        }
        biases = {bias for _, bias in pairs.values()}
        return [pairs.get(name, (name,)) for name in parameters if name not in biases]


def _mixed(matrices: Matrices, mixture: Tensor, probe: Tensor) -> Tensor:
    """Return ``Σ mixture[b] matrices[b] probe``, ``[O]``."""
    if isinstance(matrices, Tensor):
        return mixture @ (matrices.to(probe) @ probe)
    total = probe.new_zeros(matrices.height)
    for term in matrices.terms:
        scales = mixture[term.owners] * (term.right @ probe)
        if term.one_hot:
            total.index_add_(0, term.left, scales)
        else:
            total += scales @ term.left
    return total


def one_by_one(
    network: Network, parameters: Mapping[str, Tensor], inputs: Inputs, cotangents: Tensor
) -> dict[str, Tensor]:
    """Return ``[B, *shape]`` for each parameter: the gradients of ``cotangents · logits``."""
    outputs = network.outputs(inputs)
    found = {name: p.new_zeros(len(outputs), *p.shape) for name, p in parameters.items()}
    for row, cotangent in enumerate(cotangents.split(list(outputs))):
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
        with network.autocast():
            logits = functional_call(model, weights, (rows_of(example, None),))
        return network.widened(logits).flatten().dot(cotangent)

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
