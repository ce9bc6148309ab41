"""From strings to the tokens that a model reads."""

from collections.abc import Iterator
from itertools import chain
from typing import Any
from unicodedata import east_asian_width

import numpy as np
import torch

from tdahub.data.table import Table
from tdahub.data.text.examples import ANSWER, TextExamples
from tdahub.data.text.padding import IGNORE
from tdahub.errors import DataError

_CHUNK = 1024
# A row's inputs by name, and whether it was truncated.
_Row = tuple[dict[str, list[int]], bool]


def tokenize(table: Table, tokenizer: Any, *, generation: bool, where: str) -> TextExamples:
    """Tokenise `table`, up to the tokenizer's ``model_max_length`` a row."""
    texts = table.texts
    assert texts is not None
    encode = _answered if generation else _classified
    rows = [
        row
        for start in range(0, len(texts), _CHUNK)
        for row in encode(texts[start : start + _CHUNK], tokenizer)
    ]
    for index, (fields, _) in enumerate(rows):
        if max(fields[ANSWER if generation else "input_ids"], default=IGNORE) == IGNORE:
            raise DataError(
                f"Row {index} of {where} has no token {'to predict' if generation else 'to read'}: "
                f"{list(texts[index])!r:.80}. Remove the row."
            )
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
    )


def _classified(texts: np.ndarray, tokenizer: Any) -> Iterator[_Row]:
    """A long text loses its end; of a pair, the longer one does."""
    # Text that spells a special token, such as [SEP], stays text.
    options = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
    whole = tokenizer(*texts.T.tolist(), **options)
    for index, row in enumerate(texts):
        if len(whole["input_ids"][index]) <= tokenizer.model_max_length:
            yield {name: values[index] for name, values in whole.items()}, False
        else:
            yield dict(tokenizer(*row, truncation=True, **options)), True


def _answered(texts: np.ndarray, tokenizer: Any) -> Iterator[_Row]:
    """A long row loses the start of its prompt and then, if it must, the end of its answer."""
    joined = [prompt + _joint(prompt, answer) + answer for prompt, answer in texts]
    # As one string, so that the tokens at the joint are those that the model has seen there.
    encoded = tokenizer(
        joined,
        add_special_tokens=False,
        split_special_tokens=True,
        return_offsets_mapping=True,
        verbose=False,
    )
    # The first word needs something before it to have a probability.
    opening = tokenizer.bos_token_id if tokenizer.bos_token else tokenizer.eos_token_id
    lead = [] if opening is None else [opening]
    room = tokenizer.model_max_length - len(lead)
    for (prompt, _), ids, spans in zip(
        texts, encoded["input_ids"], encoded["offset_mapping"], strict=True
    ):
        asked = sum(end <= len(prompt) for _, end in spans) if prompt else 0
        answer = ids[asked:][: room - min(asked, room // 2)]
        context = lead + ids[max(0, asked + len(answer) - room) : asked]
        targets = [IGNORE] * len(context) + answer
        targets[:1] = [IGNORE] * len(targets[:1])
        yield {"input_ids": context + answer, ANSWER: targets}, len(ids) > room


def _joint(prompt: str, answer: str) -> str:
    """Return the space that goes between the two, unless one has it or its script has none."""
    edges = prompt[-1:].strip() + answer[:1].strip()
    return " " * (len(edges) == 2 and not any(east_asian_width(c) in "WF" for c in edges))
