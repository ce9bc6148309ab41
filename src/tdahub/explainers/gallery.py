"""Queries of the user's choice beside their highest and lowest training rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tdahub._progress import notice
from tdahub.data.batches import Inputs, take
from tdahub.data.examples import are_classes
from tdahub.data.text.padding import IGNORE, right_padded
from tdahub.errors import ExplainerError
from tdahub.gradients.network import Network, rows_of
from tdahub.gradients.text_rows import is_text
from tdahub.objectives.resolving import default_objective
from tdahub.results.gallery import Example, Pictures, Strip, caption, extremes, prose

MAX_SHOWN = 2000  # examples, which a notebook still draws at once


@dataclass(frozen=True, eq=False)
class Gallery:
    """What `Explainer.show` returns. A notebook draws it, and `print` lists it.

    Attributes
    ----------
    scores : Tensor
        ``[B, N]``, as `explain` gives them.
    top : Tensor
        ``[B, k]``: each query's training rows of the highest attribution, highest first.
    """

    scores: Tensor
    top: Tensor
    _name: str
    _strips: list[Strip]

    def __repr__(self) -> str:
        def line(kind: str, example: Example) -> str:
            score = "" if example.attribution is None else f"{example.attribution:.3g}"
            text = " ".join(example.content.split()) if isinstance(example.content, str) else ""
            return "  ".join(filter(None, [f"{kind} {example.row}", example.label, score, text]))

        lines = []
        for strip in self._strips:
            assert strip.query
            lines += [line("query", strip.query), *(line("  row", each) for each in strip.top)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from tdahub.results.pages import environment

        return environment().get_template("shown.html").render(name=self._name, strips=self._strips)


@dataclass(frozen=True, eq=False)
class Viewer:
    """Makes a `Gallery` of the training `rows`. A `tokenizer` turns tokens back into text."""

    rows: Any
    tokenizer: Any = None
    class_names: Sequence[str] | None = None

    def gallery(
        self, name: str, queries: tuple[Inputs, Tensor], scores: Tensor, k: int, model: nn.Module
    ) -> Gallery:
        inputs, targets = queries
        if is_text(inputs) and self.tokenizer is None:
            notice("Pass tokenizer= to show, and it prints text in place of token ids.")
        strips, predictions = [], _predictions(model, inputs, targets)
        for query, (values, predicted) in enumerate(zip(scores, predictions, strict=True)):
            label = self._label(targets[query])
            if predicted is not None and predicted != targets[query]:
                label += f", predicted {self._label(predicted)}"
            content = self._content(rows_of(inputs, slice(query, query + 1)), targets[query, None])
            *places, tied = extremes(values, k)
            top, bottom = ([self._example(row, values[row]) for row in end] for end in places)
            strips.append(Strip(Example(content, query, label), top, bottom, tied, is_text(inputs)))
        tops = torch.tensor([[example.row for example in strip.top] for strip in strips])
        return Gallery(scores, tops, name, strips)

    def _example(self, row: int, score: Tensor) -> Example:
        inputs, targets = take(self.rows, torch.tensor([row]))
        return Example(self._content(inputs, targets), row, self._label(targets[0]), float(score))

    def _label(self, target: Tensor) -> str:
        names = self.class_names
        if names is None or not are_classes(target[None]):
            return caption(target, target)
        if not 0 <= target < len(names):
            raise ExplainerError(f"class_names has {len(names)} names, and a class is {target}.")
        return str(names[int(target)])

    def _content(self, inputs: Any, targets: Tensor) -> Any:
        """Draw a batch of one row."""
        row = (
            {name: x[0] for name, x in inputs.items()} if isinstance(inputs, Mapping) else inputs[0]
        )
        if not is_text(inputs):
            return self._pictures(row)
        ids, target = row["input_ids"].cpu(), targets[0].cpu()
        real = row.get("attention_mask", torch.ones_like(ids)).bool().cpu()
        if not target.ndim or target.is_floating_point():
            choices = zip(*torch.atleast_2d(ids, real), strict=True)
            return prose([self._text(tokens[mask]) for tokens, mask in choices], False)
        answered = target != IGNORE
        if target.shape == ids.shape and torch.equal(target[answered], ids[answered]):
            real = real & ~answered  # The answer is part of the input.
        return prose([self._text(ids[real]), self._text(target[answered])], True)

    def _text(self, ids: Tensor) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids.tolist()))
        return self.tokenizer.decode(ids.tolist(), skip_special_tokens=True).strip()

    @cached_property
    def _pictures(self) -> Callable[[Any], Any]:
        return Pictures(self.rows)


@torch.no_grad()
def _predictions(model: nn.Module, inputs: Inputs, targets: Tensor) -> list[Tensor | None]:
    """Return each query's predicted class, where the model is a classifier."""
    if are_classes(targets):
        # A baseline needs no model that runs.
        with suppress(ExplainerError, NotImplementedError, TypeError):
            logits = Network(model, copied=()).logits(right_padded(inputs)[0])
            return list(default_objective(logits).classes(logits).to(targets.device))
    return [None] * len(targets)
