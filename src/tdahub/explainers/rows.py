"""Reading a user's examples: through their own collate function, and text in order of length."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches, take
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.data.text.padding import IGNORE, collate, right_padded
from tdahub.errors import ExplainerError

Collate = Callable[[list[Any]], Any]
Text = dict[str, Tensor]


def readable(dataset: Any, collate_fn: Collate | None) -> Any:
    """Return `dataset` in a form that `take` reads as `collate_fn` would."""
    if isinstance(dataset, Examples) or not len(dataset):
        return dataset
    if collate_fn is not None:
        return _Collated(dataset, collate_fn)
    if isinstance(dataset[0], Mapping):
        return _Collated(dataset, lambda items: collate([_pair(item) for item in items]))
    return dataset


class _Collated(Examples):
    def __init__(self, dataset: Any, collate_fn: Collate) -> None:
        self._dataset, self._collate = dataset, collate_fn

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        inputs, targets = _pair(self._collate([self._dataset[row] for row in rows.tolist()]))
        return inputs, torch.as_tensor(targets)


def _pair(value: Any) -> tuple[Any, Any]:
    """Return the inputs and targets of a pair, or of a dict in transformers' style."""
    if isinstance(value, Mapping):
        for key in ("labels", "label"):
            if key in value:
                # A tokenised table often still has its column of text.
                inputs = {k: x for k, x in value.items() if k != key and not isinstance(x, str)}
                return inputs, value[key]
    elif isinstance(value, tuple | list) and len(value) == 2:
        return value[0], value[1]
    raise ExplainerError(
        "An example, or a batch from collate_fn, must be a pair (inputs, targets) or a dict with "
        f"'labels', not {value!r:.80}."
    )


def is_text(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and "input_ids" in inputs


def are_answers(targets: Tensor) -> bool:
    """Whether a text's targets are tokens. Several numbers for each text must be floats."""
    return targets.ndim == 2 and not targets.is_floating_point()


def real_tokens(inputs: Any) -> Tensor:
    """Return ``[B, T]``: which positions are not padding."""
    return inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()


def tidy(inputs: Any, targets: Tensor | None) -> tuple[Text, Tensor]:
    """Return a batch of text, padded on the right and no more than it must be, or refuse it."""
    ids = inputs.get("input_ids") if is_text(inputs) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2 or real_tokens(inputs).shape != ids.shape:
        raise ExplainerError(
            "Text must be a dict of [B, T] tensors, with input_ids and, if it is padded, "
            "attention_mask: what tokenizer(texts, padding=True, return_tensors='pt') returns."
        )
    targets = torch.zeros(len(ids)).long() if targets is None else torch.as_tensor(targets)
    if targets.shape[:1] != ids.shape[:1] or (are_answers(targets) and targets.shape != ids.shape):
        raise ExplainerError(
            f"For tokens {list(ids.shape)}, expected targets [{len(ids)}], floats [{len(ids)}, D] "
            f"or, for generation, {list(ids.shape)} with −100 outside the answer, but "
            f"got {list(targets.shape)}."
        )
    # A model given labels would compute a loss of its own.
    return right_padded({name: x for name, x in inputs.items() if name != "labels"}, targets)


def sizes(inputs: Inputs, targets: Tensor) -> Tensor:
    """Return ``[B, 2]`` on the CPU: how many tokens each row of a `tidy` batch has and predicts."""
    lengths = real_tokens(inputs).sum(1).cpu()
    answers = (targets[:, 1:] != IGNORE).sum(1).cpu() if are_answers(targets) else 0 * lengths
    return torch.stack([lengths, answers], 1)


class TextRows(Examples):
    """A data set of text from its shortest row to its longest, so that batches need little padding.

    Attributes
    ----------
    order, places : Tensor
        ``[N]``: where each of these rows is in `dataset`, and where each of its rows is here.
    sizes : Tensor
        ``[N, 2]``, as `sizes` gives.
    """

    def __init__(self, dataset: Any) -> None:
        self.source = dataset
        self.generates = are_answers(take(dataset, torch.tensor([0]))[1])
        found = torch.cat([sizes(*tidy(*batch)) for batch in batches(dataset, 1024)])
        self.order = found[:, 0].argsort(stable=True)
        self.places, self.sizes = self.order.argsort(), found[self.order]
        if not self.sizes[0, 0]:
            raise ExplainerError(f"Training example {int(self.order[0])} has no tokens. Remove it.")

    def __len__(self) -> int:
        return len(self.order)

    def take(self, rows: Tensor) -> tuple[Text, Tensor]:
        return tidy(*take(self.source, self.order[rows]))


def text_rows(model: nn.Module, dataset: Any) -> TextRows | None:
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

    text = (
        are_answers(targets)
        or isinstance(dataset, TextExamples)
        or any(hasattr(module, "get_input_embeddings") for module in model.modules())
        or any(width(row) != width(inputs) for row, _ in batches(dataset, 1))
    )
    return TextRows(dataset) if text else None


def spans(sizes: Tensor, costs: tuple[float, float, float], limit: float, most: int) -> list[slice]:
    """Cut rows into runs of at most `most` that cost `limit` or less, unless one row costs more.

    `costs` are those of a row, of a token and of an answer's token.
    """
    totals = (costs[0] + sizes.double() @ torch.tensor(costs[1:]).double()).cumsum(0)
    edges = [0]
    while (start := edges[-1]) < len(sizes):
        reach = limit + (float(totals[start - 1]) if start else 0)
        end = int(torch.searchsorted(totals, reach, right=True))
        edges.append(min(max(end, start + 1), start + most))
    return [slice(start, end) for start, end in pairwise(edges)]
