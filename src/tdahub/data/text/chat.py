"""Conversations. A table holds each as one JSON string, and the model's template writes it out."""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any
from unicodedata import normalize

import numpy as np

from tdahub.config.names import suggest
from tdahub.errors import ConfigError, DataError

MESSAGES = "messages"  # the usual name of the column
_ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", _ASSISTANT, "tool", "function", "ipython")
_MARK = "\ue000"  # of private use, so that no template has it
# Some templates write today's date, which would change a benchmark's tokens overnight.
_NOW, _TODAY = re.compile(r"""strftime_now\(("[^"]*"|'[^']*')\)"""), date(2025, 1, 1)
_FORM = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'


def holds_chat(texts: np.ndarray, generation: bool) -> bool:
    """Other rows for generation have two texts: a prompt, which may be empty, and an answer."""
    return generation and texts.shape[1] == 1


def conversation(messages: Any, where: str) -> str:
    """Return a list of messages as a table holds it, or refuse it."""
    messages = _without_nulls(messages)
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise DataError(f"The messages in {where} must be like {_FORM}, not {messages!r:.80}.")
    for message in messages:
        # A template writes any role as it is spelt, and a misspelt answer would not be trained on.
        message["role"] = message["role"].strip().lower()
        if message["role"] not in _ROLES:
            raise DataError(
                f"A message in {where} has the unknown role {message['role']!r:.60}. "
                f"{suggest(message['role'], _ROLES)}"
            )
    if not any(map(_is_answer, messages)):
        raise DataError(
            f"The messages in {where} have no answer with the role {_ASSISTANT!r}, so there is "
            "nothing to train on. Mend or remove the row."
        )
    return normalize("NFC", json.dumps(messages, ensure_ascii=False, sort_keys=True, default=str))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every record each field that any has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_list = isinstance(value, list | tuple | np.ndarray)
    return list(map(_without_nulls, value)) if is_list else value


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content", "" if "tool_calls" in message else None), str)


def _is_answer(message: dict[str, Any]) -> bool:
    said = message.get("content", "").strip() or message.get("tool_calls")
    return message["role"] == _ASSISTANT and bool(said) and message.get("weight") != 0


def readable(stored: str) -> tuple[str, str]:
    """Return a conversation for people: what leads up to its last answer, and that answer."""
    messages = json.loads(stored)
    last = max(turn for turn, message in enumerate(messages) if _is_answer(message))
    turns = [f"{message['role']}: {message.get('content', '')}" for message in messages[:last]]
    return "\n".join(turns), messages[last].get("content", "")


def rendered(stored: str, tokenizer: Any) -> tuple[str, list[tuple[int, int]]]:
    """Return a conversation in the model's template, and where the assistant's turns are in it.

    Few templates say where they are. So each turn is replaced by a mark, and is what then differs.
    """
    messages = [{"content": ""} | message for message in json.loads(stored)]
    text, spans = _written(messages, tokenizer), []
    for turn in (turn for turn, message in enumerate(messages) if _is_answer(message)):
        marked = [*messages[:turn], {"role": _ASSISTANT, "content": _MARK}, *messages[turn + 1 :]]
        other = _written(marked, tokenizer)
        start = _common(text, other)
        spans.append((start, len(text) - _common(text[start:][::-1], other[::-1])))
    return text, spans


def _common(first: str, second: str) -> int:
    """Return how many characters the two start with alike."""
    differing = (k for k, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _written(messages: list[dict[str, Any]], tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise ConfigError(
            "The rows are conversations, and the model has no chat template. Choose its "
            "instruction-tuned version, or give the rows as a prompt and a completion."
        )
    try:
        template = _NOW.sub(lambda call: _TODAY.strftime(call[1]), tokenizer.chat_template)
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    except Exception as error:  # a template raises what it likes
        raise DataError(
            f"The model's chat template refuses the conversation {messages!r:.120}: {error}"
        ) from error
