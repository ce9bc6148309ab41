"""Small data sets that come with scikit-learn, and so need no network."""

from collections.abc import Callable

import torch

from tdahub._randomness import permutation
from tdahub.config.dataset import BUILTIN_PREFIX, DatasetSpec
from tdahub.config.names import suggest
from tdahub.data.table import Table
from tdahub.errors import DataError

_TRAIN_ROWS = 1200
_KEYS = ("source", "split", "offset", "limit", "part", "transforms")


def _digits() -> Table:
    """1,797 handwritten digits, 1×8×8 (Alpaydin and Kaynak, UCI)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return Table(images, torch.tensor(digits.target, dtype=torch.int64))


def _photos() -> Table:
    """2,080 grey 1×8×8 tiles of two photographs, each labelled with its photograph."""
    from sklearn.datasets import load_sample_images

    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    # Integer sums, so that the tiles are the same on every processor.
    halved = photos[:, :416].long().sum(3).unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).sum((2, 4))
    tiles = halved.unfold(1, 8, 8).unfold(2, 8, 8).reshape(2, -1, 1, 8, 8)
    labels = torch.arange(2).repeat_interleave(tiles.shape[1])
    return Table((tiles.flatten(0, 1) // 12).to(torch.uint8), labels)


_SOURCES: dict[str, Callable[[], Table]] = {
    f"{BUILTIN_PREFIX}digits": _digits,
    f"{BUILTIN_PREFIX}photos": _photos,
}


def builtin_split(spec: DatasetSpec) -> Table:
    """Return a whole split: 1,200 rows of a fixed shuffle are ``train``, the rest ``test``."""
    splits = {"train": slice(_TRAIN_ROWS), "test": slice(_TRAIN_ROWS, None)}
    if spec.source not in _SOURCES:
        raise DataError(f"There is no data set {spec.source}. {suggest(spec.source, _SOURCES)}")
    if spec.split not in splits:
        raise DataError(f"{spec.source} has no split {spec.split!r}. {suggest(spec.split, splits)}")
    if given := [key for key, value in spec if value is not None and key not in _KEYS]:
        raise DataError(f"{spec.source} takes no {' or '.join(given)}. Remove it from the card.")
    table = _SOURCES[spec.source]()
    return table.take(permutation(len(table), 0, spec.source)[splits[spec.split]])
