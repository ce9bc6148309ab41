"""Lexical search: BM25 (Robertson and Zaragoza, 2009), as the bm25s library computes it."""

import re
import unicodedata
from itertools import groupby
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches
from tdahub.data.containers import Collate
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.explainers.baselines import SameLabel, within
from tdahub.gradients.budget import positive
from tdahub.gradients.text_rows import Form, is_text, unpadded

# Chinese and Japanese put no spaces between words, so there each character is a term.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^ {_UNSPACED}]+")


class BM25(Explainer):
    """The overlap of a query's words with each example's. It never runs the model.

    Both are their whole inputs: for generation, the prompt and the answer.

    Parameters
    ----------
    tokenizer : transformers tokenizer, optional
        Turns the tokens back into text, whose lower-cased words are the terms. Without one, the
        terms are the tokens themselves.
    k1 : float
        How slowly the repeats of a term stop counting.
    b : float
        How much a long example is discounted, from 0 to 1.
    within_label : bool
        Put the rows of the target's label first, and give the others 0.
    collate_fn
        As for `GradDot`.
    """

    query_block_size = 256

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        tokenizer: Any = None,
        k1: float = 1.5,
        b: float = 0.75,
        within_label: bool = False,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        if not isinstance(b, Real) or not 0 <= b <= 1:
            raise ExplainerError(f"b must be a number from 0 to 1, not {b!r}.")
        self._tokenizer: Any = tokenizer
        self._same: Any = (
            SameLabel(model, self.train_dataset, collate_fn=collate_fn) if within_label else None
        )
        self._documents: list[list[str]] = []
        if len(self.train_dataset):
            for batch in batches(self._read_rows(collate_fn), 1024):
                self._documents += self._terms(*batch)
        if not any(self._documents):
            raise ExplainerError("No training example has a word, so BM25 has nothing to search.")
        import bm25s

        self._index: Any = bm25s.BM25(k1=positive("k1", k1), b=b, method="lucene")
        self._index.index(self._documents, show_progress=False)

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor | None = None) -> Tensor:
        queries = self._terms(test_data, targets)
        scores = torch.empty(len(queries), len(self._documents))
        for row, terms in zip(scores, queries, strict=True):
            row.copy_(self._search(terms))
        return within(self._same, scores, targets) if self._same else scores

    def self_influence(self, batch_size: int = 32) -> Tensor:
        return torch.tensor([float(self._search(x)[i]) for i, x in enumerate(self._documents)])

    def _search(self, terms: list[str]) -> Tensor:
        return torch.from_numpy(self._index.get_scores_from_ids(self._index.get_tokens_ids(terms)))

    def _terms(self, inputs: Any, targets: Tensor | None) -> list[list[str]]:
        rows = token_runs(self, inputs, targets)
        return [self._words(text) + self._words(answer) for text, answer in rows]

    def _words(self, ids: list[int]) -> list[str]:
        if self._tokenizer is None:
            return list(map(str, ids))
        return _words(decoded(self._tokenizer, ids))


def token_runs(
    explainer: Explainer, inputs: Any, targets: Tensor | None
) -> list[tuple[list[int], list[int]]]:
    """Return the tokens of each row's input, and of an answer that is in its targets alone."""
    if not is_text(inputs):
        raise ExplainerError(
            f"{type(explainer).__name__} searches text, and these inputs have no input_ids. "
            "Use InputSimilarity."
        )
    if targets is None or Form.of(explainer.model, torch.as_tensor(targets)) is not Form.DECODED:
        targets = torch.empty(len(inputs["input_ids"]), 0)
    rows = unpadded(explainer.model, inputs, targets)
    return [(text["input_ids"].tolist(), answer.tolist()) for text, answer in rows]


def decoded(tokenizer: Any, ids: list[int]) -> str:
    """Return the text, with a space for each special token, which may be all between words."""
    special = set(getattr(tokenizer, "all_special_ids", ()))
    runs = (list(run) for skip, run in groupby(ids, special.__contains__) if not skip)
    return " ".join(tokenizer.decode(run, skip_special_tokens=True) for run in runs)


def _words(text: str) -> list[str]:
    # A regular expression's \w would cut Hindi or Thai words at their vowel marks.
    kept = (c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower())
    return _WORD.findall("".join(kept))
