"""Conversations, in OpenAI's form or ShareGPT's. A table holds each as one string of JSON."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from tdahub.errors import DataError, suggest

Message = dict[str, Any]

ASSISTANT = "assistant"
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "ipython")
_OTHER_NAMES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "function_call": ASSISTANT}
_OTHER_NAMES |= {"observation": "tool", "function": "tool"}
# Keys with which trainers let a turn say that it is not learnt.
_SWITCHES = ("weight", "train", "loss")
_FORM = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'


@dataclass(frozen=True)
class Conversation:
    """What a chat template gets. Of the `messages`, the `answers` are learnt."""

    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None

    @classmethod
    def parse(cls, stored: str) -> Self:
        if isinstance(found := json.loads(stored), dict):
            return cls(**found)
        # Format 1 stored the messages alone.
        return cls(
            found, [k for k, x in enumerate(found) if _is_answer(x) and x.get("weight") != 0]
        )

    @property
    def is_rich(self) -> bool:
        """Whether it has tools, their calls or reasoning, which not every template writes."""
        return bool(self.tools) or any({"tool_calls", *REASONING} & {*x} for x in self.messages)


def holds_chat(texts: np.ndarray, generation: bool) -> bool:
    """Other rows for generation have two texts: a prompt, which may be empty, and an answer."""
    return generation and texts.shape[1] == 1


def conversation(
    prompt: list[Any],
    rest: Any,
    where: str,
    *,
    system: str = "",
    tools: Any = None,
    variables: Any = None,
) -> str:
    """Return the turns of a `prompt` and the `rest` as a table holds them, or refuse them."""
    if not isinstance(rest, list) or not all(isinstance(turn, dict) for turn in prompt + rest):
        raise DataError(f"The messages in {where} must be like {_FORM}, not {rest!r:.80}.")
    messages = [_message(turn, where) for turn in prompt + rest]
    if system.strip() and messages[:1] != (opening := [{"role": "system", "content": system}]):
        messages = opening + messages
    answers = [
        turn
        for turn, message in enumerate(messages)
        if turn >= len(messages) - len(rest)
        and _is_answer(message)
        and all(message.get(key, 1) for key in _SWITCHES)
    ]
    if not answers:
        raise DataError(
            f"The messages in {where} have no answer with the role {ASSISTANT!r}, so there is "
            "nothing to train on. Mend or remove the row."
        )
    tools = [_tool(tool) for tool in tools] if isinstance(tools, list) else tools or []
    if not isinstance(tools, list) or not all(
        isinstance(x, dict) for x in [*tools, variables or {}]
    ):
        raise DataError(
            f"In {where}, tools must be a list of objects, and chat_template_kwargs one object. "
            "Mend the row, or list the column under `ignore`."
        )
    found = Conversation(messages, answers, tools or None, variables or None)
    return json.dumps(vars(found), ensure_ascii=False)


def _message(given: Message, where: str) -> Message:
    """Return a turn in the form that templates expect. All else stays as it was written."""
    names = {} if "role" in given else {"from": "role", "value": "content"}
    message = {names.get(k, k): value for k, value in given.items() if value not in (None, [])}
    said, content = str(message.get("role", "")).strip().lower(), message.get("content")
    calls = _parsed(message.pop("function_call", None) or message.get("tool_calls"))
    if said == "function_call":
        calls, content = _parsed(content), ""
    elif isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        content = "".join(str(part["text"]) for part in content)
    elif content is None and calls:
        content = ""
    is_result = _OTHER_NAMES.get(said, said) in ("tool", "ipython") and content is not None
    if not said or not (isinstance(content, str) or is_result):
        raise DataError(f"The messages in {where} must be like {_FORM}, not {given!r:.80}.")
    # A template writes any role as it is spelt, and a misspelt answer would not be trained on.
    if (role := _OTHER_NAMES.get(said, said)) not in _ROLES:
        raise DataError(
            f"A message in {where} has the unknown role {said!r:.60}. {suggest(said, _ROLES)}"
        )
    if odd := [key for key in _SWITCHES if message.get(key, 1) not in (0, 1)]:
        raise DataError(f"The {odd[0]!r} of a message in {where} must be 0 or 1.")
    message |= {"role": role, "content": content}
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, where) for call in calls]
    return message


def _call(given: Any, where: str) -> dict[str, Any]:
    """OpenAI's arguments are a string of JSON, which a template would quote a second time."""
    function = call = _tool(given)
    with suppress(TypeError, KeyError):
        function = call["function"]
        arguments = _parsed(function.get("arguments") or {})
        if isinstance(function["name"], str) and isinstance(arguments, dict):
            return call | {"function": function | {"arguments": arguments}}
    raise DataError(
        f"A tool call in {where} needs a name, and arguments that are an object of JSON, not "
        f"{function!r:.80}."
    )


def _tool(given: Any) -> Any:
    """Wrap a bare function, as ShareGPT has its tools and calls."""
    given = _parsed(given)
    is_bare = isinstance(given, dict) and "name" in given and "function" not in given
    return {"type": "function", "function": given} if is_bare else given


def _parsed(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _is_answer(message: Message) -> bool:
    return message["role"] == ASSISTANT and bool(
        _said(message).strip() or message.get("tool_calls")
    )


def readable(stored: str) -> tuple[str, str]:
    """Return a conversation for people: what leads up to its last answer, and that answer."""
    chat = Conversation.parse(stored)
    *before, answer = chat.messages[: chat.answers[-1] + 1]
    return "\n".join(f"{turn['role']}: {_said(turn)}" for turn in before), _said(answer)


def _said(message: Message) -> str:
    calls = message.get("tool_calls")
    return message.get("content") or (json.dumps(calls, ensure_ascii=False) if calls else "")


def first_format_conversation(parts: Iterable[list[Message]]) -> str:
    """Return a row's lists of messages as format 1 held them, for a bundle of the Hub's rows."""
    messages = [turn | {"role": turn["role"].strip().lower()} for part in parts for turn in part]
    return normalize("NFC", json.dumps(messages, ensure_ascii=False, sort_keys=True, default=str))
