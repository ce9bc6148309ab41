"""From strings to the tokens that a model reads."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, zip_longest
from typing import Any
from unicodedata import east_asian_width

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from tdahub.data.examples import Examples
from tdahub.data.table import Table
from tdahub.data.text.chat import holds_chat
from tdahub.data.text.chat_template import ChatTemplate
from tdahub.data.text.examples import ANSWER, TAGS, TextExamples
from tdahub.data.text.padding import IGNORE
from tdahub.errors import DataError

_CHUNK = 1024
# A row's inputs by name, and whether it was truncated.
_Row = tuple[dict[str, list[Any]], bool]


def tokenize(
    table: Table,
    tokenizer: Any,
    *,
    generation: bool,
    where: str,
    head: str | None = None,
    special_tokens: bool = False,
) -> TextExamples:
    """Tokenise `table` for a model's `head`, up to the tokenizer's ``model_max_length`` a row.

    Text that spells a special token, such as [SEP], stays text unless `special_tokens` is set.
    """
    texts, encoder = table.texts, _Encoder(tokenizer, special_tokens)
    assert texts is not None
    encode = {
        "seq2seq_lm": encoder.translated,
        "multiple_choice": encoder.chosen,
        "token_classification": encoder.tagged,
    }.get(str(head), encoder.answered if generation else encoder.classified)
    if holds_chat(texts, generation):
        if encode != encoder.answered:
            raise DataError(f"The rows of {where} are conversations, which need head: causal_lm.")
        rows = [encoder.chatted(text, f"row {k} of {where}") for k, (text,) in enumerate(texts)]
    else:
        chunks = (table.take(slice(k, k + _CHUNK)) for k in range(0, len(table), _CHUNK))
        rows = [row for chunk in chunks for row in encode(chunk)]
    for index, (fields, _) in enumerate(rows):
        predicted = fields.get(ANSWER, fields.get(TAGS))
        if not fields["input_ids"] or (predicted is not None and {*predicted} <= {IGNORE}):
            raise DataError(
                f"Row {index} of {where} has no token to {'predict' if generation else 'read'}: "
                f"{list(texts[index])!r:.80}. Remove the row."
            )
    answers = None
    if head == "seq2seq_lm":
        answers = pad_sequence([torch.tensor(row.pop(ANSWER)) for row, _ in rows], True, IGNORE)
    return TextExamples(
        {
            name: torch.tensor(list(chain.from_iterable(fields[name] for fields, _ in rows)))
            for name in rows[0][0]
        },
        torch.tensor([len(fields["input_ids"]) for fields, _ in rows]),
        table.labels,
        torch.tensor([truncated for _, truncated in rows]),
        texts,
        tokenizer.pad_token_id,
        answers,
    )


def refuse_special_tokens(sets: Iterable[Examples], tokenizer: Any) -> None:
    """Refuse text that spells a special token, for a card that does not say how to read one."""
    plain = (rows for rows in sets if isinstance(rows, TextExamples) and not rows.is_chat)
    texts = "\n".join(text for rows in plain for row in rows.texts for text in row)
    if texts and (token := next((x for x in _special(tokenizer).values() if x in texts), None)):
        raise DataError(
            f"The rows spell the special token {token}. If it is meant, as in a chat template "
            "applied by hand, set model.args.special_tokens to true. If it is plain text, set it "
            "to false."
        )


def _special(tokenizer: Any) -> dict[int, str]:
    return {
        k: token.content for k, token in tokenizer.added_tokens_decoder.items() if token.special
    }


class _Encoder:
    """A method for each form of row."""

    def __init__(self, tokenizer: Any, special_tokens: bool) -> None:
        self._tokenizer, self._room = tokenizer, tokenizer.model_max_length
        self._special, self._reads_special = _special(tokenizer), special_tokens
        self._encode = partial(
            tokenizer,
            split_special_tokens=not special_tokens,
            return_attention_mask=False,
            verbose=False,
        )

    def classified(self, table: Any) -> Iterator[_Row]:
        return self._whole(table.texts)

    def _whole(self, texts: np.ndarray, **options: Any) -> Iterator[_Row]:
        """A long text loses its end; of a pair, the longer one does."""
        whole = self._encode(*texts.T.tolist(), **options)
        for index, row in enumerate(texts):
            if len(whole["input_ids"][index]) <= self._room:
                yield {name: values[index] for name, values in whole.items()}, False
            else:
                yield dict(self._encode(*row, truncation=True, **options)), True

    def chosen(self, table: Any) -> Iterator[_Row]:
        """Each choice is paired with the question, and padded to the row's longest."""
        for question, *choices in table.texts:
            pairs = np.array([[question, choice] for choice in choices], object)
            rows, cut = zip(*self._whole(pairs, return_attention_mask=True), strict=True)
            fills = dict.fromkeys(rows[0], 0) | {"input_ids": self._tokenizer.pad_token_id}
            columns = {
                name: list(zip_longest(*(row[name] for row in rows), fillvalue=fill))
                for name, fill in fills.items()
            }
            yield columns, any(cut)

    def tagged(self, table: Any) -> Iterator[_Row]:
        """Spaces part the words. A word's first token has its tag, and the others are skipped."""
        rows = self._whole(table.texts, return_offsets_mapping=True)
        for (text,), tags, (fields, cut) in zip(table.texts, table.labels, rows, strict=True):
            left, fields[TAGS] = dict(enumerate(tags.tolist())), []
            for start, end in fields.pop("offset_mapping"):
                word = text.count(" ", 0, end) if text[start:end].strip() else -1
                fields[TAGS].append(left.pop(word, IGNORE))
            yield fields, cut

    def translated(self, table: Any) -> Iterator[_Row]:
        """The encoder reads the prompt. It and the answer each lose their end, if they are long."""
        if not all(table.texts[:, 0]):
            raise DataError(
                "An encoder-decoder needs a prompt in every row, beside the answer. Name their "
                "columns with `input` and `label`."
            )
        prompts, answers = (self._whole(column[:, None]) for column in table.texts.T)
        for (prompt, long), (answer, longer) in zip(prompts, answers, strict=True):
            yield {"input_ids": prompt["input_ids"], ANSWER: answer["input_ids"]}, long or longer

    def answered(self, table: Any) -> Iterator[_Row]:
        tokenizer, texts = self._tokenizer, table.texts
        # As one string, so that the tokens at the joint are those that the model has seen there.
        joined = [prompt + _joint(prompt, text) + text for prompt, text in texts]
        encoded = self._encode(joined, add_special_tokens=False, return_offsets_mapping=True)
        # The first word needs something before it to have a probability.
        opening = tokenizer.bos_token_id if tokenizer.bos_token else tokenizer.eos_token_id
        for (prompt, _), ids, spans in zip(
            texts, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            asked = sum(end <= len(prompt) for _, end in spans) if prompt else 0
            opened = opening is None or (self._reads_special and {*ids[:1]} & self._special.keys())
            yield self._fitted([] if opened else [opening], ids, [IGNORE] * asked + ids[asked:])

    def chatted(self, stored: str, where: str) -> _Row:
        """What follows the last answer is of no use, and is dropped."""
        ids, learnt = ChatTemplate(self._tokenizer, self._special, stored, where).tokens()
        used = max((k + 1 for k, flag in enumerate(learnt) if flag), default=0)
        return self._fitted([], ids[:used], [ids[k] if learnt[k] else IGNORE for k in range(used)])

    def _fitted(self, lead: list[int], ids: list[int], targets: list[int]) -> _Row:
        """A long row loses the start of its prompt and then, if it must, the end of its answer."""
        room = self._room - len(lead)
        asked = next((k for k, token in enumerate(targets) if token != IGNORE), len(ids))
        end = min(len(ids), asked + room - min(asked, room // 2))
        kept = slice(max(0, end - room), end)
        targets = [IGNORE] * len(lead) + targets[kept]
        targets[:1] = [IGNORE] * len(targets[:1])
        return {"input_ids": lead + ids[kept], ANSWER: targets}, len(ids) > room


def _joint(prompt: str, answer: str) -> str:
    """Return the space that goes between the two, unless one has it or its script has none."""
    edges = prompt[-1:].strip() + answer[:1].strip()
    return " " * (len(edges) == 2 and not any(east_asian_width(c) in "WF" for c in edges))
