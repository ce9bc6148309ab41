"""Batches of text with as little padding as they need, and a data set in order of length."""

from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches, take
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.data.text.padding import (
    IGNORE,
    decoder_targets,
    right_padded,
)
from tdahub.errors import DataError, ExplainerError
from tdahub.models.generation import is_encoder_decoder

Text = dict[str, Tensor]


class Form(Enum):
    """What a text's targets are. The value says so to a user."""

    ROW = "labels [B] or floats [B, D], not tokens"
    ANSWERS = "integers [B, T] like input_ids, with −100 outside the answer"
    DECODED = "integers [B, L]: the answer's tokens, padded with −100"
    TAGS = "integers [B, T] like input_ids, with −100 where a token has no class"

    @classmethod
    def of(cls, model: Any, targets: Tensor, objective: str | None = None) -> "Form":
        if not are_answers(targets) or objective == "multi_label":
            return cls.ROW
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        tagger = any(type(m).__name__.endswith("ForTokenClassification") for m in modules)
        if objective == "tagging" or tagger:
            return cls.TAGS
        return cls.DECODED if modules and is_encoder_decoder(model) else cls.ANSWERS

    def labels(self, targets: Tensor) -> Tensor:
        """Return `targets` in the causal form: an output predicts the label one column on."""
        return targets if self is Form.ANSWERS else nn.functional.pad(targets, (1, 0), value=IGNORE)

    def targets(self, labels: Tensor) -> Tensor:
        """Undo `labels`."""
        return labels if self is Form.ANSWERS else labels[:, 1:]


def is_text(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and "input_ids" in inputs


def are_answers(targets: Tensor) -> bool:
    """Whether a text's targets may be tokens, or a class for each."""
    return targets.ndim == 2 and not targets.is_floating_point()


def real_tokens(inputs: Any) -> Tensor:
    """Return ``[B, T]``, or ``[B, K, T]`` for ``K`` choices: which positions are not padding."""
    return inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()


def tidy(inputs: Any, targets: Tensor | None, form: Form = Form.ROW) -> tuple[Text, Tensor]:
    """Return a batch of text, padded on the right and no more than it must be, or refuse it."""
    own, targets = _checked(inputs, targets, form)
    aligned = form in (Form.ANSWERS, Form.TAGS)
    try:
        own, labels = right_padded(own, targets if aligned else None, causal=form is Form.ANSWERS)
        if form is Form.DECODED:
            labels = decoder_targets(targets)
    except DataError as error:
        raise ExplainerError(str(error)) from None
    return own, targets if labels is None else labels


def _checked(inputs: Any, targets: Tensor | None, form: Form) -> tuple[Text, Tensor]:
    ids = inputs.get("input_ids") if is_text(inputs) else None
    if not (
        isinstance(ids, Tensor) and ids.ndim in (2, 3) and real_tokens(inputs).shape == ids.shape
    ):
        raise ExplainerError(
            "Text must be a dict of [B, T] tensors, with input_ids and, if it is padded, "
            "attention_mask: what tokenizer(texts, padding=True, return_tensors='pt') returns."
        )
    targets = torch.zeros(len(ids)).long() if targets is None else torch.as_tensor(targets)
    if form is not Form.ROW and not are_answers(targets):
        raise ExplainerError(f"Like the training set's, the targets must be {form.value}.")
    aligned = form in (Form.ANSWERS, Form.TAGS)
    if targets.shape[:1] != ids.shape[:1] or (aligned and targets.shape != ids.shape):
        raise ExplainerError(
            f"For tokens {list(ids.shape)}, expected targets that are {form.value}, but got "
            f"{list(targets.shape)}. If they are something else, name their objective=."
        )
    # A model given labels would compute a loss of its own, and the decoder reads the targets.
    own = {k: x for k, x in inputs.items() if k != "labels" and not k.startswith("decoder_")}
    return own, targets


def unpadded(model: Any, inputs: Any, targets: Tensor) -> Iterator[tuple[Text, Tensor]]:
    """Yield each text's fields and target, the same whatever batch it came in."""
    form = Form.of(model, targets)
    if form is Form.ANSWERS and targets.shape != inputs["input_ids"].shape:
        form = Form.ROW
    inputs, targets = _checked(inputs, targets, form)
    for row, (real, target) in enumerate(zip(real_tokens(inputs), targets, strict=True)):
        if form is not Form.ROW:
            target = target[target != IGNORE if form is Form.DECODED else real]
        fields = {name: x[row] for name, x in inputs.items()}
        yield (
            {k: x[real] if x.shape[: real.ndim] == real.shape else x for k, x in fields.items()},
            target,
        )


def sizes(inputs: Inputs, targets: Tensor, form: Form = Form.ROW) -> Tensor:
    """Return ``[B, 2]`` on the CPU: how many tokens each row of a `tidy` batch has and predicts."""
    lengths = real_tokens(inputs).sum(-1).cpu()
    if lengths.ndim == 2:  # each choice is padded to the longest
        lengths = lengths.amax(1) * lengths.shape[1]
    answers = 0 * lengths
    if form is not Form.ROW:
        answers = (form.labels(targets)[:, 1:] != IGNORE).sum(1).cpu()
    return torch.stack([lengths + answers * (form is Form.DECODED), answers], 1)


class TextRows(Examples):
    """A data set of text from its shortest row to its longest, so that batches need little padding.

    Attributes
    ----------
    order : Tensor
        ``[N]``: where each of these rows is in `dataset`.
    sizes : Tensor
        ``[N, 2]``, as `sizes` gives.
    """

    def __init__(self, dataset: Any, form: Form) -> None:
        self.source, self.form = dataset, form
        found = torch.cat([sizes(*tidy(*batch, form), form) for batch in batches(dataset, 1024)])
        self.order = found[:, 0].argsort(stable=True)
        self.sizes = found[self.order]
        self.mean_length = float(found[:, 0].double().mean())
        if not self.sizes[0, 0]:
            raise ExplainerError(f"Training example {int(self.order[0])} has no tokens. Remove it.")

    def __len__(self) -> int:
        return len(self.order)

    def take(self, rows: Tensor) -> tuple[Text, Tensor]:
        return tidy(*take(self.source, self.order[rows]), self.form)


def text_rows(model: nn.Module, dataset: Any, objective: str | None) -> TextRows | None:
    """Return `dataset` by length, if it is text whose padding means nothing.

    A user's own classifier on rows of one width may count the padding, so it gets them as they are.
    """
    if not len(dataset):
        return None
    inputs, targets = take(dataset, torch.tensor([0]))
    if not is_text(inputs):
        return None

    def width(batch: Any) -> int:
        return int(batch["input_ids"].shape[-1])

    form = Form.of(model, targets, objective)
    text = (
        form is not Form.ROW
        or isinstance(dataset, TextExamples)
        or any(hasattr(module, "get_input_embeddings") for module in model.modules())
        or any(width(row) != width(inputs) for row, _ in batches(dataset, 1))
    )
    return TextRows(dataset, form) if text else None


def spans(
    lengths: Tensor, costs: Tensor, limit: float, most: int, padding: float, classes: Tensor
) -> list[slice]:
    """Cut rows into runs of at most `most` that cost `limit` or less, unless one row costs more.

    No run needs more tokens of `padding` than that, or has rows of two `classes`, as
    `length_classes` gives them.
    """
    edges = [0]
    while (start := edges[-1]) < len(lengths):
        rows = slice(start, start + most)
        own = lengths[rows]
        wasted = own.cummax(0).values * torch.arange(1, len(own) + 1) - own.cumsum(0)
        fits = (costs[rows].cumsum(0) <= limit) & (wasted <= padding)
        fits &= classes[rows] == classes[start]
        edges.append(start + max(1, int(fits.cumprod(0).sum())))
    return [slice(start, end) for start, end in pairwise(edges)]
