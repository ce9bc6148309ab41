"""A data set of tokenised text."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tdahub.data.examples import Examples
from tdahub.data.text.chat import holds_chat, readable
from tdahub.data.text.padding import IGNORE, collate, like_lengths
from tdahub.store.tensors import hash_tensors

ANSWER, TAGS = "answer", "tags"


class TextExamples(Examples):
    """Rows of tokens. One row comes unpadded; `take` pads on the right, to the longest.

    An input is a dict of ``input_ids``, ``attention_mask`` and what else the model reads. A target
    is the row's label or, for generation, its tokens with −100 outside the answer. An
    encoder-decoder's target is its answer alone, and a tagger's has a tag or −100 for each token.
    A row of choices is ``[K, T]``.

    Parameters
    ----------
    fields : mapping
        For each name, the values of all rows' tokens, end to end. ``answer`` or ``tags`` holds
        targets. Choices stand side by side, as ``[tokens, K]``.
    lengths, labels, truncated : Tensor
        One for each row. For generation, `labels` only group the rows.
    texts : array
        ``[N, K]`` strings: one text, a pair, a prompt and its completion, a conversation, or a
        question and its choices.
    answers : Tensor, optional
        ``[N, A]``: an encoder-decoder's targets, padded with −100.
    """

    def __init__(
        self,
        fields: Mapping[str, Tensor],
        lengths: Tensor,
        labels: Tensor,
        truncated: Tensor,
        texts: np.ndarray,
        pad_id: int,
        answers: Tensor | None = None,
    ) -> None:
        self._fields = dict(fields)
        self._starts = lengths.cumsum(0) - lengths
        self._lengths, self._labels, self._truncated = lengths, labels, truncated
        self._texts, self._answers = texts, answers
        self.pad_id = pad_id
        self.generates = ANSWER in fields or answers is not None
        self.per_token = self.generates or TAGS in fields

    def __getitem__(self, index: int) -> tuple[dict[str, Tensor], Any]:
        inputs, targets = self.take(torch.tensor([range(len(self))[index]]))
        target = targets[0] if self.per_token else self._label(index)
        return {name: tensor[0] for name, tensor in inputs.items()}, target

    @property
    def texts(self) -> list[tuple[str, ...]]:
        """Each row's strings, whole even where its tokens were truncated."""
        return [readable(*row) if self.is_chat else tuple(row) for row in self._texts]

    @property
    def lengths(self) -> Tensor:
        """``[N]`` numbers of tokens."""
        return self._lengths.clone()

    @property
    def truncated(self) -> Tensor:
        """``[N]``: which rows lost tokens to the model's ``max_length``."""
        return self._truncated.clone()

    @property
    def last_token(self) -> int:
        """The highest id among the inputs."""
        return int(self._fields["input_ids"].max())

    @property
    def is_chat(self) -> bool:
        return holds_chat(self._texts, self.generates)

    @property
    def is_one_sequence(self) -> bool:
        """Whether the model reads each row as one run of tokens, and nothing beside it."""
        return self._answers is None and self._fields["input_ids"].ndim == 1

    def take(self, rows: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        places, real = self._places(rows)
        inputs = {name: values[places] for name, values in self._fields.items()}
        fills = {"input_ids": self.pad_id, ANSWER: IGNORE, TAGS: IGNORE}
        for name, tensor in inputs.items():
            tensor[~real] = fills.get(name, 0)
        targets = inputs.pop(ANSWER, inputs.pop(TAGS, self._labels[rows]))
        if self._answers is not None:
            targets = self._answers[rows]
            targets = targets[:, (targets != IGNORE).any(0)]
        if inputs["input_ids"].ndim == 3:
            return {name: tensor.mT.contiguous() for name, tensor in inputs.items()}, targets
        return inputs | {"attention_mask": real.long()}, targets

    def collate(self, items: Sequence[tuple[Any, Any]]) -> tuple[Any, Tensor]:
        """Pad some of these rows into a batch: the ``collate_fn`` of a `DataLoader`."""
        return collate(items, self.pad_id)

    def subset(self, rows: Tensor) -> "TextExamples":
        places, real = self._places(rows)
        return TextExamples(
            {name: values[places[real]] for name, values in self._fields.items()},
            self._lengths[rows],
            self._labels[rows],
            self._truncated[rows],
            self._texts[rows.numpy()],
            self.pad_id,
            None if self._answers is None else self._answers[rows],
        )

    def by_length(self, rows: Tensor, tokens: int, model: nn.Module) -> list[Tensor]:
        """Split `rows` into batches for `model`, each of at most `tokens` once padded."""
        return [rows[group] for group in like_lengths(self._lengths[rows], tokens, model)]

    def with_field(self, name: str, values: Tensor) -> Self:
        """Return these rows with one more input, given token by token in the rows' order."""
        more = copy.copy(self)
        more._fields = self._fields | {name: values}
        return more

    def loss_terms(self) -> Tensor:
        """Return bool ``[N, T]``: the targets that a causal language model is trained on."""
        places, real = self._places(torch.arange(len(self)))
        real[:, 0] = False  # Nothing comes before a row's first token.
        return real & (self._fields[ANSWER][places] != IGNORE)

    def with_loss_terms(self, keep: Tensor) -> Self:
        """Return the same inputs, with only those `loss_terms` that `keep` ``[L]`` marks."""
        rows, positions = self.loss_terms().nonzero()[~keep].T
        dropped = self._starts[rows] + positions
        return self.with_field(ANSWER, self._fields[ANSWER].index_fill(0, dropped, IGNORE))

    def content_hash(self) -> str:
        rows = {"lengths": self._lengths, "labels": self._labels}
        answers = {} if self._answers is None else {ANSWER: self._answers}
        return hash_tensors(self._fields | rows | answers)

    def _places(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return where each ``[B, T]`` position is in the fields, and whether it is a token."""
        lengths = self._lengths[rows]
        positions = torch.arange(int(lengths.max()) if len(rows) else 0)
        real = positions < lengths[:, None]
        return (self._starts[rows, None] + positions) * real, real
