"""Batches in row order, from any map-style data set."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from tdahub.data.examples import Examples
from tdahub.data.text.padding import collate

Inputs = Tensor | Mapping[str, Tensor]


def take(dataset: Any, rows: Tensor) -> tuple[Inputs, Tensor]:
    """Return the inputs and labels of `rows`, a ``[B]`` tensor of indices."""
    if isinstance(dataset, Examples):
        return dataset.take(rows)
    if type(dataset) is TensorDataset:
        inputs, labels = dataset[rows]
    else:
        inputs, labels = collate([dataset[row] for row in rows.tolist()])
    return inputs, labels


def batches(dataset: Any, batch_size: int) -> Iterator[tuple[Inputs, Tensor]]:
    """Yield ``(inputs, labels)``. Unlike a `DataLoader`, this draws no random number."""
    for rows in torch.arange(len(dataset)).split(batch_size):
        yield take(dataset, rows)


def to_device(inputs: Inputs, device: str | torch.device, *, copy: bool = False) -> Inputs:
    if isinstance(inputs, Tensor):
        return inputs.to(device, copy=copy)
    return {name: tensor.to(device, copy=copy) for name, tensor in inputs.items()}
