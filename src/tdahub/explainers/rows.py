"""Reading a user's examples, in whichever form they hold them."""

from typing import Any

import torch

from tdahub.data.batches import take
from tdahub.data.given.containers import Collate as Collate
from tdahub.data.given.reader import Reader
from tdahub.data.given.rows import given_rows
from tdahub.errors import DataError, ExplainerError


def readable(dataset: Any, reader: Reader, collate_fn: Collate | None = None) -> Any:
    """Return `dataset` in a form that `take` reads, or say what keeps it from being read."""
    try:
        rows = given_rows(dataset, reader, "train_dataset", collate_fn)
        if rows is not dataset and len(rows):
            take(rows, torch.tensor([0]))
    except DataError as error:
        raise ExplainerError(str(error)) from None
    return rows
