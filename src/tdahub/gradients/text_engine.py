"""The per-example gradients of a model of text, which are kept token by token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from tdahub._randomness import generator
from tdahub.data.batches import Inputs
from tdahub.data.text.padding import IGNORE
from tdahub.gradients.blocks import Block, Outer, dense
from tdahub.gradients.engine import FEWER_LAYERS, Engine
from tdahub.gradients.network import agree, require_finite, rows_of
from tdahub.gradients.passes import ForwardPass, Tape, matrix_shape
from tdahub.gradients.rules import RULES, TRANSFORMER_RULES, Arguments, Rule
from tdahub.gradients.text_network import TextNetwork
from tdahub.gradients.text_rows import Form, real_tokens, sizes, spans
from tdahub.gradients.tokens import Term, Tokens


class TextPass(ForwardPass):
    """For generation and tagging, `logits` and cotangents are ``[A, V]``, of predicted tokens."""

    _inputs: Any
    _network: Any

    def _tape(self, parameters: Mapping[str, Tensor]) -> Tape:
        head = getattr(self._network.model, "get_output_embeddings", lambda: None)()
        texts = self._inputs["input_ids"].shape[:-1].numel() if self._network.broadcasts else 1
        return _TextTape(parameters, texts, getattr(head, "weight", None), self.outputs)

    @property
    def outputs(self) -> list[int]:
        labels = self._inputs.get("labels")
        return super().outputs if labels is None else (labels[:, 1:] != IGNORE).sum(1).tolist()

    def _sum(self, terms: Sequence[Block], factored: bool) -> Block:
        return super()._sum([self._packed(term, factored) for term in terms], factored)

    def _packed(self, block: Block, every_token: bool) -> Block:
        """Drop the padding and, unless `every_token`, the other positions without a gradient.

        In a model's last block, that is all but those whose logits count.
        """
        if not isinstance(block, Outer):
            return block
        left, right = block.left, block.right
        if (
            not (every_token or block.one_hot)
            and block.positions > 1
            and self._is_thin(block.height, right.shape[2])
        ):
            return dense(block)
        real = real_tokens(self._inputs).flatten(1).to(right.device)
        # Where the mask may be of other positions than this layer's, the gradient shows padding.
        unmasked = self._network.form is Form.DECODED or real.shape != right.shape[:2]
        kept = real.new_ones(right.shape[:2]) if unmasked else real
        if unmasked or not every_token:
            for factor in [right] if block.one_hot else [left, right]:
                kept = kept & ((factor.amax(2) != 0) | (factor.amin(2) != 0))
        if unmasked and every_token:
            # If the first token attends to itself alone, its query's gradient cancels, and
            # rounding would decide whether it counts.
            kept[:, 0] |= real[:, 0]
        places = kept.flatten().nonzero()[:, 0]
        left, right = (factor.flatten(0, 1).index_select(0, places) for factor in (left, right))
        return Tokens((Term(left, right, tuple(kept.sum(1).tolist())),), block.height)

    def _is_thin(self, height: int, width: int) -> bool:
        """Whether a matrix, like an adapter's, is under half the size of a usual text's factors."""
        return 2 * height * width <= self._network.rows.mean_length * (height + width)


class _TextTape(Tape):
    rules = RULES | TRANSFORMER_RULES

    def __init__(
        self, parameters: Mapping[str, Tensor], texts: int, head: Tensor | None, outputs: list[int]
    ) -> None:
        super().__init__(parameters, len(outputs))
        self._texts, self._head, self._outputs = texts, head, tuple(outputs)

    def _suited(self, func: Callable[..., Any], rule: Rule, arguments: Arguments) -> Rule | None:
        inputs = arguments["input"]
        if func is F.embedding and inputs.ndim == 2 and len(inputs) == 1:
            # One row of positions serves the batch. A copy each gives each its own gradient.
            arguments["input"] = inputs.expand(self._texts, -1)
        elif (
            func is F.linear
            and arguments["weight"] is self._head
            and inputs.shape[:-1] == (1, sum(self._outputs))
        ):
            answers = self._outputs
            return Rule(rule.names, partial(_head, answers), own_bias=partial(_head_bias, answers))
        return super()._suited(func, rule, arguments)


def _head(
    answers: tuple[int, ...], arguments: Arguments, grad: Tensor, size: int, factored: bool
) -> Block:
    return Tokens((Term(grad[0], arguments["input"][0], answers),), grad.shape[2])


def _head_bias(answers: tuple[int, ...], grad: Tensor) -> Tensor:
    return torch.stack([part.sum(0) for part in grad[0].split(answers)])[..., None]


class TextEngine(Engine):
    """Takes rows in order of length, and sizes its batches by their tokens."""

    network: TextNetwork
    _pass = TextPass
    _keeps_frozen = False
    _unclaimed = 0.0  # of the queries' share of the budget, which the passes may use

    def _measure(self, run: ForwardPass, batch_size: int | None) -> None:
        network, self.batch_size = self.network, batch_size or 1024
        sample: Any = network.sample
        tokens, item = sample["input_ids"].numel(), self.itemsize
        if network.form is Form.DECODED:
            tokens += sample["labels"][:, 1:].numel()
        # Bytes for each row, each token, and each token of an answer.
        costs = [0.0, 0.0, 0.0]
        for block in run.gradients(run.logits, self.layers).blocks:
            if not isinstance(block, Tokens):
                costs[0] += block.nbytes / len(block)
                continue
            for term in block.terms:
                size = item * term.right.shape[1] + (8 if term.one_hot else item * block.height)
                if network.by_token:
                    costs[
                        2 if block.height == self.derivatives.width and not term.one_hot else 1
                    ] += size
                else:
                    costs[max(term.counts) > 1] += size
        self._costs = costs
        self.row_bytes = int(costs[0] + network.rows.sizes.double().mean(0) @ _vector(costs[1:]))
        # The head runs on one row of all the answers' tokens, and is counted with those.
        outputs = sum(use.output_bytes for use in run.uses if use.arguments["input"].shape[0] > 1)
        # The graph with room to work in, and the gradients at the layers' outputs, then packed.
        graph = (1.5 * self._saved_bytes + outputs) / tokens
        # An answer's token has its logits, their probabilities and the gradient at the head.
        self._pass_costs = (
            2 * costs[0],
            graph + costs[1],
            3 * item * self.derivatives.width * network.by_token,
        )
        self._require(network.rows.sizes)

    def _require(self, found: Tensor) -> None:
        row, *others = self._pass_costs
        self._budget.require(
            row + float((found.double() @ _vector(others)).max()),
            f"one text of up to {int(found[:, 0].max()):,} tokens",
            f"truncate the texts, or {FEWER_LAYERS}",
        )

    def _pass_spans(self, found: Tensor, most: int) -> list[slice]:
        row, token, answer = self._pass_costs
        limit = self._budget.bytes / 4 + self._unclaimed
        costs = (row, max(token, limit / self.network.pass_tokens), answer)
        return self.network.passes(found, costs, limit, min(most, self.batch_size))

    def _held_spans(self, found: Tensor, limit: float, extra: int) -> list[slice]:
        row, token, answer = self._costs
        return spans(found, (row + extra, token, answer), limit, 1024)

    def training_batches(self, most: int) -> list[slice]:
        return self._pass_spans(self.network.rows.sizes, most)

    def training_chunks(self, extra: int) -> list[slice]:
        return self._held_spans(self.network.rows.sizes, self._budget.bytes / 8, extra)

    def query_blocks(
        self, inputs: Inputs, targets: Tensor, extra: int, spare: float
    ) -> list[slice]:
        # Each further block costs a pass over the training set, so they get all that is left.
        found = sizes(inputs, targets, self.network.form)
        if len(found):
            self._require(found)
        share, (row, *others) = self._budget.bytes / 8 + spare, self._costs
        needed = len(found) * (row + extra) + float(found.double().sum(0) @ _vector(others))
        # Joining the gradients of several passes holds them twice.
        self._unclaimed = max(share - 2 * needed, 0)
        return self._held_spans(found, share, extra)

    def keep_frozen_outputs(self, room: float) -> int:
        size = self.network.frozen_bytes()
        self._keeps_frozen = 0 < size <= room
        return size if self._keeps_frozen else 0

    def training_rows(self) -> Any:
        if self._keeps_frozen:
            self.network.run_frozen_layers()
        return self.network.rows

    def labelled(self, inputs: Inputs, targets: Tensor) -> tuple[Inputs, Tensor]:
        batch = self.network.batch(inputs, targets)
        return batch, batch.get("labels", targets).to(self.network.device)

    def passes(self, inputs: Inputs, targets: Tensor) -> Iterator[tuple[ForwardPass, Tensor]]:
        targets = self.derivatives.targets(inputs, targets)
        for rows in self._pass_spans(sizes(inputs, targets, self.network.form), self.batch_size):
            batch, labels = self.labelled(rows_of(inputs, rows), targets[rows])
            run = self.forward(batch)
            require_finite(run.logits)
            yield run, labels
            del run  # before the next is made

    def _check_rules(self, sample: Inputs) -> ForwardPass:
        try:
            return super()._check_rules(sample)
        except RuntimeError:
            self.network.broadcasts = False  # prompt tuning makes the copies itself
            return super()._check_rules(sample)

    def _judge(self, run: ForwardPass, cotangents: Tensor) -> Callable[[str, Block], bool]:
        """Compare one random mixture of the sample's gradients, each matrix times a random vector.

        That takes one backward pass, and never holds the whole of even one gradient.
        """
        random, parameters = generator(0, "mixture"), self.parameters

        def noise(size: int) -> Tensor:
            return torch.randn(size, generator=random, dtype=torch.float64).to(cotangents)

        mixture = noise(len(run.outputs))
        probes = {name: noise(matrix_shape(p)[1]) for name, p in parameters.items()}
        truth: dict[str, Tensor] = {}

        def record(name: str, parameter: Any) -> None:
            truth[name] = parameter.grad.to_dense().reshape(matrix_shape(parameter)) @ probes[name]
            parameter.grad = None

        hooks = [
            p.register_post_accumulate_grad_hook(partial(record, name))
            for name, p in parameters.items()
        ]
        self.network.model.zero_grad()
        shares = torch.cat([w.expand(n) for w, n in zip(mixture, run.outputs, strict=True)])
        self._weighed_pass().backward(cotangents * shares[:, None])
        for hook in hooks:
            hook.remove()
        return lambda name, found: (
            name in truth
            and bool(truth[name].any())
            and agree(_mixed(found, mixture, probes[name]), truth[name])
        )

    def _weighed_pass(self) -> Tensor:
        """Return the sample's logits, and note how much autograd keeps, frozen layers included."""
        saved = {}

        def note(tensor: Tensor) -> Tensor:
            if not tensor.is_sparse:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with saved_tensors_hooks(note, lambda tensor: tensor):
            logits = self.network.logits(self.network.sample)
        for weight in self.network.model.parameters():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        self._saved_bytes = sum(saved.values())
        return logits

    def _traced(self, parameters: Mapping[str, Tensor], cotangents: Tensor) -> dict[str, Tensor]:
        return {}  # vmap cannot follow rows of different lengths


def _mixed(block: Block, mixture: Tensor, probe: Tensor) -> Tensor:
    """Return ``Σ mixture[b] block[b] probe``, ``[O]``."""
    if not isinstance(block, Tokens):
        return mixture @ (dense(block) @ probe)
    total = probe.new_zeros(block.height)
    for term in block.terms:
        scales = mixture[term.owners] * (term.right @ probe)
        if term.one_hot:
            total.index_add_(0, term.left, scales)
        else:
            total += scales @ term.left
    return total


def _vector(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
