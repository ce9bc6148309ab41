"""What a build is made of: the data and the model that a card names, or the user's own."""

from typing import Any, NamedTuple

from tdahub._progress import notice
from tdahub.benchmarks.core.architecture import Architecture, architecture_to_build
from tdahub.benchmarks.core.planting import plant
from tdahub.benchmarks.core.task import Task, TaskData, Tensors
from tdahub.benchmarks.core.user_objects import Own
from tdahub.config.card import LOCAL_PREFIX
from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources.decoding import Decoded
from tdahub.data.sources.reading import read_sources
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.models.pretrained import folder_hash
from tdahub.store.bundle import DATA, EVIDENCE, Bundle
from tdahub.training.single import check_fit

# By role: the decoded rows, and the Hub commit that holds them.
Sources = dict[str, tuple[Table, str | None]]


class Ingredients(NamedTuple):
    sources: Sources
    data: TaskData
    truth: Tensors
    architecture: Architecture


def gather(task: Task[Any], own: Own) -> Ingredients:
    """Read, plant and check everything, without training or writing anything."""
    card = task.card
    if task.trains and not (card.training or own.train_fn):
        raise ConfigError(f"The card {card.id} needs a training section, such as {{epochs: 5}}.")
    if not task.trains and (own.model or own.train_fn):
        raise ConfigError(f"{task.name} trains nothing. Give its model as evaluator=.")
    architecture = architecture_to_build(task, own.model)
    sources = _read(task, task.datasets(), own)
    data, truth = plant(task, {role: table for role, (table, _) in sources.items()}, architecture)
    if task.trains:
        architecture = architecture.for_classes(max(int(data.train.labels.max()) + 1, 2))
        model = architecture.fresh(card.seed)
        check_fit(model, data.train, card.training)
        check_fit(model, data.pool, what="evaluation")
    for name, rows in (("training", data.train), ("evaluation", data.pool)):
        if isinstance(rows, TextExamples) and (cut := int(rows.truncated.sum())):
            notice(
                f"{cut:,} of {len(rows):,} {name} rows are truncated to "
                f"{architecture.tokenizer.model_max_length} tokens (model.args.max_length)."
            )
    return Ingredients(sources, data, truth, architecture)


def changed_ingredients(task: Task[Any], bundle: Bundle, own: Own) -> list[str]:
    """Name what is local, and so can change under the same card, and has since `bundle`."""
    specs, folder = task.datasets(), task.card.model.folder
    now = dict(own.origin)
    if folder and folder.is_dir() and task.trains:
        now["pretrained"] = folder_hash(folder)
    then = bundle.read_json(EVIDENCE).get("origin", {}) if now else {}
    names = {"model": "the model's code", "pretrained": f"the model in {folder}"}
    changed = [names.get(key, key) for key in now if now[key] != then.get(key)]
    # A bundle's own card names no file, and so nothing that could have changed.
    readable = {
        role: spec
        for role, spec in specs.items()
        if role in own.datasets or not spec.source.startswith(LOCAL_PREFIX)
    }
    if any(spec.is_local for spec in readable.values()):
        references = bundle.read_json(DATA)
        changed += [
            f"the rows of its {role} data"
            for role, (table, _) in _read(task, readable, own).items()
            if table.content_hash() != references[role]["sha256"]
        ]
    return changed


def _read(task: Task[Any], specs: dict[str, DatasetSpec], own: Own) -> Sources:
    given = own.tables(task.kind)
    named = read_sources({role: specs[role] for role in specs if role not in given}, task.kind)
    for role, (table, _) in named.items():
        if given and isinstance(table, Decoded) and table.coding.changes_values:
            raise ConfigError(
                f"The card's {role} data has its columns or labels coded, and a data set from "
                "Python is taken as it is, so the two would not agree. Give both as files, or "
                "both as data sets."
            )
    return {role: (given[role], None) if role in given else named[role] for role in specs}
