"""The reader of data in format 1, which packed named inputs into one tensor."""

import math
from dataclasses import dataclass
from typing import Any

from tdahub.data.examples import Examples
from tdahub.data.table import DECODED, DTYPES, Fields, Table, ragged
from tdahub.data.text.chat import Conversation
from tdahub.data.text.padding import IGNORE
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import hash_tensors


@dataclass(eq=False, kw_only=True)
class PackedTable(Table):
    """Fields side by side in float64, or tokens padded to ``[N, F, T]``, as `layout` describes."""

    layout: dict[str, Any]

    def unpacked(self) -> Table:
        if "tokens" in self.layout:
            padded = dict(zip(self.layout["tokens"], self.held.numpy().swapaxes(0, 1), strict=True))
            real, tokens = padded.pop("attention_mask") != 0, {}
            for name, field in padded.items():
                kept = field != IGNORE if name == DECODED else real
                tokens[name] = ragged([row[keep] for row, keep in zip(field, kept, strict=True)])
            return Table(Fields(tokens, int(self.layout["pad_id"])), self.labels)
        forms = dict(sorted(self.layout["shapes"].items()))
        parts = self.held.split([math.prod(shape) for _, *shape in forms.values()], 1)
        fields = {
            name: part.reshape(len(self), *shape).to(DTYPES[dtype])
            for (name, (dtype, *shape)), part in zip(forms.items(), parts, strict=True)
        }
        return Table(Fields(fields), self.labels)

    def examples(self, decode: object = None) -> Examples:
        examples = self.unpacked().examples()
        examples.known_hash = self._packed_hash()  # Cached attributions are stored under it.
        return examples

    def content_hash(self) -> str:
        self.unpacked()  # which fails if the layout does not fit
        return hash_json([self._packed_hash(), self.layout])

    def _packed_hash(self) -> str:
        return hash_tensors({"inputs": self.held, "labels": self.labels})


def holds_the_same(stored: Table, table: Table) -> bool:
    """Say whether a table of format 1 has the rows of one that was read today."""
    if isinstance(stored, PackedTable):
        return stored.unpacked().content_hash() == table.content_hash()
    if stored.texts is None or table.texts is None or stored.texts.shape != table.texts.shape:
        return False
    try:
        pairs = zip(stored.texts[:, 0], table.texts[:, 0], strict=True)
        return all(Conversation.parse(old) == Conversation.parse(new) for old, new in pairs)
    except (ValueError, TypeError, AttributeError, KeyError):  # They are no conversations.
        return False
