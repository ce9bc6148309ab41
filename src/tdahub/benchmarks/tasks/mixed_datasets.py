"""Mixed data sets: is a foreign query traced to the foreign training examples?"""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from tdahub._randomness import permutation
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Queries, Tensors
from tdahub.benchmarks.core.stages import Build, Built, Prepared
from tdahub.benchmarks.core.task import ClassifierTask, FilterArgs, planted_truth
from tdahub.config.dataset import DatasetSpec
from tdahub.data.memory import allocate
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.metrics import RelevanceTruth, TaskType
from tdahub.training.predict import accuracy


class _MixedArgs(FilterArgs):
    dataset: DatasetSpec
    label: NonNegativeInt = 0
    fraction: Annotated[float, Field(gt=0, le=1)] | Literal["all"] = Field(
        0.05, description="foreign rows to add, as a share of the clean training rows"
    )
    eval_dataset: DatasetSpec | None = Field(
        None, description="foreign queries; by default the rows of `dataset` that are not added"
    )

    @model_validator(mode="after")
    def _queries_are_unseen(self) -> Self:
        if self.eval_dataset and self.eval_dataset.overlaps(self.dataset):
            raise ValueError("eval_dataset and dataset share rows. Use another split, or omit it")
        return self


@register_task
class MixedDatasetsTask(ClassifierTask[_MixedArgs]):
    name = TaskType.MIXED_DATASETS
    label = "mixed"
    summary = "The mean average precision of the foreign training rows, for foreign queries."
    args_type = _MixedArgs
    makes = ("tune_dataset",)

    def datasets(self) -> dict[str, DatasetSpec]:
        foreign = {"foreign": self.args.dataset, "foreign_eval": self.args.eval_dataset}
        inherited = self.card.train_dataset.transforms
        return super().datasets() | {
            role: spec.model_copy(update={"transforms": spec.transforms or inherited})
            for role, spec in foreign.items()
            if spec
        }

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        clean, foreign, fraction = len(tables["train"]), len(tables["foreign"]), self.args.fraction
        count = foreign if isinstance(fraction, str) else round(fraction * clean)
        if not 0 < count <= foreign - (self.args.eval_dataset is None):
            raise ConfigError(
                f"task_args.fraction asks for {count:,} of the {foreign:,} foreign rows. At least "
                "one must be added and, without task_args.eval_dataset, some left as queries."
            )
        order = permutation(foreign, self.card.seed, "foreign rows")
        # Scattered, not appended, so that a row's position does not give it away.
        places = permutation(clean + count, self.card.seed, self.name)[:count]
        return {
            "planted": places.sort().values,
            "foreign_rows": order[:count],
            "spare_rows": order[count : count + len(tables["eval"])].sort().values,
        }

    def plant(self, tables: dict[str, Table], truth: Tensors) -> Tensor:
        clean, foreign, places = tables["train"], tables["foreign"], truth["planted"]
        size = len(clean) + len(places)
        is_clean = ~torch.isin(torch.arange(size), places)
        added = foreign.take(truth["foreign_rows"])
        inputs = allocate([size, *clean.inputs.shape[1:]], clean.inputs.dtype)
        inputs[is_clean], inputs[places] = clean.inputs, added.inputs.to(inputs.dtype)
        texts = None
        if clean.texts is not None:
            texts = np.empty((size, *clean.row_shape), dtype=object)
            texts[is_clean.numpy()], texts[places.numpy()] = clean.texts, added.texts
        labels = torch.full((size,), self.args.label).masked_scatter(is_clean, clean.labels)
        queries = tables.get("foreign_eval") or foreign.take(truth["spare_rows"])
        queries.labels.fill_(self.args.label)
        tables.update(train=Table(inputs, labels, texts), held_out=tables["eval"], eval=queries)
        return torch.arange(len(queries))

    def targets(self, built: Build, predictions: Tensor) -> Tensor:
        return predictions

    def is_query(self, built: Build, predictions: Tensor) -> Tensor:
        return predictions == self.args.label

    def ground_truth(self, built: Built, queries: Queries) -> RelevanceTruth:
        return planted_truth(built, queries)

    def sanity_check(self, built: Prepared, model: nn.Module) -> dict[str, float]:
        return {"foreign_rate": accuracy(model, built.data.eval, built.objective)}
