"""An output's log-probabilities, from a reply that echoes its prompt. Any doubt is an error."""

import math
from itertools import accumulate, pairwise
from typing import Any

from pydantic import BaseModel, Field, StrictFloat, ValidationError

from tdahub.errors import EvaluatorError
from tdahub.evaluators.generative_model import Continuation, Tokens, joined_error

NEEDS = (
    "It must answer /completions with echo=true and the log-probabilities of the prompt's own "
    "tokens, as llama-cpp-python, vLLM and SGLang do. Chat endpoints and llama.cpp's own server "
    "do not."
)
_ROUNDING = 1e-3
_PLACEHOLDER = -9999  # stands for a log-probability that the server did not work out


class _LogProbs(BaseModel):
    tokens: list[str] = Field(min_length=1)
    token_logprobs: list[StrictFloat | None]
    text_offset: list[int] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(BaseModel):
    text: str
    logprobs: _LogProbs
    finish_reason: str | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = Field(None, ge=0)


class _Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1, max_length=1)
    usage: _Usage | None = None


class Echo:
    """The reply to a request to go on from `text` by one token.

    That token is asked for as a check. A server that pairs each token with the distribution
    *after* it, as llama-cpp-python does for a model without a start token, has none left for it.

    Attributes
    ----------
    stopped : bool
        The model ended the text at once, so this reply cannot show such a shift.
    """

    def __init__(self, body: bytes, text: str, server: str) -> None:
        self._text, self._server = text, server
        try:
            reply = _Reply.model_validate_json(body)
        except ValidationError:
            reply = None  # Raised outside the handler, which would quote the body.
        if reply is None:
            raise EvaluatorError(f"{server} gave no log-probabilities. {NEEDS}")
        choice = reply.choices[0]
        if not choice.text.startswith(text):
            raise EvaluatorError(f"{server} did not echo the prompt. {NEEDS}")
        self._given, added = choice.logprobs, choice.text[len(text) :]
        self.stopped = not added and choice.finish_reason == "stop"
        counted = reply.usage and reply.usage.completion_tokens
        self._offsets = self._prompt_offsets(counted or int(bool(added)))

    def output(self, continuation: Continuation) -> Tokens:
        """Return the tokens of the output that `text` ends in."""
        offsets, boundary = self._offsets, len(continuation.prompt)
        first = sum(offset < boundary for offset in offsets)
        if not self._spells(offsets, max(first - 1, 0)):
            raise self._misaligned("its tokens do not spell the text that was sent")
        if offsets[first] != boundary or first == len(offsets) - 1:
            if not first:
                raise EvaluatorError(f"{self._server} did not echo the prompt's tokens. {NEEDS}")
            raise joined_error(continuation)
        return [
            (self._name(index), self._log_prob(index)) for index in range(first, len(offsets) - 1)
        ]

    def _prompt_offsets(self, generated: int) -> list[int]:
        """Return where in `text` each of its tokens starts, and then its length."""
        given, size = self._given, len(self._text)
        ends = list(accumulate(map(len, given.tokens), initial=0))
        offsets = given.text_offset or [-1]  # which is what SGLang gives for every token
        starts = offsets if max(offsets) >= 0 else ends[:-1]
        self._by_length = starts == ends[:-1]
        lists = (starts, given.token_logprobs, given.top_logprobs or starts)
        if any(len(each) != len(given.tokens) for each in lists) or starts != sorted(starts):
            raise self._misaligned("its lists of tokens, offsets and values do not match")
        direct = [*(start for start in starts if start < size), size]
        if direct[0] == 0 and self._spells(direct, 0):
            if len(starts) - len(direct[:-1]) < generated and not self.stopped:
                raise self._misaligned(
                    "they are shifted by a token, as the generated one has none. With "
                    "llama-cpp-python, use a model that begins every text with a start token "
                    "(tokenizer.ggml.add_bos_token)"
                )
            return direct
        # A start token or a chat template's markers move all later offsets: count from the end.
        count = len(starts) - generated
        if count < 1:
            raise EvaluatorError(f"{self._server} did not echo the prompt's tokens. {NEEDS}")
        end = starts[count] if generated else starts[-1] + len(given.tokens[-1])
        return [*(start - end + size for start in starts[:count]), size]

    def _spells(self, offsets: list[int], first: int) -> bool:
        """Return whether the tokens from `first` on are the text at their `offsets`."""
        tokens = self._given.tokens[first:]
        for token, (start, end) in zip(tokens, pairwise(offsets[first:]), strict=False):
            span = self._text[max(start, 0) : max(end, 0)]
            if token == span or (start < 0 and token.endswith(span)):
                continue
            # Servers write a part of a character as nothing, as U+FFFD or as its bytes.
            partial = token.startswith("bytes:") or token.replace("\ufffd", "") in span
            if token and self._by_length:  # such a token's length is not that of its text
                return False
            if not partial or self._text[max(start, 0) : end + 1].isascii():
                return False
        return True

    def _name(self, index: int) -> str:
        """Tell tokens apart: those that are part of a character all look alike."""
        token, (start, end) = self._given.tokens[index], self._offsets[index : index + 2]
        touched = self._text[start : max(end, start + 1)]
        return token if token == touched else f"{token}\0{touched}"

    def _log_prob(self, index: int) -> float:
        token, value = self._given.tokens[index], self._given.token_logprobs[index]
        if value is None or not _PLACEHOLDER < value <= _ROUNDING:
            advice = NEEDS if index else "The first token of a text has none: give a prompt."
            raise EvaluatorError(
                f"{self._server} gave {value} in place of the log-probability of one of the "
                f"output's tokens. {advice}"
            )
        top: Any = self._given.top_logprobs and self._given.top_logprobs[index]
        listed = top.get(token) if top and token.isascii() else None
        if token and listed is not None and not math.isclose(listed, value, abs_tol=_ROUNDING):
            raise self._misaligned("token_logprobs and top_logprobs disagree")
        return min(value, 0.0)

    def _misaligned(self, why: str) -> EvaluatorError:
        return EvaluatorError(f"{self._server} gave misaligned log-probabilities: {why}.")
