"""The trivial learner for language models: counts of which token follows which."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from tdahub.data.batches import Inputs, batches, take
from tdahub.data.text.padding import IGNORE
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Explainer, reads_queries, row_indices
from tdahub.gradients.budget import count, positive
from tdahub.gradients.text_rows import are_answers, is_text

_MIX = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses nothing


class NgramLearner(Explainer):
    """The derivative of the query's log-probability in a row's weight, under an n-gram model.

    The model counts the answers' tokens. After a context seen ``c`` times, a token that followed
    it ``m`` times has the probability ``(m + prior × p) / (c + prior)``, where ``p`` is that after
    a context one token shorter. At the last, all tokens are equally likely.

    Parameters
    ----------
    order : int
        The longest run of tokens that is counted.
    prior : float
    """

    query_block_size = 256
    has_token_scores = True

    def __init__(
        self, model: nn.Module, train_dataset: Any, *, order: int = 2, prior: float = 100.0
    ) -> None:
        super().__init__(model, train_dataset)
        self._order, self._prior = count("order", order), positive("prior", prior)
        rows = self._read_rows()
        inputs, targets = take(rows, torch.tensor([0]))
        if not (is_text(inputs) and are_answers(targets)):
            raise ExplainerError("NgramLearner counts the tokens of answers, and these are none.")
        # A causal model does not predict a row's first token, as an encoder-decoder does.
        self._first = int(getattr(rows, "is_one_sequence", True))
        parts, start, self._length = [], 0, 0
        for _, answers in batches(rows, 1024):
            row, position, keys = self._terms(answers)
            parts.append((row + start, position, keys))
            start, self._length = start + len(answers), max(self._length, answers.shape[1])
        self._row, self._position, keys = map(np.concatenate, zip(*parts, strict=True))
        self._keys, columns, self._counts = np.unique(keys, return_inverse=True, return_counts=True)
        self._tokens = len(np.unique(keys[:, 0, 1])) + 1  # one stands for all unseen ones
        self._columns = columns.reshape(keys.shape)

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        return self._scores(targets, self._row, len(self.train_dataset))

    def explain_tokens(self, test_data: Any, targets: Any, rows: Any = None) -> Tensor:
        size, places = len(self.train_dataset), self._row * self._length + self._position
        scores = self._scores(torch.as_tensor(targets), places, size * self._length)
        return scores.unflatten(1, (size, -1))[:, row_indices(rows, size)]

    def _scores(self, targets: Tensor, owners: np.ndarray, size: int) -> Tensor:
        """Return ``[B, size]``: the training tokens' derivatives, summed by their `owners`."""
        query, _, keys = self._terms(targets)
        columns = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        is_seen = self._keys[columns] == keys
        counts = self._counts[columns] * is_seen
        slopes, probability = np.zeros(keys.shape), np.full(len(keys), 1 / self._tokens)
        for n in range(self._order):
            total = counts[:, n, 0] + self._prior
            probability = (counts[:, n, 1] + self._prior * probability) / total
            slopes *= (self._prior / total)[:, None, None]
            slopes[:, n, 0], slopes[:, n, 1] = -probability / total, 1 / total
        slopes *= is_seen / probability[:, None, None]
        asked = self._summed(slopes, query, columns, len(targets))
        counted = self._summed(np.ones(self._columns.shape), owners, self._columns, size)
        return torch.from_numpy((asked @ counted.T).toarray())

    def _summed(self, values: Any, owners: Any, columns: Any, size: int) -> sparse.csr_array:
        places = owners.repeat(2 * self._order), columns.ravel()
        return sparse.csr_array((values.ravel(), places), (size, len(self._keys)))

    def _terms(self, targets: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row and position of each of ``L`` predicted tokens, and ``[L, order, 2]``.

        Those are hashes of its context of each length, without and with the token itself.
        """
        row, position = (targets[:, self._first :].cpu() != IGNORE).numpy().nonzero()
        position = position + self._first
        padded = nn.functional.pad(targets.cpu().long(), (self._order, 0), value=IGNORE)
        runs = padded.numpy()[
            row[:, None], position[:, None] + self._order - np.arange(self._order)
        ]
        tokens = (runs - IGNORE + 1).astype(np.uint64)  # the token, and then backwards
        contexts = np.ones_like(tokens)
        for n in range(1, self._order):
            contexts[:, n] = _hashed(contexts[:, n - 1], 2 * tokens[:, n])
        return row, position, np.stack([contexts, _hashed(contexts, 2 * tokens[:, :1] + 1)], 2)


def _hashed(before: np.ndarray, token: np.ndarray) -> np.ndarray:
    mixed = (before * _MIX + token) * _MIX
    return np.asarray(mixed ^ (mixed >> np.uint64(32)))
