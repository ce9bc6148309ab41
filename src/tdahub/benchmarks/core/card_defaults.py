"""What a card need not say, since the user's model and their first example show it."""

from contextlib import suppress
from typing import Any

from PIL.Image import Image
from torch import nn

from tdahub.config.card import TRANSFORMERS
from tdahub.data.given import Reader, given_rows
from tdahub.data.given_table import token_targets
from tdahub.data.text.examples import TAGS
from tdahub.errors import DataError

# By the end of a transformers class's name, for those that do not generate.
_HEADS = {
    "SequenceClassification": "classification",
    "ImageClassification": "image_classification",
    "TokenClassification": "token_classification",
    "MultipleChoice": "multiple_choice",
}


def defaults_for(model: nn.Module, data: Any) -> dict[str, Any]:
    """Return the card's `model` and, where the labels are tokens or their tags, its `objective`."""
    defaults: dict[str, Any] = {"model": {"name": type(model).__name__}}
    reader, inputs = Reader(model), None
    if (transformer := reader.model.transformer) is None:
        return defaults
    with suppress(DataError, IndexError):  # What is wrong with the rows is said as they are read.
        inputs, label = given_rows(data, reader, "train_dataset")[0]
        if field := token_targets(inputs, label, transformer):
            defaults["objective"] = "tagging" if field == TAGS else "generation"
    raw = inputs is None or isinstance(inputs, str | Image)
    if raw and transformer.name_or_path and (head := _head(transformer)):
        # Text and images are read as the model's source reads them.
        args = {"pretrained": transformer.name_or_path, "head": head}
        defaults["model"] = {"name": TRANSFORMERS, "args": args}
    return defaults


def _head(transformer: Any) -> str | None:
    if transformer.can_generate():
        return "seq2seq_lm" if transformer.config.is_encoder_decoder else "causal_lm"
    return _HEADS.get(type(transformer).__name__.rpartition("For")[2])
