"""A conversation in a model's chat template, and which of its tokens are the assistant's."""

import inspect
import re
from datetime import date
from functools import cached_property
from itertools import compress
from os.path import commonprefix
from typing import Any

from tdahub.data.rows import notice_once
from tdahub.data.text.chat import ASSISTANT, REASONING, Conversation, Message
from tdahub.errors import ConfigError, DataError

_MARK = "\ue000"  # of private use, so that no template has it
# Some templates write today's date, which would change a benchmark's tokens overnight.
_NOW, _TODAY = re.compile(r"""strftime_now\(("[^"]*"|'[^']*')\)"""), date(2025, 1, 1)
_GENERATION = re.compile(r"\{%-?\s*generation\s*-?%\}")
_OTHER_TEMPLATE = "give model.args.chat_template one that"
_Span = tuple[int, int]


class ChatTemplate:
    """The template of `tokenizer`, whose `special` tokens are by id, applied to a `stored` row."""

    def __init__(self, tokenizer: Any, special: dict[int, str], stored: str, where: str) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                "The rows are conversations, and the model has no chat template. Choose its "
                "instruction-tuned version, or give it one as model.args.chat_template."
            )
        self._tokenizer, self._special, self._where = tokenizer, special, where
        self._chat, self._is_first_format = Conversation.parse(stored), stored.startswith("[")
        template = tokenizer.get_chat_template(tools=self._chat.tools)
        self._template = _NOW.sub(lambda call: _TODAY.strftime(call[1]), template)
        if variables := self._chat.variables:
            options = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
            if taken := (variables.keys() & options) - {"documents"}:
                raise DataError(f"{min(taken)!r} in {where} is no template's variable. Remove it.")
        if self._chat.tools and "tools" not in template:
            notice_once("The model's chat template does not write the tools that the rows offer.")

    def tokens(self) -> tuple[list[int], list[bool]]:
        """Return the ids, and whether each is learnt."""
        messages, answers = self._chat.messages, self._chat.answers
        if self._is_first_format:
            messages = [{"content": ""} | message for message in messages]
        text = self._written(messages)
        # As in transformers, a special token that a message spells is read as that token.
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        encoded = self._tokenizer(text, return_offsets_mapping=True, **options)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        if self._is_first_format:
            spans = [self._first_format_span(messages, turn, text) for turn in answers]
            return ids, self._covered(spans, text, ids, offsets)
        is_marked = _GENERATION.search(self._template)
        if is_marked and len(answers) == sum(turn["role"] == ASSISTANT for turn in messages):
            learnt = self._own_mask()
        else:
            learnt = self._covered([self._span(k, text) for k in answers], text, ids, offsets)
            if is_marked:  # The mask also covers the turns that are not learnt.
                learnt = [x and y for x, y in zip(learnt, self._own_mask(), strict=True)]
        self._require_written(text, "".join(text[a:b] for a, b in compress(offsets, learnt)))
        return ids, learnt

    def _written(self, messages: list[Message], **options: Any) -> Any:
        options = {"tokenize": False, "tools": self._chat.tools} | options
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, **options, **self._chat.variables or {}
            )
        except Exception as error:  # a template raises what it likes
            raise DataError(f"The model's chat template refuses {self._where}: {error}") from error

    def _own_mask(self) -> list[bool]:
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        found = self._written(self._chat.messages, tokenizer_kwargs={"verbose": False}, **options)
        return [bool(flag) for flag in found["assistant_masks"]]

    def _require_written(self, text: str, learnt: str) -> None:
        """Refuse a template that skips a role or a tool call. It may shorten earlier answers."""
        messages = self._chat.messages
        for turn, message in enumerate(messages):
            calls = message.get("tool_calls", []) if turn in self._chat.answers else []
            parts = [("tool call", call["function"]["name"], learnt) for call in calls]
            if message["role"] != ASSISTANT or turn == len(messages) - 1:
                parts += [(key, str(message.get(key, "")), text) for key in ("content", *REASONING)]
            for what, part, written in parts:
                # By its words, since a template may trim or escape it.
                words = set() if part.strip() in written else set(re.findall(r"[^\W_]+", part))
                if 2 * sum(word not in written for word in words) > len(words):
                    raise DataError(
                        f"The model's chat template leaves out the {what} of the {message['role']} "
                        f"in {self._where}: {part!r:.60}. Remove it from the rows, or "
                        f"{_OTHER_TEMPLATE} writes it."
                    )

    def _span(self, turn: int, text: str) -> _Span:
        """Return where a turn is in `text`: what it adds to the prompt that asks for it."""
        messages = self._chat.messages
        through = text if turn == len(messages) - 1 else self._written(messages[: turn + 1])
        start = self._start(turn, text)
        answer = through[start if through is text else self._start(turn, through) :]
        answer = answer.removesuffix(self._trailer).rstrip()
        closing = self._closing(answer)
        body = answer[: len(answer) - len("".join(closing))]
        # Once a user has replied, a template may drop a stretch of the answer: its reasoning.
        kept = _common(body, text[start:])
        ends = (body[k:] for k in range(kept, len(body)) if text.startswith(body[k:], start + kept))
        rest = next(ends, "")
        if kept < len(body) and not rest:
            raise self._unclear()
        end, inner = start + kept + len(rest), "".join(closing[:-1])
        return start, end + len(inner) * text.startswith("".join(closing), end)

    def _start(self, turn: int, text: str) -> int:
        """Return where the prompt that asks for a turn ends in `text`."""
        before = self._chat.messages[:turn]
        if before and "add_generation_prompt" in self._template:
            prompt = self._written(before, add_generation_prompt=True)
            if text.startswith(prompt):
                return len(prompt)
            history = prompt[: _common(prompt, self._written(before))]
        else:
            prompt = self._written([*before, {"role": ASSISTANT, "content": _MARK}])
            prompt = prompt.partition(_MARK)[0]
            history = prompt.rstrip()
        start = len(history)
        if not text.startswith(history):
            # The earlier turns were rewritten, so count the special token that came last.
            token = max(self._special.values(), key=history.rfind, default=_MARK)
            after, rest = text.split(token, history.count(token))[-1], history.rpartition(token)[2]
            if not after.startswith(rest):
                raise self._unclear()
            start = len(text) - len(after) + len(rest)
        # The prompt may open a block of reasoning, which the turn then lacks.
        opening = commonprefix([prompt[len(history) :], text[start:]])  # noqa: RUF071
        return start + len(re.sub(r"<[^<>\s]*$", "", opening))

    @cached_property
    def _trailer(self) -> str:
        """What follows the last turn, in a template that always asks for another."""
        if "add_generation_prompt" in self._template:
            return ""
        turns = [{"role": "user", "content": "Hi"}, {"role": ASSISTANT, "content": _MARK}]
        after = self._written(turns).partition(_MARK)[2].lstrip()
        return next((after[len(x) :] for x in self._special.values() if after.startswith(x)), "")

    def _closing(self, answer: str) -> list[str]:
        """Return the special tokens that end an answer, each with the white space before it."""
        found: list[str] = []
        while token := next((x for x in self._special.values() if answer.endswith(x)), None):
            rest = answer.removesuffix(token).rstrip()
            answer, found = rest, [answer[len(rest) :], *found]
        return found

    def _unclear(self) -> DataError:
        return DataError(
            f"The model's chat template rewrites the turns of {self._where}, so that its answers "
            f"cannot be found. Give each answer a row of its own, or {_OTHER_TEMPLATE} marks them "
            "with {% generation %}."
        )

    def _first_format_span(self, messages: list[Message], turn: int, text: str) -> _Span:
        """Format 1 replaced the turn by a mark, and learnt what then differed."""
        marked = [*messages[:turn], {"role": ASSISTANT, "content": _MARK}, *messages[turn + 1 :]]
        start = _common(text, other := self._written(marked))
        return start, len(text) - _common(text[start:][::-1], other[::-1])

    def _covered(
        self, spans: list[_Span], text: str, ids: list[int], offsets: list[_Span]
    ) -> list[bool]:
        """Flag the tokens of each span, and the special token that ends its turn."""
        learnt = [False] * len(ids)
        for first, last in spans:
            said = [k for k, (start, end) in enumerate(offsets) if end > first and start < last]
            after = said[-1] + 1 if said else len(ids)
            visible = (k for k in range(after, len(ids)) if text[slice(*offsets[k])].strip())
            if (closing := next(visible, None)) is not None and ids[closing] in self._special:
                said += range(after, closing + 1)
            for place in said:
                learnt[place] = True
        return learnt


def _common(first: str, second: str) -> int:
    """Return how many characters the two start with alike."""
    return len(commonprefix([first, second]))  # noqa: RUF071
