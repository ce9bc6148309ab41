"""The per-example gradients of a model's trainable parameters."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from tdahub._randomness import generator
from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.gradients.blocks import Block, Blocks, dense
from tdahub.gradients.budget import Budget, count, positive
from tdahub.gradients.derivatives import Derivatives, OutputGradient
from tdahub.gradients.network import (
    Layers,
    Network,
    agree,
    even_spans,
    require_finite,
    rows_of,
)
from tdahub.gradients.passes import ForwardPass, Layer, matrix_shape
from tdahub.gradients.plain_run import full_precision, plain_run
from tdahub.models.calling import logits_of

# On a CPU, a pass is quickest while the inputs of its layers stay in the cache.
_CPU_PASS_BYTES = 2**21
_MOST_ROWS = 1024
FEWER_LAYERS = "name fewer layers with layers="


class Engine:
    """Differentiates the network of `derivatives`, in the parameters of `layers` or else in all.

    The rules assume that a layer's input has the examples along its first axis, which no shape can
    prove. So each parameter's rule is first compared with autograd on a few training examples,
    and one that fails, or cannot be compared, is left to autograd.

    Attributes
    ----------
    shapes : list of (int, int)
        The ``(O, I)`` of each block of its gradients.
    row_bytes : int
        The size of one example's gradient.
    temperature : float
        Divides the logits wherever they become probabilities.
    """

    temperature = 1.0
    _pass = ForwardPass

    @full_precision()
    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(
        self, derivatives: Derivatives, layers: Layers, batch_size: int | None, budget: Budget
    ) -> None:
        self.derivatives = derivatives
        self.network = network = derivatives.network
        self.parameters = _select(network, layers)
        self._budget = budget
        self.n_parameters = sum(p.numel() for p in self.parameters.values())
        self.itemsize = network.dtype.itemsize
        run = self._check_rules(network.sample)
        self.layers = self._pair_biases(run)
        self.shapes = [
            (shapes[0][0], sum(width for _, width in shapes))
            for shapes in ([matrix_shape(self.parameters[n]) for n in x] for x in self.layers)
        ]
        self._measure(run, None if batch_size is None else count("batch_size", batch_size))

    def _measure(self, run: ForwardPass, batch_size: int | None) -> None:
        """Set `row_bytes` and `batch_size`, from the sample's pass."""
        size = len(run.logits)
        self.row_bytes = run.gradients(run.logits, self.layers).nbytes // size
        inputs = sum(use.arguments["input"].nbytes for use in run.uses) // size
        # Outputs, activations and their gradients come to several times the layers' inputs.
        self.batch_size = self.rows_within(1 / 8, 16 * inputs + 2 * self.row_bytes)
        if batch_size is not None:
            self.batch_size = min(self.batch_size, batch_size)
        elif self.network.device.type == "cpu":
            self.batch_size = min(self.batch_size, max(16, _CPU_PASS_BYTES // max(inputs, 1)))

    def set_temperature(self, temperature: float) -> None:
        self.temperature, objective = (
            positive("temperature", temperature),
            self.derivatives.objective,
        )
        if temperature != 1 and objective.labels != "classes" and not self.network.by_token:
            raise ExplainerError(
                f"temperature divides logits, and the objective {objective.name} has none. "
                "Leave it at 1."
            )

    def rows_within(self, share: float, row_bytes: int, most: int = _MOST_ROWS) -> int:
        """Return how many rows of this size to handle at once, in a share of the budget."""
        self._budget.require(row_bytes / share, "one example's gradient", FEWER_LAYERS)
        return min(most, int(share * self._budget.bytes // row_bytes))

    def training_batches(self, most: int) -> list[slice]:
        """Cut the network's rows into single passes, of `most` examples or fewer."""
        return even_spans(len(self.network.rows), min(most, self.batch_size))

    def training_chunks(self, extra: int) -> list[slice]:
        """Cut them into runs whose gradients, with `extra` bytes each, can be held at once."""
        size = self.rows_within(1 / 8, 2 * self.row_bytes + extra)
        return even_spans(len(self.network.rows), size)

    def query_blocks(
        self, inputs: Inputs, targets: Tensor, extra: int, spare: float
    ) -> list[slice]:
        """Cut the queries likewise. `spare` bytes of the budget's first half are unused."""
        # Joining the gradients of several batches holds them twice.
        size = self.rows_within(1 / 4, self.row_bytes + (extra or self.row_bytes))
        return even_spans(len(targets), size)

    def keep_frozen_outputs(self, room: float) -> int:
        """Ask that frozen lower layers run once for all passes, and return the bytes that takes."""
        return 0

    def training_rows(self) -> Any:
        """Return the network's rows, ready for a pass with its present weights."""
        return self.network.rows

    def forward(self, inputs: Inputs) -> ForwardPass:
        return self._pass(
            self.network, inputs, self.parameters, self._ruled, self._exact, self.temperature
        )

    def labelled(self, inputs: Inputs, targets: Tensor) -> tuple[Inputs, Tensor]:
        """Return one batch as the network takes it, and its targets as the derivatives do."""
        return inputs, targets

    def matrices(self, rows: Tensor) -> list[Tensor]:
        """Return views ``[..., O, I]`` of each layer's part of `rows`, ``[..., P]``."""
        parts = rows.split([height * width for height, width in self.shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def passes(self, inputs: Inputs, targets: Tensor) -> Iterator[tuple[ForwardPass, Tensor]]:
        """Yield each batch's forward pass and its targets."""
        targets = self.derivatives.targets(inputs, targets)
        for rows in even_spans(len(targets), self.batch_size):
            run = self.forward(rows_of(inputs, rows))
            require_finite(run.logits)
            yield run, targets[rows]

    @full_precision()
    def gradients(
        self, inputs: Inputs, targets: Tensor, slope: Callable[[Tensor, Tensor], OutputGradient]
    ) -> tuple[Blocks, Tensor]:
        """Return the gradients along the directions of a `slope`, and its lengths ``[B]``."""
        lengths = []

        def parts() -> Iterator[Blocks]:
            for run, wanted in self.passes(inputs, targets):
                direction, length = slope(run.logits, wanted)
                lengths.append(length)
                yield run.gradients(direction, self.layers)
                del run, direction  # before the next pass is made

        return Blocks.cat(parts()), torch.cat(lengths)

    def _exact(
        self,
        parameters: Mapping[str, Tensor],
        inputs: Inputs,
        cotangents: Tensor,
        outputs: list[int],
    ) -> dict[str, Tensor]:
        if parameters.keys() <= self._traceable:
            return vectorised(self.network, parameters, inputs, cotangents)
        return one_by_one(self.network, parameters, inputs, cotangents, outputs)

    def _check_rules(self, sample: Inputs) -> ForwardPass:
        """Choose which parameters get rules, and return a pass of `sample` under that choice."""
        parameters = self.parameters
        run = self._pass(self.network, sample, parameters, list(parameters), lambda *_: {})
        if not run.reaches_parameters():
            raise ExplainerError(
                "The model's output has no gradient in the chosen parameters. Name layers that it "
                "uses, and check that its forward does not detach or run under no_grad."
            )
        noise = torch.randn(run.logits.shape, generator=generator(0, "rules"), dtype=torch.float64)
        cotangents = noise.to(run.logits)
        right = self._judge(run, cotangents)
        # A parameter with any use that has no rule comes out wrong here, as it should.
        blocks = run.gradients(cotangents, [(name,) for name in parameters]).blocks
        proven = {n for n, block in zip(parameters, blocks, strict=True) if right(n, block)}

        def vouched_for(name: str) -> bool:
            # A bias like that of attention's keys has no gradient to compare, only rounding error.
            uses = [use.roles for use in run.uses if name in use.roles]
            return bool(uses) and all(use[name] == "bias" and use.keys() & proven for use in uses)

        self._ruled = [name for name in parameters if name in proven or vouched_for(name)]
        rest = {name: p for name, p in parameters.items() if name not in self._ruled}
        traced = self._traced(rest, cotangents) if rest else {}
        self._traceable = {name for name, found in traced.items() if right(name, found)}
        return self.forward(sample) if rest else run

    def _judge(self, run: ForwardPass, cotangents: Tensor) -> Callable[[str, Block], bool]:
        """Return a test of whether a parameter's gradients on the sample are autograd's."""
        network = self.network
        truth = one_by_one(network, self.parameters, network.sample, cotangents, run.outputs)
        return lambda name, found: (
            bool(truth[name].any()) and agree(dense(found).flatten(), truth[name].flatten())
        )

    def _traced(self, parameters: Mapping[str, Tensor], cotangents: Tensor) -> dict[str, Tensor]:
        try:
            return vectorised(self.network, parameters, self.network.sample, cotangents)
        except (RuntimeError, NotImplementedError, ValueError):
            return {}

    def _pair_biases(self, run: ForwardPass) -> list[Layer]:
        """Make one layer of each weight matrix and the bias that is always added with it."""
        company = {
            name: {tuple(use.roles) for use in run.uses if name in use.roles}
            for name in self.parameters
        }
        pairs = {
            names[0]: names
            for names in (tuple(use.roles) for use in run.uses if not use.rule.transposed)
            if len(names) == 2
            and company[names[0]] == company[names[1]] == {names}
            and self.parameters[names[0]].ndim > self.parameters[names[1]].ndim == 1
        }
        biases = {bias for _, bias in pairs.values()}
        return [pairs.get(name, (name,)) for name in self.parameters if name not in biases]


def _select(network: Network, layers: Layers) -> dict[str, Tensor]:
    """Return the parameters to differentiate, and freeze the others."""
    model = network.model
    modules = [model] if layers is None else network.modules(layers)
    chosen: set[Tensor] = set()
    for module in modules:
        trainable = {p for p in module.parameters() if p.requires_grad and p.numel()}
        if not trainable:
            name = next(name for name, other in model.named_modules() if other is module)
            raise ExplainerError(
                f"{f'The layer {name!r}' if name else 'The model'} has no trainable parameter to "
                "take gradients in. Unfreeze it with requires_grad_(), or name other layers. For "
                "an adapter, pass is_trainable=True to PeftModel.from_pretrained."
            )
        chosen |= trainable
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in chosen)
    return {name: p for name, p in model.named_parameters() if p in chosen}


def one_by_one(
    network: Network,
    parameters: Mapping[str, Tensor],
    inputs: Inputs,
    cotangents: Tensor,
    outputs: list[int],
) -> dict[str, Tensor]:
    """Return ``[B, *shape]`` for each parameter: the gradients of ``cotangents · logits``.

    `outputs` says how many rows of the logits each example has.
    """
    found = {name: p.new_zeros(len(outputs), *p.shape) for name, p in parameters.items()}
    for row, cotangent in enumerate(cotangents.split(outputs)):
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
        return functional_call(model, weights, (rows_of(example, None),)).flatten().dot(cotangent)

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
