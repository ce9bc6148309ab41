"""How a bundle holds its data: embedded as Parquet, or referred to by Hub commit and hash."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tdahub.config import settings
from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources.decoding import Decoded
from tdahub.data.sources.reading import read_source
from tdahub.data.table import Labels, Table, read_table, write_table
from tdahub.data.tabular.coding import Coding
from tdahub.errors import ConfigError, DataError, IntegrityError
from tdahub.store.bundle import DATA, Bundle


def store_table(folder: Path, role: str, table: Table, commit: str | None) -> dict[str, Any]:
    """Embed `table` in the bundle unless the Hub holds it, and return its entry in data.json."""
    entry: dict[str, Any] = {"rows": len(table), "sha256": table.content_hash()}
    if role == "train" and isinstance(table, Decoded):
        entry["coding"] = table.coding.model_dump(mode="json", exclude_defaults=True)
    if commit:
        write_table(_cached(entry["sha256"]), table)
        return {**entry, "revision": commit}
    write_table(folder / _embedded(role), table)
    return entry


def load_table(
    bundle: Bundle,
    role: str,
    spec: DatasetSpec,
    *,
    kind: Kind = "tensors",
    labels: Labels = "classes",
    offline: bool = False,
    token: str | None = None,
) -> Table:
    """Return the rows that `bundle` was built on, checked against their content hash."""
    entry = bundle.read_json(DATA).get(role)
    if entry is None or not re.fullmatch("[0-9a-f]{64}", str(entry["sha256"])):
        raise IntegrityError(f"{DATA} of {bundle.card.id} has no valid entry for its {role} data.")
    if "revision" not in entry:
        return _checked(read_table(bundle.file(_embedded(role))), entry["sha256"], spec)
    cached = _cached(entry["sha256"])
    with suppress(IntegrityError):  # not fetched yet, or damaged since
        return _checked(read_table(cached), entry["sha256"], spec)
    if offline and not settings.data_mirror():
        raise DataError(f"{spec} is not in the cache. Load {bundle.card.id} once while online.")
    pinned = spec.model_copy(update={"revision": str(entry["revision"])})
    table, _ = read_source(
        pinned, token, kind=kind, labels=labels, role=role, trained=_coding(bundle)
    )
    write_table(cached, _checked(table, entry["sha256"], spec))
    return table


def class_names(bundle: Bundle) -> list[str] | None:
    """Return the label that each class number stands for, unless the labels were those numbers."""
    return _coding(bundle).classes


def _coding(bundle: Bundle) -> Coding:
    stored = bundle.read_json(DATA).get("train", {}).get("coding", {})
    try:
        return Coding.parse(stored, f"The coding in {DATA} of {bundle.card.id}")
    except ConfigError as error:
        raise IntegrityError(str(error)) from None


def _embedded(role: str) -> str:
    return f"data/{role}.parquet"


def _cached(content_hash: str) -> Path:
    return settings.home() / "data" / f"{content_hash}.parquet"


def _checked(table: Table, content_hash: str, spec: DatasetSpec) -> Table:
    if table.content_hash() != content_hash:
        raise IntegrityError(
            f"The rows of {spec} do not match their content hash: they are not the data that this "
            "benchmark was built on. If TDAHUB_DATA_MIRROR is set, check its files or unset it."
        )
    return table
