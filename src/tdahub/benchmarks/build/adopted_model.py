"""A main model that is trained already, and given as checkpoints."""

from collections.abc import Callable

import torch
from scipy.optimize import linear_sum_assignment

from tdahub.benchmarks.core.stages import Build, Prepared
from tdahub.data.coding import Coding
from tdahub.data.examples import Examples, are_classes
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.models.lora import base_of
from tdahub.models.model_files import require_own_base
from tdahub.store.tensors import hash_tensors
from tdahub.training.checkpoint_files import learning_rates, load_weights, weight_files
from tdahub.training.predict import predict
from tdahub.training.single import is_finite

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
    if train.coding:
        _check_coding(train.coding, card.train_dataset.standardize)
    if not prepared.user.model:
        _check_adapters(prepared)


def _check_coding(coding: Coding, standardize: bool | None) -> None:
    """tdahub codes a file in its own way, and nothing shows how the model's trainer did."""
    if standardize is None and any(x.mean is not None for x in coding.columns + coding.targets):
        raise ConfigError(
            "The numbers in a file are standardised by default, and the model from checkpoints= "
            "may have read them as they are. Set train_dataset.standardize to false or true."
        )


def _check_adapters(prepared: Prepared) -> None:
    folder = prepared.card.model.folder
    merged = "base" in prepared.architecture.origin or (folder and base_of(folder))
    if merged and base_of(weight_files(prepared.user.checkpoints[-1])[0].parent):
        raise ConfigError(
            "model.args.pretrained is an adapter, which is merged into its model, and checkpoints= "
            "would add one on top. Name the model that the adapter was made for."
        )
    base = str(folder or prepared.card.model.args.get("pretrained", ""))
    for path in prepared.user.checkpoints:
        require_own_base(weight_files(path)[0].parent, base)


def adopt(build: Build, keep: Callable[[int, float], None]) -> None:
    """Load each checkpoint into ``build.model``, and `keep` it with its number and its rate."""
    model, paths = build.model, build.user.checkpoints
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ConfigError(
            "Every weight of the model is frozen, so none has a gradient. Unfreeze those that were "
            "trained: for an adapter, pass is_trainable=True to PeftModel.from_pretrained."
        )
    start, losses = hash_tensors(model.state_dict()), []
    rows = _some_rows(build)
    targets = rows.take(torch.arange(len(rows)))[1]
    for number, (path, rate) in enumerate(zip(paths, learning_rates(paths), strict=True), 1):
        load_weights(model, path)
        if not is_finite(model.parameters()):
            raise ConfigError(f"{path} has weights that are NaN or infinite. Leave it out.")
        keep(number, rate)
        if len(paths) > 1 and number in (1, len(paths)):
            logits = predict(model.to(build.device), rows, build.objective)
            losses.append(float(build.objective.mean_loss(logits, targets)))
    # Late in training, a loss near 0 may well double from one checkpoint to the next.
    if losses and losses[1] > losses[0] + max(abs(losses[0]), 0.05):
        raise ConfigError(
            f"The checkpoints must be in order, oldest first, but the training loss rises from "
            f"{losses[0]:.3g} in {paths[0]} to {losses[1]:.3g} in {paths[-1]}. End with the "
            "trained model, or give that alone."
        )
    if (build.card.training or build.user.train_fn) and hash_tensors(model.state_dict()) == start:
        raise ConfigError(
            "The model has the last checkpoint's weights before any training, so each retraining "
            "would start from one that has seen every row. Give what makes the untrained model."
        )
    model.to(build.device).eval()


def adoption_caveats(build: Build, train: Table) -> list[str]:
    """Say why the adopted model may not get its rows as it did in training. Refuse if it cannot."""
    caveats = []
    columns = train.coding.columns if train.coding else []
    if coded := [column.name for column in columns if column.categories]:
        caveats.append(
            f"its model came from checkpoints, and may have learnt the categories of {coded[0]!r} "
            "in another order than the sorted one"
        )
    if build.objective.labels != "classes":
        return caveats
    rows = _some_rows(build)
    labels, predicted = rows.labels.flatten().long(), build.classes(build.model, rows)
    # Only classes that occur, since a model may have very many.
    pairs = torch.stack([labels, predicted]).unique(return_inverse=True)[1]
    counts = torch.zeros(2 * [int(pairs.max()) + 1]).index_put(tuple(pairs), torch.ones(()), True)
    accuracy, chance = float(counts.trace()) / len(rows), float(counts.sum(1).max()) / len(rows)
    renumbered = float(counts[linear_sum_assignment(counts, maximize=True)].sum()) / len(rows)
    if renumbered > max(accuracy + 0.1, chance, 0.7) and len(rows) >= 5 * len(counts):
        raise ConfigError(
            f"The model from checkpoints= is right on {accuracy:.0%} of its training rows, and "
            f"would be on {renumbered:.0%} with its classes in another order. Label the rows with "
            "the numbers that it was trained on."
        )
    if accuracy <= chance < 1:
        caveats.append(
            f"its model came from checkpoints, and is right on only {accuracy:.0%} of its training "
            "rows, so these may not be scaled and labelled as in training"
        )
    return caveats


def _some_rows(build: Build) -> Examples:
    train = build.data.train
    return train.subset(torch.arange(len(train))[:: len(train) // _CHECKED_ROWS + 1])
