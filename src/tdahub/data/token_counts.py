"""Rows that a count of tokens decides: those within ``max_tokens``, and ``blocks`` of lines."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np
import torch

from tdahub.config.dataset import Blocks, DatasetSpec
from tdahub.data.decoding import run_of, shuffled_part
from tdahub.data.roles import Roles
from tdahub.data.rows import Rows
from tdahub.data.table import Fields, Table, ragged
from tdahub.data.text.examples import ANSWER
from tdahub.errors import DataError

_LINES_AT_ONCE = 1024
# Decodes the rows of one source that a spec takes.
Decode = Callable[[DatasetSpec], Table]


class Transformer(Protocol):
    """What counts the tokens: see `tdahub.models.transformer`."""

    @property
    def args(self) -> Any: ...

    @property
    def tokenizer(self) -> Any: ...

    def examples(self, table: Table, where: str) -> Any: ...


def fitting(rows: Rows, spec: DatasetSpec, decode: Decode, model: Transformer | None) -> Rows:
    """Return the rows within ``spec.max_tokens``, at least as far as `offset` and `limit` reach."""
    assert spec.max_tokens
    model = _that_reads(spec.max_tokens, model, f"max_tokens of {spec}")
    wanted = tried = spec.offset + (spec.limit or len(rows))
    while True:
        table = decode(spec.model_copy(update={"offset": 0, "limit": tried, "part": None}))
        tokens = model.examples(table, str(spec))
        # Of an encoder-decoder's row only the prompt counts, and of choices the longest.
        fits = ((tokens.lengths <= spec.max_tokens) & ~tokens.truncated).numpy()
        if fits.sum() >= wanted or tried >= len(rows):
            break
        tried *= 4
    if fits.sum() <= spec.offset:
        raise DataError(
            f"{fits.sum():,} rows of {spec} have at most {spec.max_tokens:,} tokens, which leaves "
            "none to take. Raise max_tokens, or lower any offset."
        )
    assert table.places is not None
    return replace(rows, places=table.places[fits])


def in_blocks(
    rows: Rows, spec: DatasetSpec, roles: Roles, decode: Decode, model: Transformer | None
) -> Table:
    """Return the blocks that `offset`, `limit` and `part` take, as tokens that are all learnt."""
    assert spec.blocks
    model = _that_reads(spec.blocks.size, model, f"blocks.size of {spec}")
    columns = roles.inputs + roles.labels
    if model.args.head != "causal_lm" or roles.chat or len(columns) != 1:
        raise DataError(
            f"blocks needs head: causal_lm and one column of plain text, and {spec} gives "
            f"{columns} to head: {model.args.head}. Name the column with `input`, or remove blocks."
        )
    lines = rows.strings(columns[0], trimmed=False).to_pylist()
    stop = spec.limit and spec.offset + spec.limit
    blocks = ragged(list(islice(_blocks(lines, spec.blocks, model), stop)))
    if not len(blocks):
        raise DataError(
            f"{spec} fills no block of {spec.blocks.size:,} tokens. Lower blocks.size, or join "
            "more lines."
        )
    blocks = blocks[run_of(spec, len(blocks))]
    blocks = blocks[shuffled_part(spec, len(blocks))]
    first_line = decode(spec.model_copy(update={"offset": 0, "limit": 1, "part": None}))
    fields = Fields({"input_ids": blocks, ANSWER: blocks}, model.tokenizer.pad_token_id)
    return Table(fields, torch.zeros(len(blocks), dtype=torch.int64), coding=first_line.coding)


def _blocks(lines: list[str], blocks: Blocks, model: Transformer) -> Iterator[np.ndarray]:
    def tokens_of(some: list[str]) -> Iterator[int]:
        # Some sources keep each line's break, and others leave it out.
        ended = [line if not line or line.endswith("\n") else f"{line}\n" for line in some]
        options = {"split_special_tokens": not model.args.special_tokens, "verbose": False}
        encoded = model.tokenizer(ended, add_special_tokens=False, **options)
        return chain.from_iterable(encoded["input_ids"])

    for joined in _in_runs(lines, blocks.lines or len(lines)):
        tokens = chain.from_iterable(map(tokens_of, _in_runs(joined, _LINES_AT_ONCE)))
        while len(block := np.fromiter(islice(tokens, blocks.size), np.int32)) == blocks.size:
            yield block


def _in_runs(lines: list[str], size: int) -> Iterator[list[str]]:
    return (lines[start : start + size] for start in range(0, len(lines), size))


def _that_reads(tokens: int, model: Transformer | None, key: str) -> Transformer:
    if not (model and model.tokenizer):
        raise DataError(f"{key} needs a transformers model that is trained on text. Remove it.")
    if tokens > (most := model.tokenizer.model_max_length):
        raise DataError(
            f"{key} is {tokens:,}, and the model reads {most:,} tokens. Lower it, or raise "
            "model.args.max_length."
        )
    return model
