"""One pass of text through a model, whose gradients are kept token by token."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdahub.data.text.padding import IGNORE
from tdahub.explainers.gradients.backward import Pass
from tdahub.explainers.gradients.blocks import Block, Outer, dense
from tdahub.explainers.gradients.rules import RULES, TRANSFORMER_RULES, Arguments, Rule
from tdahub.explainers.gradients.tape import Tape
from tdahub.explainers.gradients.tokens import Term, Tokens
from tdahub.explainers.text_rows import Form, real_tokens


class TextPass(Pass):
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
