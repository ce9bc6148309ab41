"""Small data sets that come with scikit-learn, and so need no network."""

from collections.abc import Callable

import numpy as np
import torch

from tdahub._randomness import permutation
from tdahub.config.dataset import BUILTIN_PREFIX, DatasetSpec
from tdahub.config.names import suggest
from tdahub.data.table import Labels, Table, are_classes
from tdahub.data.tabular.coding import moments
from tdahub.errors import DataError

_DIABETES_ROWS = 342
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


def _diabetes() -> Table:
    """442 patients' ten measurements, and their disease a year on (Efron et al. 2004)."""
    from sklearn.datasets import load_diabetes

    values = np.column_stack(load_diabetes(return_X_y=True, scaled=False))
    train = permutation(len(values), 0, f"{BUILTIN_PREFIX}diabetes")[:_DIABETES_ROWS].numpy()
    mean, std = np.array([moments(column) for column in values[train].T]).T
    scaled = torch.tensor((values - mean) / std, dtype=torch.float32)
    return Table(scaled[:, :-1], scaled[:, -1])


# Each with the number of its training rows.
_SOURCES: dict[str, tuple[Callable[[], Table], int]] = {
    f"{BUILTIN_PREFIX}diabetes": (_diabetes, _DIABETES_ROWS),
    f"{BUILTIN_PREFIX}digits": (_digits, 1200),
    f"{BUILTIN_PREFIX}photos": (_photos, 1200),
}


def builtin_split(spec: DatasetSpec, labels: Labels) -> Table:
    """Return a whole split: the start of a fixed shuffle is ``train``, and the rest ``test``."""
    if spec.source not in _SOURCES:
        raise DataError(f"There is no data set {spec.source}. {suggest(spec.source, _SOURCES)}")
    load, rows = _SOURCES[spec.source]
    splits = {"train": slice(rows), "test": slice(rows, None)}
    if spec.split not in splits:
        raise DataError(f"{spec.source} has no split {spec.split!r}. {suggest(spec.split, splits)}")
    if given := [key for key, value in spec if value is not None and key not in _KEYS]:
        raise DataError(f"{spec.source} takes no {' or '.join(given)}. Remove it from the card.")
    table = load()
    if labels == "classes" and not are_classes(table.labels):
        raise DataError(f"{spec.source} has no classes. Give the card `objective: regression`.")
    table = Table(table.inputs, table.labels.float()) if labels == "numbers" else table
    return table.take(permutation(len(table), 0, spec.source)[splits[spec.split]])
