"""How a bundle holds its data: embedded as Parquet, or referred to by Hub commit and hash.

A column holds each row's raw bytes, which read back far faster than coded images. The file's
metadata has the layout: each column's type and shape, where no shape means tokens of any length.
"""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from tdahub.config import settings
from tdahub.config.dataset import DatasetSpec
from tdahub.data.coding import Coding
from tdahub.data.examples import are_classes
from tdahub.data.first_format import PackedTable, holds_the_same
from tdahub.data.memory import MAX_BYTES, allocate
from tdahub.data.sources import read_source
from tdahub.data.table import DTYPES, MAX_TEXTS, Fields, Table, ragged
from tdahub.errors import ConfigError, DataError, IntegrityError
from tdahub.store.bundle import DATA, Bundle, build_locally
from tdahub.store.disk import atomic_path

FORMAT_VERSION = 2
MAX_ROWS = 50_000_000
MAX_TEXT_BYTES = 4 * 1024**3
_GROUP_BYTES = 16 * 1024**2
_Layout = dict[str, Any]


def store_table(folder: Path, role: str, table: Table, commit: str | None) -> dict[str, Any]:
    """Embed `table` in the bundle unless the Hub holds it, and return its entry in data.json."""
    entry = {"format_version": FORMAT_VERSION, "rows": len(table), "sha256": table.content_hash()}
    if role == "train" and table.coding:
        entry["coding"] = table.coding.model_dump(mode="json", exclude_defaults=True)
    if commit:
        write_table(_cached(entry), table)
        return {**entry, "revision": commit}
    write_table(folder / f"data/{role}.parquet", table)
    return entry


def load_table(
    bundle: Bundle,
    role: str,
    spec: DatasetSpec,
    *,
    offline: bool = False,
    **reading: Any,
) -> Table:
    """Return the rows that `bundle` was built on, checked against their content hash.

    `reading` is for `read_source`, if they have to be fetched.
    """
    entry = bundle.read_json(DATA).get(role)
    if entry is None or not re.fullmatch("[0-9a-f]{64}", str(entry["sha256"])):
        raise IntegrityError(f"{DATA} of {bundle.card.id} has no valid entry for its {role} data.")
    if entry.get("format_version", 1) not in (1, FORMAT_VERSION):
        raise IntegrityError(f"The data of {bundle.card.id} has a newer format. Upgrade tdahub.")
    if "revision" not in entry:
        return _checked(read_table(bundle.file(f"data/{role}.parquet")), entry, spec)
    with suppress(IntegrityError):  # not fetched yet, or damaged since
        return _checked(read_table(_cached(entry)), entry, spec)
    if offline and not (settings.data_mirror() or spec.is_builtin):
        raise DataError(f"{spec} is not in the cache. Load {bundle.card.id} once while online.")
    # A slim bundle that was built from a mirror knows its rows by their hash alone.
    pinned = (
        spec.model_copy(update={"revision": str(entry["revision"])}) if entry["revision"] else spec
    )
    table, _ = read_source(pinned, role=role, trained=coding_of(bundle), **reading)
    advice = f" {build_locally(bundle)}" if bundle.is_slim else ""
    write_table(_cached(entry), _checked(table, entry, spec, advice))
    return table


def was_built_on(bundle: Bundle, role: str, table: Table) -> bool:
    """Say whether `table` has the rows that `bundle` holds, in whichever format."""
    entry = bundle.read_json(DATA)[role]
    if table.content_hash() == entry["sha256"]:
        return True
    is_older = "format_version" not in entry and "revision" not in entry
    return is_older and holds_the_same(read_table(bundle.file(f"data/{role}.parquet")), table)


def class_names(bundle: Bundle) -> list[str] | None:
    """Return the label that each class number stands for, unless the labels were those numbers."""
    return coding_of(bundle).classes


def coding_of(bundle: Bundle) -> Coding:
    entry = bundle.read_json(DATA).get("train", {})
    stored = {**entry.get("coding", {}), "format_version": entry.get("format_version", 1)}
    try:
        return Coding.parse(stored, f"The coding in {DATA} of {bundle.card.id}")
    except ConfigError as error:
        raise IntegrityError(str(error)) from None


def _cached(entry: dict[str, Any]) -> Path:
    return settings.home() / "data" / f"{entry['sha256']}.parquet"


def _checked(table: Table, entry: dict[str, Any], spec: DatasetSpec, advice: str = "") -> Table:
    with suppress(LookupError, TypeError, ValueError, RuntimeError):  # fields that do not fit
        if table.content_hash() == entry["sha256"]:
            return table
    raise IntegrityError(
        f"The rows of {spec} do not match their content hash: they are not the data that this "
        "benchmark was built on. If TDAHUB_DATA_MIRROR is set, check its files or unset it."
        + advice
    )


def write_table(path: Path, table: Table) -> None:
    columns: dict[str, Any] = {}
    layout: _Layout
    if table.texts is not None:
        columns = {f"text_{k}": pa.array(text, pa.string()) for k, text in enumerate(table.texts.T)}
        layout = {"texts": len(columns)}
    elif isinstance(table.inputs, Fields):
        layout = {"inputs": {}, "pad_id": table.inputs.pad_id}
        for name, field in table.inputs.items():
            columns[f"input_{name}"], layout["inputs"][name] = _column(field)
    else:
        columns["input"], layout = _column(table.inputs)
    size = sum(column.nbytes for column in columns.values())
    if are_classes(table.labels):
        columns["label"] = table.labels.numpy()
    else:
        columns["label"], layout["label"] = _column(table.labels)
    with atomic_path(path) as part:
        pq.write_table(
            pa.table(columns, metadata={"tdahub": json.dumps(layout)}),
            part,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            row_group_size=max(1, _GROUP_BYTES * len(table) // size),
        )


def read_table(path: Path) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            layout = json.loads(file.schema_arrow.metadata[b"tdahub"])
            if "texts" in layout:
                columns = dict.fromkeys(f"text_{k}" for k in range(min(layout["texts"], MAX_TEXTS)))
            elif "inputs" in layout:
                columns = {f"input_{name}": form for name, form in layout["inputs"].items()}
            else:
                columns = {"input": layout}
            columns["label"] = layout.get("label")
            _check_size(file, columns)
            *inputs, labels = (_values(file, name, form) for name, form in columns.items())
            labels = torch.as_tensor(labels)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise IntegrityError(f"Cannot read the data in {path.name}: {error}") from error
    if "texts" in layout:
        return Table.of_texts(list(zip(*inputs, strict=True)), labels)
    if "inputs" in layout:
        fields = dict(zip(layout["inputs"], inputs, strict=True))
        return Table(Fields(fields, layout.get("pad_id")), labels)
    if "fields" in layout:
        return PackedTable(inputs[0], labels, layout=layout["fields"])
    return Table(inputs[0], labels)


def _column(rows: Tensor | np.ndarray) -> tuple[pa.Array, _Layout]:
    """Return a column of each row's bytes, and their layout."""
    if isinstance(rows, np.ndarray):
        tokens = (row.astype(np.int32).tobytes() for row in rows)
        return pa.array(tokens, pa.large_binary()), {"dtype": "int32", "shape": None}
    form = {"dtype": str(rows.numpy().dtype), "shape": list(rows.shape[1:])}
    buffers = [None, pa.py_buffer(rows.contiguous().numpy())]
    return pa.Array.from_buffers(pa.binary(_width(form)), len(rows), buffers), form


def _values(file: pq.ParquetFile, name: str, form: _Layout | None) -> Any:
    """Read a column. Texts and class numbers have no `form`."""
    if not _width(form):
        cells = file.read([name])[name].to_pylist()
        return ragged([np.frombuffer(cell, np.int32).copy() for cell in cells]) if form else cells
    assert form
    rows = allocate([file.metadata.num_rows, *form["shape"]], DTYPES[form["dtype"]])
    flat, start = rows.view(-1).view(torch.uint8).numpy(), 0
    for group in range(file.num_row_groups):
        column = file.read_row_group(group, [name])[name].combine_chunks()
        size = len(column) * _width(form)
        flat[start : start + size] = np.frombuffer(column.buffers()[1], np.uint8, size)
        start += size
    return rows


def _width(form: _Layout | None) -> int:
    """Return the bytes of a row, or 0 if they vary."""
    if form is None or form["shape"] is None:
        return 0
    if len(form["shape"]) > 8:
        raise ValueError("its rows have more than 8 dimensions")
    return math.prod(map(int, form["shape"])) * DTYPES[form["dtype"]].itemsize


def _check_size(file: pq.ParquetFile, columns: dict[str, Any]) -> None:
    """Refuse by its footer a file that `write_table` did not write, or that unpacks to too much."""
    rows, groups = file.metadata.num_rows, map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(k) for group in groups for k in range(group.num_columns)]
    size = rows * sum(map(_width, columns.values()))
    size += sum(c.total_uncompressed_size for c in chunks if c.physical_type == "BYTE_ARRAY")
    most = MAX_TEXT_BYTES if "text_0" in columns else MAX_BYTES
    if rows > MAX_ROWS or size > most:
        raise ValueError(
            f"it holds {rows:,} rows in {size:,} bytes, over the limit of {MAX_ROWS:,} rows or "
            f"{most >> 30} GiB"
        )
    # A dictionary would let every row repeat one long value.
    if (
        file.schema_arrow.types != [_type(name, form) for name, form in columns.items()]
        or any(set(chunk.encodings) - {"PLAIN", "RLE"} for chunk in chunks)
        or sum(chunk.num_values for chunk in chunks) != rows * len(columns)
    ):
        raise ValueError("its columns are not as tdahub writes them")


def _type(name: str, form: _Layout | None) -> pa.DataType:
    if form is None:
        return pa.int64() if name == "label" else pa.string()
    return pa.binary(min(_width(form), 2**31 - 1)) if _width(form) else pa.large_binary()
