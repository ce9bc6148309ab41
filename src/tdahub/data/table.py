"""Decoded rows, their content hash, and their Parquet form."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdahub.errors import IntegrityError
from tdahub.store import room
from tdahub.store.atomic import atomic_path
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import hash_tensors

IGNORE = -100  # a position that has no target
RESIDENT_BYTES = 2 * 1024**3
DTYPES = {name: getattr(torch, name) for name in ("uint8", "float32", "float64", "int32", "int64")}
MAX_ROWS = 50_000_000
MAX_TEXT_BYTES = 4 * 1024**3
_GROUP_BYTES = 16 * 1024**2
_GROUP_TEXTS = 4096
# How labels are read: as int64 class numbers, as float32, or as whichever the data holds.
# Sets of classes are float32 zeros and ones.
Labels = Literal["classes", "numbers", "any", "sets"]
MAX_TEXTS = 65  # a question and its choices


@dataclass(frozen=True)
class Table:
    """Rows of a data set: `inputs` ``[N, ...]`` and `labels` ``[N, ...]``, int64 or float32.

    As decoded, images are bytes ``[N, C, H, W]`` and numbers are float32. Text is in `texts`, an
    object array ``[N, K]`` of strings, and its `inputs` are ``[N, 0]``. `fields` describe inputs
    that are several tensors side by side.
    """

    inputs: Tensor
    labels: Tensor
    texts: np.ndarray | None = None
    fields: dict[str, Any] | None = field(default=None, kw_only=True)

    @staticmethod
    def of_texts(rows: Sequence[Sequence[str]] | np.ndarray, labels: Tensor) -> "Table":
        return Table(torch.empty(len(labels), 0), labels, np.array(rows, dtype=object))

    @staticmethod
    def cat(tables: Sequence["Table"]) -> "Table":
        texts = [table.texts for table in tables if table.texts is not None]
        return Table(
            torch.cat([table.inputs for table in tables]),
            joined_labels([table.labels for table in tables]),
            np.concatenate(texts) if texts else None,
        )

    @property
    def row_shape(self) -> list[Any]:
        if self.fields:
            return [self.fields]
        return list((self.inputs if self.texts is None else self.texts).shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor | slice) -> "Table":
        index = rows.numpy() if isinstance(rows, Tensor) else rows
        texts = None if self.texts is None else self.texts[index]
        return Table(self.inputs[rows], self.labels[rows], texts, fields=self.fields)

    def content_hash(self) -> str:
        if self.texts is not None:
            return hash_json({"texts": self.texts.tolist(), "labels": self.labels.tolist()})
        digest = hash_tensors({"inputs": self.inputs, "labels": self.labels})
        return hash_json([digest, self.fields]) if self.fields else digest


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an empty tensor: in memory up to `RESIDENT_BYTES`, beyond it on a temporary file."""
    size = int(np.prod(shape)) * dtype.itemsize
    if size <= RESIDENT_BYTES:
        return torch.empty(tuple(shape), dtype=dtype)
    room.check_room(Path(tempfile.gettempdir()), size)  # a map that outgrows its disk is a crash
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, dtype=np.uint8, mode="w+", shape=size)
    return torch.from_numpy(mapped).view(dtype).view(tuple(shape))


def joined_labels(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate labels. Words' tags are as wide as the longest row, and padded with −100."""
    if all(part.ndim == 2 and not part.is_floating_point() for part in parts):
        width = max(part.shape[1] for part in parts)
        parts = [pad(part, (0, width - part.shape[1]), value=IGNORE) for part in parts]
    return torch.cat(list(parts))


def are_classes(labels: Tensor) -> bool:
    return labels.ndim == 1 and not labels.is_floating_point()


def write_table(path: Path, table: Table) -> None:
    """Write each input as its raw bytes, which read back far faster than coded images."""
    layout: dict[str, Any]
    if table.texts is not None:
        columns = {f"text_{k}": pa.array(text, pa.string()) for k, text in enumerate(table.texts.T)}
        layout, group = {"texts": len(columns)}, _GROUP_TEXTS
    else:
        column, layout = _packed(table.inputs)
        layout |= {"fields": table.fields} if table.fields else {}
        columns, group = {"input": column}, max(1, _GROUP_BYTES // _width(layout))
    if are_classes(table.labels):
        columns["label"] = table.labels.numpy()
    else:
        columns["label"], layout["label"] = _packed(table.labels)
    with atomic_path(path) as part:
        pq.write_table(
            pa.table(columns, metadata={"tdahub": json.dumps(layout)}),
            part,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            row_group_size=group,
        )


def read_table(path: Path) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            layout = json.loads(file.schema_arrow.metadata[b"tdahub"])
            _check_size(file, layout)
            if "label" in layout:
                labels = _unpacked(file, "label", layout["label"])
            else:
                labels = torch.tensor(file.read(["label"])["label"].to_numpy())
            if "texts" not in layout:
                return Table(_unpacked(file, "input", layout), labels, fields=layout.get("fields"))
            names = [f"text_{k}" for k in range(min(layout["texts"], MAX_TEXTS))]
            texts = [column.to_pylist() for column in file.read(names).columns]
            return Table.of_texts(list(zip(*texts, strict=True)), labels)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise IntegrityError(f"Cannot read the data in {path.name}: {error}") from error


def _packed(rows: Tensor) -> tuple[pa.Array, dict[str, Any]]:
    """Return a column of each row's bytes, and their layout."""
    layout = {"dtype": str(rows.numpy().dtype), "shape": list(rows.shape[1:])}
    buffers = [None, pa.py_buffer(rows.contiguous().numpy())]
    return pa.Array.from_buffers(pa.binary(_width(layout)), len(rows), buffers), layout


def _unpacked(file: pq.ParquetFile, name: str, layout: dict[str, Any]) -> Tensor:
    rows = allocate([file.metadata.num_rows, *layout["shape"]], DTYPES[layout["dtype"]])
    flat, start = rows.view(-1).view(torch.uint8).numpy(), 0
    for group in range(file.num_row_groups):
        column = file.read_row_group(group, [name])[name].combine_chunks()
        size = len(column) * _width(layout)
        flat[start : start + size] = np.frombuffer(column.buffers()[1], np.uint8, size)
        start += size
    return rows


def _width(layout: dict[str, Any]) -> int:
    if len(layout["shape"]) > 8:
        raise ValueError("its rows have more than 8 dimensions")
    return math.prod(map(int, layout["shape"])) * DTYPES[layout["dtype"]].itemsize


def _check_size(file: pq.ParquetFile, layout: dict[str, Any]) -> None:
    """Refuse by its footer a file that `write_table` did not write, or that unpacks to too much."""
    rows, groups = file.metadata.num_rows, map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(k) for group in groups for k in range(group.num_columns)]
    label = _width(layout["label"]) if "label" in layout else 0
    if "texts" in layout:
        kinds, most = [pa.string()] * min(layout["texts"], MAX_TEXTS), MAX_TEXT_BYTES
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
    else:
        kinds, most = [pa.binary(min(_width(layout), 2**31 - 1))], room.MAX_BYTES
        size = rows * _width(layout)
    if rows > MAX_ROWS or (size := size + rows * label) > most:
        raise ValueError(
            f"it holds {rows:,} rows in {size:,} bytes, over the limit of {MAX_ROWS:,} rows or "
            f"{most >> 30} GiB"
        )
    kinds.append(pa.binary(min(label, 2**31 - 1)) if "label" in layout else pa.int64())
    # A dictionary would let every row repeat one long value.
    if (
        file.schema_arrow.types != kinds
        or any(set(chunk.encodings) - {"PLAIN", "RLE"} for chunk in chunks)
        or sum(chunk.num_values for chunk in chunks) != rows * len(kinds)
    ):
        raise ValueError("its columns are not as tdahub writes them")
