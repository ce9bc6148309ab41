"""Semantic search: the cosine of two texts under an encoder that never saw the training."""

from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches
from tdahub.data.containers import Collate
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.explainers.baselines import SameLabel, within
from tdahub.explainers.bm25 import decoded, token_runs
from tdahub.models.text_encoder import TextEncoder

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MINILM_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"


class Embedding(Explainer):
    """The cosine of a query's text with each example's. It never runs the model.

    Both are their whole inputs: for generation, the prompt and the answer. No prefix is put first.

    Parameters
    ----------
    tokenizer : transformers tokenizer
        The model's own, which turns the tokens back into text. A benchmark gives it.
    encoder, revision : str
        A model on the Hub or in a folder. The default is English, and has a pinned revision.
    pooling : "mean" or "cls"
        What the encoder's page says. It is required for any encoder but the default.
    within_label, collate_fn
        As for `BM25`.
    offline : bool
        Take the encoder from the Hub's cache alone. A benchmark that was loaded offline sets it.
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
        encoder: str | PathLike[str] = _MINILM,
        revision: str | None = None,
        pooling: str | None = None,
        within_label: bool = False,
        collate_fn: Collate | None = None,
        device: str | torch.device = "cpu",
        offline: bool = False,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        if tokenizer is None:
            raise ExplainerError(
                "Embedding reads text, and needs the tokenizer= that made these rows. For "
                "real-valued inputs, use InputSimilarity."
            )
        if encoder == _MINILM:
            revision, pooling = revision or _MINILM_REVISION, pooling or "mean"
        if pooling not in ("mean", "cls"):
            raise ExplainerError(f"Set pooling to 'mean' or 'cls', as {encoder} was trained.")
        self._tokenizer = tokenizer
        self._same: Any = (
            SameLabel(model, self.train_dataset, collate_fn=collate_fn) if within_label else None
        )
        self._encode = TextEncoder(str(encoder), revision, pooling, torch.device(device), offline)
        rows = batches(self._read_rows(collate_fn), 1024)
        self._rows = torch.cat([self._vectors(*batch) for batch in rows])

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor | None = None) -> Tensor:
        scores = self._vectors(test_data, targets) @ self._rows.T
        return within(self._same, scores, targets) if self._same else scores

    def self_influence(self, batch_size: int = 32) -> Tensor:
        return torch.ones(len(self._rows))

    def _vectors(self, inputs: Any, targets: Tensor | None) -> Tensor:
        rows = token_runs(self, inputs, targets)
        texts = [" ".join(decoded(self._tokenizer, ids) for ids in runs).strip() for runs in rows]
        return self._encode(texts)
