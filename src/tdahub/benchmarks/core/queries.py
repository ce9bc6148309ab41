"""Evaluation examples."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from tdahub.data.text.padding import right_padded

SPLITS = ("test", "tune")


@dataclass(frozen=True, eq=False)
class Queries:
    """The evaluation examples of one run. Index with a slice or a tensor to get some of them.

    Attributes
    ----------
    ids : Tensor
        ``[Q]`` rows of the evaluation data; a card's ``tune_dataset`` is numbered after it.
    inputs : Tensor or dict
        ``[Q, ...]``, ready for the model. Text is a dict of ``[Q, T]``, padded on the right.
    targets : Tensor
        ``[Q]`` classes whose measurement is attributed; for generation ``[Q, T]`` tokens, with
        −100 outside the answer.
    labels : Tensor
        ``[Q]`` labels in the data, which differ from the targets where those are predictions.
    """

    ids: Tensor
    inputs: Any = field(repr=False)
    targets: Tensor
    labels: Tensor
    max_eval_n: int | None
    eval_seed: int
    split: str

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Tensor) -> "Queries":
        inputs, targets = self.inputs, self.targets[rows]
        if isinstance(inputs, Tensor):
            inputs = inputs[rows]
        else:
            inputs, targets = right_padded({k: v[rows] for k, v in inputs.items()}, targets)
        return replace(
            self, ids=self.ids[rows], inputs=inputs, targets=targets, labels=self.labels[rows]
        )

    def _tensors(self) -> dict[str, Tensor]:
        inputs = {"inputs": self.inputs} if isinstance(self.inputs, Tensor) else self.inputs
        return {"ids": self.ids, **inputs, "targets": self.targets}
