"""Queries of the user's choice beside their highest and lowest training rows."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from rich.console import Console
from rich.style import Style
from torch import Tensor, nn

from tdahub._progress import notice
from tdahub.data.batches import Inputs, take
from tdahub.data.examples import are_classes
from tdahub.data.text.padding import IGNORE, right_padded
from tdahub.errors import ExplainerError
from tdahub.gradients.network import Network, rows_of
from tdahub.gradients.text_rows import Form, is_text, unpadded
from tdahub.objectives.resolving import default_objective
from tdahub.results.gallery import Example, Pictures, Strip, caption, extremes, prose

MAX_SHOWN = 2000  # examples, which a notebook still draws at once
_FAINT = 0.05  # of the largest share, below which a terminal gives a token no colour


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
        in_colour = Console().is_terminal and not Console().no_color

        def line(kind: str, example: Example) -> str:
            score = "" if example.attribution is None else f"{example.attribution:.3g}"
            text = _plain(example.content) if isinstance(example.content, str) else ""
            text = " ".join(text.split())
            text = _tinted(example.tokens) if in_colour and example.tokens else text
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
    explain_tokens: Callable[[Inputs, Tensor, list[int]], Tensor] | None = None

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
            asked = rows_of(inputs, slice(query, query + 1)), targets[query, None]
            content = self._content(*asked)
            *places, tied = extremes(values, k)
            top, bottom = ([self._example(row, values[row]) for row in end] for end in places)
            if self.explain_tokens:
                shares = self.explain_tokens(*asked, [*places[0], *places[1]])[0]
                colour = partial(self._coloured, model)
                coloured = list(map(colour, top + bottom, shares / shares.abs().max()))
                top, bottom = coloured[: len(top)], coloured[len(top) :]
            strips.append(Strip(Example(content, query, label), top, bottom, tied, is_text(inputs)))
        tops = torch.tensor([[example.row for example in strip.top] for strip in strips])
        return Gallery(scores, tops, name, strips)

    def _example(self, row: int, score: Tensor) -> Example:
        inputs, targets = take(self.rows, torch.tensor([row]))
        return Example(self._content(inputs, targets), row, self._label(targets[0]), float(score))

    def _coloured(self, model: nn.Module, example: Example, shares: Tensor) -> Example:
        """Give `example` its prompt, and each token of its answer with its share from −1 to 1."""
        batch = take(self.rows, torch.tensor([example.row]))
        inputs, target = next(unpadded(model, *batch))
        ids, values, pieces = inputs["input_ids"].tolist(), shares.nan_to_num().tolist(), []
        if Form.of(model, batch[1]) is Form.DECODED:  # The answer is no part of the input.
            ids, pieces = target.tolist(), [(f"{self._text(inputs['input_ids'])} → ", 0.0)]
        context = start = 0
        for stop in range(1, len(ids) + 1):
            # A character may take several tokens, and a token's text may depend on the one before.
            before, text = (self.tokenizer.decode(ids[context:x]) for x in (start, stop))
            if not text.endswith("\ufffd") or stop == len(ids):
                pieces.append((text[len(before) :], sum(values[start:stop])))
                context, start = start, stop
        return replace(example, tokens=tuple(pieces))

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


def _plain(text: str) -> str:
    """A row's text may not give a terminal commands."""
    return "".join(" " if unicodedata.category(x) == "Cc" else x for x in text)


def _tinted(tokens: Sequence[tuple[str, float]]) -> str:
    """Put green behind the tokens that help the query and orange behind those that harm it."""
    pieces = []
    for text, share in tokens:
        full = (82, 209, 164) if share > 0 else (245, 161, 95)
        tint = ",".join(str(round(255 - min(abs(share), 1) * (255 - x))) for x in full)
        style = Style.parse(f"black on rgb({tint})" if abs(share) > _FAINT else "none")
        pieces.append(style.render(_plain(text)))
    return "".join(pieces)


@torch.no_grad()
def _predictions(model: nn.Module, inputs: Inputs, targets: Tensor) -> list[Tensor | None]:
    """Return each query's predicted class, where the model is a classifier."""
    if are_classes(targets):
        # A baseline needs no model that runs.
        with suppress(ExplainerError, NotImplementedError, TypeError):
            logits = Network(model, copied=()).logits(right_padded(inputs)[0])
            return list(default_objective(logits).classes(logits).to(targets.device))
    return [None] * len(targets)
