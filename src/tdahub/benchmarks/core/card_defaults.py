"""What a card need not say, since the user's model and their first example show it."""

from contextlib import suppress
from typing import Any

from torch import nn

from tdahub.config.card import TRANSFORMERS
from tdahub.data.given.reader import Reader
from tdahub.data.given.rows import given_rows
from tdahub.data.sources.torch_dataset import has_answer
from tdahub.errors import DataError


def defaults_for(model: nn.Module, data: Any) -> dict[str, Any]:
    """Return the card's `model` and, for a language model's tokens, its `objective`."""
    defaults: dict[str, Any] = {"model": {"name": type(model).__name__}}
    inputs = None
    with suppress(DataError, IndexError):  # What is wrong with the rows is said as they are read.
        inputs, label = given_rows(data, Reader(model), "train_dataset")[0]
        if has_answer(inputs, label):
            defaults["objective"] = "generation"
    body: Any = next((m for m in model.modules() if hasattr(m, "main_input_name")), None)
    is_text = inputs is None or isinstance(inputs, str | tuple | list)
    if is_text and body is not None and body.name_or_path and body.main_input_name == "input_ids":
        # Text needs a tokenizer, which is that of the model's source.
        head = "causal_lm" if body.can_generate() else "classification"
        args = {"pretrained": body.name_or_path, "head": head}
        defaults["model"] = {"name": TRANSFORMERS, "args": args}
    return defaults
