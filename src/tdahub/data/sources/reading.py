"""Reading the rows that a card names: local, built in, from the data mirror, or from the Hub."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from tdahub._progress import notice
from tdahub.config import settings
from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data.rows import Rows
from tdahub.data.sources.builtin import builtin_split
from tdahub.data.sources.decoding import Decoded, decode
from tdahub.data.sources.files import read_local
from tdahub.data.sources.parts import run_of, shuffled_part
from tdahub.data.table import Labels, Table
from tdahub.data.tabular.coding import Coding
from tdahub.errors import DataError

_MIRROR_HINT = "Without a network, point TDAHUB_DATA_MIRROR at a folder of Parquet files."
# A source's rows and, if they came from the Hub, the commit that holds them.
_Opened = tuple[Rows, str | None]


def read_sources(
    specs: Mapping[str, DatasetSpec], kind: Kind = "tensors", *, labels: Labels = "classes"
) -> dict[str, tuple[Table, str | None]]:
    """Return each role's rows and Hub commit. All are coded as the ``train`` role decides."""
    opened: dict[tuple[str | None, ...], _Opened] = {}
    found: dict[str, tuple[Table, str | None]] = {}
    trained = Coding()
    for role in sorted(specs, key=lambda role: role != "train"):
        spec, train = specs[role], specs.get("train")
        if spec.is_builtin:
            found[role] = _builtin(spec, kind, labels), None
            continue
        if (key := (*spec.origin, spec.revision)) not in opened:
            opened[key] = _open(spec, None, trained)
        if train and spec.origin == train.origin:
            spec = spec.model_copy(update={"decimal": spec.decimal or train.decimal})
        rows, commit = opened[key]
        table = decode(rows, spec, kind, labels, None if role == "train" else trained, role)
        trained, found[role] = table.coding, (table, commit)
    tables = {role: table for role, (table, _) in found.items()}
    _check_apart(specs, tables)
    _notice_copies(specs, tables)
    return {role: found[role] for role in specs}


def read_source(
    spec: DatasetSpec,
    token: str | None = None,
    *,
    kind: Kind = "tensors",
    labels: Labels = "classes",
    role: str = "train",
    trained: Coding | None = None,
) -> tuple[Table, str | None]:
    """Return one data set's rows and Hub commit, coded as `trained` if that is given."""
    if spec.is_builtin:
        return _builtin(spec, kind, labels), None
    rows, commit = _open(spec, token, trained or Coding())
    return decode(rows, spec, kind, labels, trained, role), commit


def _check_apart(specs: Mapping[str, DatasetSpec], tables: Mapping[str, Table]) -> None:
    """Refuse parts that the card shows as disjoint, but that were cut by different columns."""
    places = {role: table.places for role, table in tables.items() if isinstance(table, Decoded)}
    for first, second in combinations(sorted(places), 2):
        one, other = specs[first], specs[second]
        apart = one.origin == other.origin and not one.overlaps(other)
        if apart and np.intersect1d(places[first], places[second]).size:
            raise DataError(
                f"The {first} and {second} data share rows of {one}, as they read it "
                "differently. Give both the same `input`, `label`, `categorical` and `missing`."
            )


def _notice_copies(specs: Mapping[str, DatasetSpec], tables: Mapping[str, Table]) -> None:
    train, held = specs.get("train"), specs.get("eval")
    if train and held and held.is_local and held.origin != train.origin:
        seen = set(_row_hashes(tables["train"]))
        if copies := sum(row in seen for row in _row_hashes(tables["eval"])):
            notice(f"Rows of {held} whose inputs are in the training data too: {copies:,}.")


def _row_hashes(table: Table) -> Iterator[int]:
    if table.texts is not None:
        return (hash(tuple(row)) for row in table.texts)
    return (hash(row.tobytes()) for row in table.inputs.numpy())


def _builtin(spec: DatasetSpec, kind: Kind, labels: Labels) -> Table:
    if kind != "tensors":
        raise DataError(f"{spec.source} holds no text, and the card's model reads text.")
    table = builtin_split(spec, labels)
    table = table.take(run_of(spec, len(table)))
    return table.take(torch.from_numpy(shuffled_part(spec, len(table))))


def _open(spec: DatasetSpec, token: str | None, trained: Coding) -> _Opened:
    if spec.path:
        chosen = spec.input or spec.ignore or trained.columns or isinstance(spec.label, list)
        rows = read_local(spec.path, spec.header, every_column=not chosen)
        if rows.doubt:
            notice(rows.doubt)
        return rows, None
    if spec.is_local:
        raise DataError(
            f"{spec.source} stands for rows that a bundle holds, and cannot be read again. "
            "Load that bundle, or give the data's path as the source."
        )
    mirror = settings.data_mirror()
    return (_from_mirror(spec, mirror), None) if mirror else _from_hub(spec, token)


def _from_mirror(spec: DatasetSpec, mirror: Path) -> Rows:
    name = Path(spec.source, spec.config or "", f"{spec.split}.parquet")
    if not (mirror / name).is_file():
        raise DataError(
            f"{spec} is not in the data mirror: there is no {mirror / name}. "
            "Add the file, or unset TDAHUB_DATA_MIRROR to read from the Hub. "
            f"A local folder is written ./{spec.source}."
        )
    return replace(read_local(mirror / name), origin=str(spec))


def _from_hub(spec: DatasetSpec, token: str | None) -> _Opened:
    import datasets

    from tdahub.hub.datasets import check_data_files, resolve_revision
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
        if builder.name == "imagefolder":  # Its cells hold the paths of these files in the cache.
            manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=token))
            files = call(action, lambda: manager.download(list(splits[spec.split])))
    except Exception as error:  # `datasets` lets errors of every kind through
        raise DataError(f"Cannot get the data set {spec}. {error} {_MIRROR_HINT}") from None
    finally:
        datasets.config.USE_PARQUET_EXPORT = export
    return Rows.of(dataset.with_format("arrow")[:], str(spec), files=set(files)), commit
