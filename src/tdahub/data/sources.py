"""Reading the rows that a card names: local, built in, from the data mirror, or from the Hub."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdahub._progress import notice
from tdahub._randomness import permutation
from tdahub.config import settings
from tdahub.config.card import Kind
from tdahub.config.dataset import BUILTIN_PREFIX, ROLES, SPELLING, DatasetSpec
from tdahub.data.coding import Coding, moments
from tdahub.data.decoding import Decoder, run_of, shuffled_part
from tdahub.data.examples import are_classes
from tdahub.data.files import read_local
from tdahub.data.roles import propose
from tdahub.data.rows import Rows, as_column, notice_once
from tdahub.data.survey import holds_messages
from tdahub.data.table import Fields, Labels, Table
from tdahub.data.token_counts import Transformer, fitting, in_blocks
from tdahub.errors import DataError, suggest

_DIABETES_ROWS = 342
_BUILTIN_KEYS = ("source", "split", "offset", "limit", "part", "transforms")
_MIRROR_HINT = "Without a network, point TDAHUB_DATA_MIRROR at a folder of Parquet files."
# A source's rows and, if they came from the Hub, the commit that holds them.
_Opened = tuple[Rows, str | None]


def read_sources(
    specs: Mapping[str, DatasetSpec], kind: Kind = "tensors", **options: Any
) -> dict[str, tuple[Table, str | None]]:
    """Return each role's rows and Hub commit. All are coded as the ``train`` role decides."""
    found: dict[str, tuple[Table, str | None]] = {}
    trained, train = Coding(), specs.get("train")
    if len({bool(spec.blocks) for spec in specs.values()}) > 1:
        raise DataError("Give `blocks` to all of the card's data sets, or to none.")
    options["opened"] = {}
    for role in sorted(specs, key=lambda role: role != "train"):
        spec = specs[role]
        if train and spec.origin == train.origin:  # One file is spelt in one way.
            unset = [key for key in SPELLING if getattr(spec, key) is None]
            spec = spec.model_copy(update={key: getattr(train, key) for key in unset})
        known = None if role == "train" else trained
        found[role] = read_source(spec, kind=kind, role=role, trained=known, **options)
        trained = found[role][0].coding or trained
    tables = {role: table for role, (table, _) in found.items()}
    _check_apart(specs, tables)
    if train and (held := specs.get("eval")) and held.is_local and held.origin != train.origin:
        seen = set(_row_hashes(tables["train"]))
        if copies := sum(row in seen for row in _row_hashes(tables["eval"])):
            notice(f"Rows of {held} whose inputs are in the training data too: {copies:,}.")
    return {role: found[role] for role in specs}


def read_source(
    spec: DatasetSpec,
    token: str | None = None,
    *,
    kind: Kind = "tensors",
    labels: Labels = "classes",
    role: str = "train",
    trained: Coding | None = None,
    templated: bool = False,
    transformer: Transformer | None = None,
    opened: dict[Any, _Opened] | None = None,
) -> tuple[Table, str | None]:
    """Return one data set's rows and Hub commit, coded as `trained` if that is given.

    A `templated` model has a chat template, and its `transformer` counts tokens. `opened` keeps the
    sources that were read.
    """
    if spec.is_builtin:
        table = _builtin(spec, kind, labels)
        table = table.take(run_of(spec, len(table)))
        return table.take(torch.from_numpy(shuffled_part(spec, len(table)))), None
    opened = {} if opened is None else opened
    if (key := (*spec.origin, spec.revision)) not in opened:
        opened[key] = _open(spec, token, kind, trained)
    (rows, commit), labelled = opened[key], role in ROLES
    needs_label = labelled and labels != "unused"
    roles = propose(rows, spec, kind, trained, labelled=needs_label, templated=templated)
    for name, reason in roles.left_out.items() if kind == "tensors" else ():
        notice_once(f"The column {name!r} of {spec} {reason}, and is no input.")

    def unlabelled(taken: DatasetSpec) -> Table:
        return Decoder(taken, kind, roles, trained, labelled=False).table(rows, labels)

    if spec.blocks:
        return in_blocks(rows, spec, roles, unlabelled, transformer), commit
    kept = fitting(rows, spec, unlabelled, transformer) if spec.max_tokens else rows
    return Decoder(spec, kind, roles, trained, labelled).table(kept, labels), commit


def _check_apart(specs: Mapping[str, DatasetSpec], tables: Mapping[str, Table]) -> None:
    """Refuse parts that the card shows as disjoint, but that were cut by different columns."""
    places = {role: table.places for role, table in tables.items() if table.places is not None}
    for first, second in combinations(sorted(places), 2):
        one, other = specs[first], specs[second]
        apart = one.origin == other.origin and not one.overlaps(other)
        if apart and np.intersect1d(places[first], places[second]).size:
            raise DataError(
                f"The {first} and {second} data share rows of {one}, as they read it "
                "differently. Give both the same `input`, `label`, `categorical` and `missing`."
            )


def _row_hashes(table: Table) -> Iterator[int]:
    if table.texts is not None:
        return (hash(tuple(row)) for row in table.texts)
    rows = table.inputs["input_ids"] if isinstance(table.inputs, Fields) else table.inputs.numpy()
    return (hash(row.tobytes()) for row in rows)


def _open(spec: DatasetSpec, token: str | None, kind: Kind, trained: Coding | None) -> _Opened:
    if spec.path:
        return read_local(spec, trained.names if trained else []), None
    if spec.is_local:
        raise DataError(
            f"{spec.source} stands for rows that a bundle holds, and cannot be read again. "
            "Load that bundle, or give the data's path as the source."
        )
    if not (mirror := settings.data_mirror()):
        is_first_format = trained and trained.format_version == 1
        return _from_hub(spec, token, chat=kind == "generation" and not is_first_format)
    path = mirror / spec.source / (spec.config or "") / f"{spec.split}.parquet"
    if not path.is_file():
        raise DataError(
            f"{spec} is not in the data mirror: there is no {path}. Add the file, or unset "
            f"TDAHUB_DATA_MIRROR to read from the Hub. A local folder is written ./{spec.source}."
        )
    return replace(_read_file(path), origin=str(spec)), None


def _read_file(path: Path | str) -> Rows:
    return read_local(DatasetSpec.parse({"source": Path(path).absolute().as_posix()}, "A file"))


def _from_hub(spec: DatasetSpec, token: str | None, *, chat: bool) -> _Opened:
    import datasets

    from tdahub.hub.resources import check_data_files, resolve_revision
    from tdahub.hub.transport import call

    if Path(spec.source).exists():
        raise DataError(
            f"The local folder {spec.source} would be read in place of the Hub data set of that "
            f"name. Run from another folder or, if the folder is meant, write ./{spec.source}."
        )
    # The viewer's export of a data set is served by another host, and follows no commit.
    export, datasets.config.USE_PARQUET_EXPORT = datasets.config.USE_PARQUET_EXPORT, False
    try:
        commit = resolve_revision(spec.source, spec.revision, token=token)
        action = f"read {spec.source}"
        where = {"path": spec.source, "name": spec.config, "revision": commit, "token": token}
        builder = call(action, lambda: datasets.load_dataset_builder(**where))
        splits = builder.config.data_files
        check_data_files(spec.source, commit, [f for fs in splits.values() for f in fs], token)
        dataset = call(action, lambda: datasets.load_dataset(**where, split=spec.split))
        files = []
        is_json = chat and builder.name == "json" and not builder.config.field
        if is_json or builder.name == "imagefolder":
            manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=token))
            files = call(action, lambda: manager.download(list(splits[spec.split])))
    except Exception as error:  # `datasets` lets errors of every kind through
        raise DataError(f"Cannot get the data set {spec}. {error} {_MIRROR_HINT}") from None
    finally:
        datasets.config.USE_PARQUET_EXPORT = export
    rows = Rows.of(dataset.with_format("arrow")[:], str(spec), files=set(files))
    if is_json and all(re.search(r"\.(nd)?jsonl?(\.gz)?$", file) for file in files):
        rows = _as_written(rows, files)
    return rows, commit


def _as_written(rows: Rows, files: list[str]) -> Rows:
    """Take tools and their calls from the JSON itself: `datasets` changes their order and types."""
    table = rows.table
    names = [x for x in rows.names if re.search("struct.*struct|json", str(table[x].type))]
    if not any(holds_messages(rows, name) for name in rows.names):
        return rows
    cells: dict[str, list[Any]] = {name: [] for name in names}
    for part in map(_read_file, files if names else ()):
        for name in names:
            cells[name] += part.values(name) if name in part.names else [None] * len(part)
    for name in names:
        table = table.set_column(rows.names.index(name), name, as_column(cells[name]))
    return replace(rows, table=table)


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


# These come with scikit-learn, and so need no network. Each has the number of its training rows.
_BUILTIN: dict[str, tuple[Callable[[], Table], int]] = {
    f"{BUILTIN_PREFIX}diabetes": (_diabetes, _DIABETES_ROWS),
    f"{BUILTIN_PREFIX}digits": (_digits, 1200),
    f"{BUILTIN_PREFIX}photos": (_photos, 1200),
}


def _builtin(spec: DatasetSpec, kind: Kind, labels: Labels) -> Table:
    """Return a whole split: the start of a fixed shuffle is ``train``, and the rest ``test``."""
    if spec.source not in _BUILTIN:
        raise DataError(f"There is no data set {spec.source}. {suggest(spec.source, _BUILTIN)}")
    if kind != "tensors":
        raise DataError(f"{spec.source} holds no text, and the card's model reads text.")
    load, rows = _BUILTIN[spec.source]
    splits = {"train": slice(rows), "test": slice(rows, None)}
    if spec.split not in splits:
        raise DataError(f"{spec.source} has no split {spec.split!r}. {suggest(spec.split, splits)}")
    if given := [key for key, value in spec if value is not None and key not in _BUILTIN_KEYS]:
        raise DataError(f"{spec.source} takes no {' or '.join(given)}. Remove it from the card.")
    table = load()
    if labels == "classes" and not are_classes(table.labels):
        raise DataError(f"{spec.source} has no classes. Give the card `objective: regression`.")
    table = Table(table.inputs, table.labels.float()) if labels == "numbers" else table
    return table.take(permutation(len(table), 0, spec.source)[splits[spec.split]])
