"""The Python objects that a user gives beside a card or an id, which no bundle can hold."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from PIL.Image import Image
from torch import nn

from tdahub._progress import notice
from tdahub.benchmarks.core.architecture import ModelFactory
from tdahub.config.card import LOCAL_PREFIX, TRANSFORMERS, Card, CardLike, Kind, load_card
from tdahub.data.containers import indexed
from tdahub.data.given import NO_PIL, Reader, given_rows
from tdahub.data.given_table import table_of, text_table_of, token_targets
from tdahub.data.table import Labels, Table
from tdahub.data.text.examples import TAGS
from tdahub.errors import ConfigError, DataError
from tdahub.models.isolation import isolated
from tdahub.models.registry import build_model, is_registered, make_model, model_factory
from tdahub.objectives.base import OBJECTIVES
from tdahub.objectives.resolving import ObjectiveLike, card_objective, resolve_objective
from tdahub.store.code_hash import hash_code
from tdahub.store.manifest import hash_file, hash_json
from tdahub.training.checkpoint_files import checkpoint_paths, weight_files
from tdahub.training.train_fn import TrainFn

# Sets these hashes apart from those of tdahub 0.1.0, which cannot be computed again.
HASHED = "pickle:"
# By the end of a transformers class's name, for those that do not generate.
_HEADS = {
    "SequenceClassification": "classification",
    "ImageClassification": "image_classification",
    "TokenClassification": "token_classification",
    "MultipleChoice": "multiple_choice",
}


@dataclass(frozen=True, eq=False)
class UserObjects:
    """What `Benchmark.train` or `load_pretrained` was given; `datasets` are by role."""

    model: ModelFactory | None = None
    datasets: Mapping[str, Any] = field(default_factory=dict)
    train_fn: TrainFn | None = None
    evaluator: Any = None
    objective: ObjectiveLike | None = None
    copies_a_module: bool = False
    checkpoints: tuple[Any, ...] = ()
    _tables: dict[str, Table] = field(default_factory=dict, init=False)  # read once

    @classmethod
    def to_build(
        cls,
        *,
        model: nn.Module | ModelFactory | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        checkpoints: Any = None,
        **objects: Any,
    ) -> "UserObjects":
        given = {"train": train_dataset, "eval": eval_dataset}
        datasets = {
            k: indexed(rows, f"{k}_dataset") for k, rows in given.items() if rows is not None
        }
        if not (paths := checkpoint_paths(checkpoints)) and checkpoints is not None:
            raise ConfigError("checkpoints is empty. Name at least the trained model's.")
        user = cls.to_load(model, datasets=datasets, checkpoints=tuple(paths), **objects)
        if user.copies_a_module and hasattr(model, "save_pretrained") and not paths:
            notice("Each training starts from a copy of model=, which must not have seen the rows.")
            user = replace(user, copies_a_module=False)
        if user.train_fn or not user.copies_a_module or not paths:
            user.check_for_training()
        return user

    @classmethod
    def to_load(
        cls, model: nn.Module | ModelFactory | None = None, **objects: Any
    ) -> "UserObjects":
        """For loading, a module does as well as what makes one: its weights are replaced."""
        if isinstance(model, nn.Module):
            copying = partial(isolated, isolated(model).cpu())
            return cls(copying, copies_a_module=True, **objects)
        if model is not None and not callable(model):
            raise ConfigError(f"model= must be a module, or make one. It is {model!r:.60}.")
        return cls(model, **objects)

    def gives_weights(self, card: Card) -> bool:
        """Whether a build of `card` has a main model: one that it trains, or is given."""
        return bool(card.training or self.train_fn or self.checkpoints)

    def check_for_training(self) -> None:
        if self.model is not None:
            _check_factory(None if self.copies_a_module else self.model)
        if self.train_fn is not None:
            try:
                inspect.signature(self.train_fn).bind(None, None, None)
            except TypeError as error:
                raise ConfigError(
                    f"train_fn must be a function of (model, dataset, seed): {error}."
                ) from None

    def card(self, config: CardLike) -> Card:
        """Return the card in which these objects have replaced what they stand for."""
        replaced: dict[str, Any] = {
            f"{role}_dataset": {"source": f"{LOCAL_PREFIX}{role}_dataset"} for role in self.datasets
        }
        if self.train_fn:
            replaced["training"] = None
        if self.objective is not None:
            objective = resolve_objective(self.objective)
            replaced["objective"] = {"name": objective.name, "args": dict(objective.args)}
        if not (replaced or self.model):
            return load_card(config)
        defaults = defaults_for(self._sample, self.datasets.get("train")) if self.model else {}
        card = load_card(config, defaults=defaults, replaced=replaced)
        if self.model and card.model.name != TRANSFORMERS and is_registered(card.model.name):
            # The name would promise another architecture than the one that was trained.
            return load_card(
                config, defaults=defaults, replaced=replaced | {"model": defaults["model"]}
            )
        return card

    def tables(self, card: Card, kind: Kind, labels: Labels, templated: bool) -> dict[str, Table]:
        if self._tables or not self.datasets:
            return self._tables
        if kind != "tensors":
            for role, data in self.datasets.items():
                self._tables[role] = text_table_of(data, f"{role}_dataset", kind, labels, templated)
            return self._tables
        model = self._sample if self.model else None
        if model is None and card.model.name != TRANSFORMERS and is_registered(card.model.name):
            model = build_model(card.model.name, card.model.args, 0)
        reader = Reader(model)
        for role, data in self.datasets.items():
            table = self._tables[role] = table_of(data, f"{role}_dataset", reader, labels=labels)
            is_pil = getattr(table.inputs, "dtype", None) == torch.uint8
            if self.checkpoints and not card.model.head and is_pil:
                raise DataError(f"{role}_dataset {NO_PIL}")
        return self._tables

    @cached_property
    def _sample(self) -> nn.Module:
        assert self.model
        return make_model("model=", self.model, {}, 0)

    @cached_property
    def adopted(self) -> dict[str, str]:
        """The part of a bundle's origin that says which checkpoints it was given."""
        files = [file for path in self.checkpoints for file in weight_files(path)]
        return {"checkpoints": hash_json([hash_file(file) for file in files])} if files else {}

    def code(self, card: Card, task: type | None = None) -> dict[str, Any]:
        """Return what `card` is built with that is not tdahub's, whether given or registered."""
        named: dict[str, Any] = {"task": task}
        if not self.model and is_registered(card.model.name):
            named["registered_model"] = model_factory(card.model.name)
        if card.objective and (self.objective or card.objective.name in OBJECTIVES):
            named["objective"] = card_objective(card, self.objective).given
        given: dict[str, Any] = {"model": self.model, "train_fn": self.train_fn}
        if self.copies_a_module:  # Its layers count, and its weights do not.
            given["model"] = partial(type(self._sample), repr(self._sample))
        return {key: code for key, code in given.items() if code is not None} | {
            key: code
            for key, code in named.items()
            if code is not None and not code.__module__.startswith("tdahub.")
        }

    def origin(self, card: Card, task: type | None = None) -> dict[str, str]:
        """Return hashes of that code, by which a later call knows whether it has the same."""
        return {key: f"{HASHED}{hash_code(code)}" for key, code in self.code(card, task).items()}


def _check_factory(model: Any) -> None:
    """Every retraining starts from a new module. One that is shared would go on learning."""
    advice = "Pass the class, or a function such as `lambda: Net(10)`."
    if isinstance(model, nn.Module) or not callable(model):
        raise ConfigError(
            f"model= must make a new, untrained module at each call. {advice} A module that is "
            "trained already comes with its checkpoints=, and cannot be trained again."
        )
    first, second = (make_model("model=", model, {}, 0) for _ in range(2))
    if {weight for weight in first.parameters() if weight.requires_grad} & {*second.parameters()}:
        raise ConfigError(
            f"model= gives the same module, or shares its weights, from call to call. {advice} "
            "To start from trained weights, return a copy.deepcopy of them."
        )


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
