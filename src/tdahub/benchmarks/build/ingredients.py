"""What a build is made of: the data and the model that a card names, or the user's own."""

from typing import Any

import torch

from tdahub._progress import notice
from tdahub.benchmarks.build.adopted_model import check_adoptable
from tdahub.benchmarks.core.architecture import Architecture
from tdahub.benchmarks.core.planting import plant
from tdahub.benchmarks.core.stages import Prepared
from tdahub.benchmarks.core.task import Task
from tdahub.benchmarks.core.user_objects import HASHED, UserObjects
from tdahub.config.card import LOCAL_PREFIX
from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources import read_sources
from tdahub.data.stored import coding_of, was_built_on
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.models.model_files import has_hash
from tdahub.store.bundle import EVIDENCE, Bundle
from tdahub.training.devices import usable_device

# By role: the decoded rows, and the Hub commit that holds them.
Sources = dict[str, tuple[Table, str | None]]


def prepare(
    task: Task[Any], user: UserObjects, device: str | torch.device = "cpu"
) -> tuple[Prepared, Sources]:
    """Read, plant and check everything, without training or writing anything."""
    device, architecture = usable_device(device), task.architecture(user)
    objective = task.objective(user)
    sources = _read(task, task.datasets(), user, architecture)
    data, truth = plant(task, {role: table for role, (table, _) in sources.items()}, architecture)
    architecture, objective = architecture.fitted(task.card, data, objective)
    for name, rows in (("training", data.train), ("evaluation", data.pool)):
        if isinstance(rows, TextExamples) and (cut := int(rows.truncated.sum())):
            notice(
                f"{cut:,} of {len(rows):,} {name} rows are truncated to "
                f"{architecture.tokenizer.model_max_length} tokens (model.args.max_length)."
            )
    prepared = Prepared(task.card, data, truth, architecture, objective, user, device)
    if user.checkpoints:
        check_adoptable(prepared, sources["train"][0])
    task.check(prepared)
    return prepared, sources


def changed_ingredients(task: Task[Any], bundle: Bundle, user: UserObjects) -> list[str]:
    """Name what is local, and so can change under the same card, and has since `bundle`."""
    specs, folder = task.datasets(), task.card.model.folder
    now = user.origin(task.card, type(task))
    then = bundle.read_json(EVIDENCE).get("origin", {})
    changed = task.changed_files(bundle)
    if user.gives_weights(task.card) and user.adopted.get("checkpoints") != then.get("checkpoints"):
        changed.append("checkpoints=")
    for key, digest in now.items():
        # Code without a comparable hash is held to what it does, once the bundle is loaded.
        if str(then.get(key)).startswith(HASHED) and digest != then[key]:
            changed.append(key if key == "train_fn" else f"the {key.replace('_', ' ')}'s code")
    digest = then.get("pretrained")
    if folder and folder.is_dir() and digest and not has_hash(folder, digest):
        changed.append(f"the model in {folder}")
    # A bundle's own card names no file, and so nothing that could have changed.
    readable = {
        role: spec
        for role, spec in specs.items()
        if role in user.datasets or not spec.source.startswith(LOCAL_PREFIX)
    }
    if any(spec.is_local for spec in readable.values()):
        # A bundle keeps the template only if its rows are still conversations once planted.
        sources = _read(
            task, readable, user, task.architecture(user, bundle), coding_of(bundle).chat
        )
        changed += [
            f"the rows of its {role} data"
            for role, (table, _) in sources.items()
            if not was_built_on(bundle, role, table)
        ]
    return changed


def _read(
    task: Task[Any],
    specs: dict[str, DatasetSpec],
    user: UserObjects,
    model: Architecture,
    chat: bool = False,
) -> Sources:
    labels, templated = task.objective(user).labels, chat or model.has_chat_template
    given = user.tables(task.card, task.kind, labels, templated)
    named = read_sources(
        {role: specs[role] for role in specs if role not in given},
        task.kind,
        labels=labels,
        templated=templated,
        transformer=model.transformer,
    )
    for role, (table, _) in named.items():
        if given and table.coding and table.coding.changes_values:
            raise ConfigError(
                f"The card's {role} data has its columns or labels coded, and a data set from "
                "Python is taken as it is, so the two would not agree. Give both as files, or "
                "both as data sets."
            )
    return {role: (given[role], None) if role in given else named[role] for role in specs}
