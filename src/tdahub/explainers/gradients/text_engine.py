"""The per-example gradients of a model of text."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tdahub._randomness import generator
from tdahub.data.batches import Inputs
from tdahub.explainers.gradients.backward import Pass, matrix_shape
from tdahub.explainers.gradients.blocks import Block, dense
from tdahub.explainers.gradients.engine import FEWER_LAYERS, Engine
from tdahub.explainers.gradients.text_pass import TextPass
from tdahub.explainers.gradients.tokens import Tokens
from tdahub.explainers.network import agree, require_finite, rows_of
from tdahub.explainers.text_network import TextNetwork
from tdahub.explainers.text_rows import Form, sizes, spans


class TextEngine(Engine):
    """Takes rows in order of length, and sizes its batches by their tokens."""

    network: TextNetwork
    _pass = TextPass
    _keeps_frozen = False
    _unclaimed = 0.0  # of the queries' share of the budget, which the passes may use

    def _measure(self, run: Pass, batch_size: int | None) -> None:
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

    def passes(self, inputs: Inputs, targets: Tensor) -> Iterator[tuple[Pass, Tensor]]:
        targets = self.derivatives.targets(inputs, targets)
        for rows in self._pass_spans(sizes(inputs, targets, self.network.form), self.batch_size):
            batch, labels = self.labelled(rows_of(inputs, rows), targets[rows])
            run = self.forward(batch)
            require_finite(run.logits)
            yield run, labels
            del run  # before the next is made

    def _check_rules(self, sample: Inputs) -> Pass:
        try:
            return super()._check_rules(sample)
        except RuntimeError:
            self.network.broadcasts = False  # prompt tuning makes the copies itself
            return super()._check_rules(sample)

    def _judge(self, run: Pass, cotangents: Tensor) -> Callable[[str, Block], bool]:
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
