"""A main model that is trained already, and given as checkpoints."""

import warnings
from collections.abc import Callable

import torch

from tdahub.benchmarks.core.stages import Build, Prepared
from tdahub.data.sources.decoding import Decoded
from tdahub.data.table import Table, are_classes
from tdahub.data.tabular.coding import Coding
from tdahub.errors import ConfigError
from tdahub.models.lora import base_of
from tdahub.store.tensors import hash_tensors
from tdahub.training.checkpoint_files import learning_rates, load_weights, weight_files
from tdahub.training.predict import quality
from tdahub.training.single import converged

_CHECKED_ROWS = 256


def check_adoptable(prepared: Prepared, train: Table) -> None:
    """Refuse what would give the model other rows than it saw, or other weights than it had."""
    card, data = prepared.card, prepared.data
    as_read = data.classes["train"]
    relabelled = are_classes(as_read) and not torch.equal(data.train.labels, as_read)
    if data.train.transform_indices or relabelled:
        raise ConfigError(
            f"{card.task} changes the training rows, and a model from checkpoints= never saw those "
            "changes. Leave out checkpoints=, or choose a task that plants nothing, such as "
            "class_detection or linear_datamodeling."
        )
    if card.training or prepared.user.train_fn:
        prepared.user.check_for_training()
    if isinstance(train, Decoded):
        _check_coding(train.coding, card.train_dataset.standardize)
    if not prepared.user.model:
        _refuse_second_adapter(prepared)


def _check_coding(coding: Coding, standardize: bool | None) -> None:
    """tdahub codes a file in its own way, and nothing shows how the model's trainer did."""
    if standardize is None and any(x.mean is not None for x in coding.columns + coding.targets):
        raise ConfigError(
            "The numbers in a file are standardised by default, and the model from checkpoints= "
            "may have read them as they are. Set train_dataset.standardize to false or true."
        )
    orders = {column.name: column.categories for column in coding.columns if column.categories}
    if coding.renumbers:
        orders[str(coding.label)] = coding.classes or []
    if orders:
        warnings.warn(
            f"The values of these columns are numbered in this order: {orders!r:.300}. If the "
            "model from checkpoints= was trained with another, write its numbers in the data.",
            stacklevel=2,
        )


def _refuse_second_adapter(prepared: Prepared) -> None:
    folder = prepared.card.model.folder
    merged = "base" in prepared.architecture.origin or (folder and base_of(folder))
    if merged and base_of(weight_files(prepared.user.checkpoints[-1])[0].parent):
        raise ConfigError(
            "model.args.pretrained is an adapter, which is merged into its model, and checkpoints= "
            "would add one on top. Name the model that the adapter was made for."
        )


def adopt(build: Build, keep: Callable[[int, float], None]) -> None:
    """Load each checkpoint into ``build.model``, and `keep` it with its number and its rate."""
    model, paths = build.model, build.user.checkpoints
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ConfigError(
            "Every weight of the model is frozen, so none has a gradient. Unfreeze those that were "
            "trained: for an adapter, pass is_trainable=True to PeftModel.from_pretrained."
        )
    start = hash_tensors(model.state_dict())
    for number, (path, rate) in enumerate(zip(paths, learning_rates(paths), strict=True), 1):
        load_weights(model, path)
        if not converged(model, 0):
            raise ConfigError(f"{path} has weights that are NaN or infinite. Leave it out.")
        keep(number, rate)
    if (build.card.training or build.user.train_fn) and hash_tensors(model.state_dict()) == start:
        raise ConfigError(
            "The model has the last checkpoint's weights before any training, so each retraining "
            "would start from one that has seen every row. Give what makes the untrained model."
        )
    model.to(build.device).eval()
    _point_out_chance(build)


def _point_out_chance(build: Build) -> None:
    """Other scaling or other class numbers than in training show in nothing else."""
    if build.objective.labels != "classes":
        return
    train = build.data.train
    rows = train.subset(torch.arange(len(train))[:: len(train) // _CHECKED_ROWS + 1])
    chance = rows.labels.bincount().max().item() / len(rows)
    if (accuracy := quality(build.model, rows, build.objective)["accuracy"]) <= chance:
        warnings.warn(
            f"The model from checkpoints= is right on {accuracy:.0%} of its training rows, no more "
            "than the commonest class is. Check that they are scaled and labelled as in training.",
            stacklevel=2,
        )
