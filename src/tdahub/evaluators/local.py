"""A causal language model in this process."""

import copy
import inspect
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import nn

from tdahub.data.text.padding import IGNORE, length_classes, like_lengths
from tdahub.errors import EvaluatorError
from tdahub.evaluators.base import evaluating
from tdahub.evaluators.generative_model import Continuation, GenerativeModel, Tokens, joined_error
from tdahub.models.generation import answer_logits, answer_tokens
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import hash_tensors

# Of one batch, with each row's copy of the shared start.
_BATCH_TOKENS = 2560
_WORTH_SHARING = 8


class _Row(NamedTuple):
    ids: list[int]
    first: int  # the place of the output's first token


class LocalModel(GenerativeModel):
    """Runs the start that all texts share once, and their ends on its keys and values."""

    def __init__(self, model: nn.Module, tokenizer: Any, add_bos: bool | None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise EvaluatorError(
                "A local model needs its fast tokenizer: GenerativeEvaluator(model, tokenizer)."
            )
        config = getattr(model, "config", None)
        generates = getattr(model, "can_generate", lambda: True)()
        if not generates or getattr(config, "is_encoder_decoder", False):
            raise EvaluatorError(
                f"{type(model).__name__} is no causal language model. Load one with "
                "AutoModelForCausalLM."
            )
        self._model, self._tokenizer = model, copy.deepcopy(tokenizer.backend_tokenizer)
        # Post-processors add tokens, and trim the spaces from spans that show where a joint is.
        self._tokenizer.post_processor = None
        self._tokenizer.encode_special_tokens = False
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._limit = getattr(config, "max_position_embeddings", None)
        # transformers renamed this argument within version 5.
        taken = inspect.signature(model.forward).parameters
        self._cache_name = next((n for n in ("cache", "past_key_values") if n in taken), "")
        bos = tokenizer.bos_token_id
        if add_bos and bos is None:
            raise EvaluatorError("add_bos is set, and the tokenizer has no bos_token.")
        if add_bos is None:
            add_bos = tokenizer("a")["input_ids"][0] == bos
        self._lead = [bos] if add_bos else []

    def __repr__(self) -> str:
        return f"<{type(self._model).__name__}>"

    def _identity(self) -> Any:
        config = getattr(self._model, "config", None)
        return {
            "class": type(self._model).__qualname__,
            "weights": hash_tensors(self._model.state_dict()),
            "text": hash_json([config and config.to_json_string(), self._tokenizer.to_str()]),
            "lead": self._lead,
        }

    def _tokens(self, continuations: Sequence[Continuation]) -> list[Tokens]:
        rows = [self._encode(each) for each in continuations]
        found: dict[int, Tokens] = {}
        lengths = torch.tensor([len(row.ids) for row in rows])
        with evaluating(self._model) as device:
            shared, cache = self._shared_start(rows, device)
            for group in like_lengths(lengths, _BATCH_TOKENS, self._model):
                batch = group.tolist()
                scored = self._run([rows[index] for index in batch], shared, cache, device)
                found.update(zip(batch, scored, strict=True))
        return [found[index] for index in range(len(rows))]

    def _encode(self, continuation: Continuation) -> _Row:
        prompt, output = continuation
        encoded = self._tokenizer.encode(prompt + output)
        spans = encoded.offsets
        first = sum(end <= len(prompt) for _, end in spans) if prompt else 0
        if first == len(spans):
            raise EvaluatorError(f"The output {output!r:.40} has no tokens.")
        if spans[first][0] < len(prompt):
            raise joined_error(continuation)
        lead = self._lead
        if lead == encoded.ids[: min(first, 1)]:
            lead = []  # A chat template spells the start token itself.
        if not lead and not first:
            raise EvaluatorError(
                "The first token of a text has no probability. Give a prompt, or add_bos=True."
            )
        ids = lead + encoded.ids
        if self._limit and len(ids) > self._limit:
            raise EvaluatorError(
                f"A prompt and its output have {len(ids):,} tokens, and the model reads "
                f"{self._limit:,}. Nothing is cut: use fewer or shorter examples."
            )
        return _Row(ids, len(lead) + first)

    def _shared_start(self, rows: list[_Row], device: torch.device) -> tuple[int, Any]:
        """Return how many tokens need not run again, and their keys and values."""
        # The token before an output gives its first logits, so it always runs.
        start = commonprefix([row.ids[: row.first - 1] for row in rows])  # noqa: RUF071
        if len(rows) < 2 or len(start) < _WORTH_SHARING or not self._cache_name:
            return 0, None
        lengths = torch.tensor([len(start), max(len(row.ids) for row in rows)])
        if length_classes(lengths, self._model).diff():  # The start alone would be read otherwise.
            return 0, None
        body = getattr(self._model, "base_model", self._model)
        output = body(input_ids=torch.tensor([start], device=device), use_cache=True)
        cache = getattr(output, self._cache_name, None)
        # Recurrent layers have a state of another kind, which cannot be widened to a batch.
        kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [None])}
        if kinds - {"DynamicLayer", "DynamicSlidingWindowLayer"}:
            return 0, None
        return len(start), cache

    def _run(self, rows: list[_Row], shared: int, cache: Any, device: torch.device) -> list[Tokens]:
        width = len(rows[0].ids)
        ids = torch.zeros(len(rows), width, dtype=torch.long)
        targets, mask = torch.full_like(ids, IGNORE), torch.zeros_like(ids)
        for index, (row, first) in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = torch.tensor(row), 1
            targets[index, first : len(row)] = ids[index, first : len(row)]
        targets = targets[:, shared:].to(device)
        inputs = {"input_ids": ids[:, shared:].to(device), "attention_mask": mask.to(device)}
        if shared:
            cache = copy.deepcopy(cache)
            cache.batch_repeat_interleave(len(rows))
            inputs[self._cache_name] = cache
        logits = answer_logits(self._model, inputs, targets).cpu()
        scored: list[Tokens] = [[] for _ in rows]
        owners, tokens = (each.tolist() for each in answer_tokens(targets))
        for owner, token, each in zip(owners, tokens, logits, strict=True):
            log_prob = each.double().log_softmax(0)[token]
            if log_prob.isnan():
                raise EvaluatorError("The model's logits are NaN or infinite. Run it in float32.")
            scored[owner].append((token, float(log_prob)))
        return scored
