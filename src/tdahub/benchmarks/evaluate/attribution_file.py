"""Attributions made elsewhere: a tensor, an array or a file, read a block at a time."""

import io
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tdahub._progress import notice
from tdahub.errors import MetricError
from tdahub.metrics.blocks import as_float, as_matrix, check_shape
from tdahub.store import room

_HEADER_BYTES = 2**16
_MAX_ROWS = 10_000_000


@dataclass(frozen=True)
class Given:
    """Attributions of some `shape`; ``read(rows)`` returns those queries' rows."""

    shape: Sequence[int]
    query_ids: Any
    read: Callable[[list[int]], Any]


def given_blocks(
    attributions: Any,
    query_ids: Any,
    wanted: list[int],
    shape: tuple[int, ...],
    runs: Sequence[slice],
) -> Generator[Tensor, None, None]:
    """Yield the rows of the queries `wanted`, in that order, in `runs`. They make up `shape`."""
    with _opened(attributions) as given:
        ids = _agreed_ids(query_ids, given.query_ids)
        # Self-influence is one row, and may come as the vector that explainers return.
        flat = shape[:-1] == (1,) and tuple(given.shape) == shape[1:]
        expected = shape if ids is None else (*shape[:-2], len(ids), shape[-1])
        check_shape(shape if flat else given.shape, expected)
        rows = list(range(len(wanted))) if ids is None else _rows_of(wanted, ids)
        for run in runs:
            yield as_float(given.read([]))[None] if flat else as_float(given.read(rows[run]))


def _agreed_ids(passed: Any, stored: Any) -> list[int] | None:
    first, second = (None if ids is None else _as_ids(ids) for ids in (passed, stored))
    if first is not None and second is not None and first != second:
        raise MetricError("query_ids differ from those in the file. Leave the argument out.")
    return second if first is None else first


def _as_ids(ids: Any) -> list[int]:
    ids = as_matrix(ids)
    listed: list[Any] = ids.tolist() if ids.ndim == 1 else [None]
    if not all(type(i) is int or (type(i) is float and i.is_integer()) for i in listed):
        raise MetricError(
            f"query_ids must be a list of whole numbers, one a row, not {ids.dtype} of shape "
            f"{list(ids.shape)}. Take them from bench.queries().ids."
        )
    return [int(i) for i in listed]


def _rows_of(wanted: list[int], ids: list[int]) -> list[int]:
    row_of: dict[int, int] = {}
    for row, query in enumerate(ids):
        if row_of.setdefault(query, row) != row:
            raise MetricError(f"Query {query} is in query_ids twice: rows {row_of[query]}, {row}.")
    if missing := [query for query in wanted if query not in row_of]:
        raise MetricError(
            f"There are no attributions for {len(missing)} of the {len(wanted)} queries, such as "
            f"query {missing[0]}. Give score the max_eval_n, eval_seed and split that made them."
        )
    if len(ids) > len(wanted):
        notice(f"Scoring the {len(wanted)} queries asked for, of the {len(ids)} rows given.")
    return [row_of[query] for query in wanted]


def _take(matrix: Any, rows: list[int]) -> Any:
    return matrix[..., rows, :] if rows else matrix[:]


@contextmanager
def _opened(attributions: Any) -> Iterator[Given]:
    if not isinstance(attributions, str | PathLike):
        matrix = as_matrix(attributions)
        yield Given(matrix.shape, None, lambda rows: _take(matrix, rows))
        return
    path = Path(attributions)
    try:
        if path.suffix.lower() == ".safetensors":
            yield _safetensors(path)
        elif path.suffix.lower() == ".npz":
            with tempfile.TemporaryDirectory(prefix="tdahub-") as folder:
                yield _npz(path, Path(folder) / "attributions.npy")
        else:
            raise MetricError(
                f"{path} must be a .safetensors or .npz file with attributions and query_ids."
            )
    except (
        OSError,
        ValueError,
        EOFError,
        SafetensorError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise MetricError(f"Cannot read attributions from {path}: {error}") from error


def _check_keys(path: Path, keys: Sequence[str]) -> None:
    # A misspelt query_ids must not pass for none, as the rows would be matched by position.
    if "attributions" not in keys or ("query_ids" not in keys and len(keys) > 1):
        raise MetricError(
            f"{path} must hold arrays named attributions and query_ids, but holds "
            f"{', '.join(sorted(keys)[:10]) or 'nothing'}."
        )


def _check_count(shape: Sequence[int]) -> None:
    if np.prod(shape, dtype=float) > _MAX_ROWS:
        raise ValueError(f"it has more than {_MAX_ROWS:,} query_ids")


# Both readers map the file anew for each block, so that the pages read do not stay resident.
def _safetensors(path: Path) -> Given:
    def read(rows: list[int]) -> Tensor:
        with safe_open(path, framework="pt") as file:
            matrix = file.get_slice("attributions")
            if not rows:
                return matrix[:].clone()
            lead = (slice(None),) * (len(shape) - 2)
            return torch.cat([matrix[*lead, row : row + 1] for row in rows], -2)

    with safe_open(path, framework="pt") as file:
        keys = file.keys()
        _check_keys(path, keys)
        shape = file.get_slice("attributions").get_shape()
        ids = None
        if "query_ids" in keys:
            _check_count(file.get_slice("query_ids").get_shape())
            ids = file.get_tensor("query_ids").clone()
    return Given(shape, ids, read)


def _npz(path: Path, scratch: Path) -> Given:
    def read(rows: list[int]) -> np.ndarray:
        if not scratch.exists():  # only once the shape in its header has been accepted
            with zipfile.ZipFile(path) as archive:
                if (size := archive.getinfo(scratch.name).file_size) > room.MAX_BYTES:
                    raise ValueError(
                        f"it unpacks to {size:,} bytes, over the limit of {room.MAX_BYTES >> 30} "
                        "GiB. Save it as .safetensors, which is read in place"
                    )
                room.check_room(scratch.parent, size)
                archive.extract(scratch.name, scratch.parent)
        return np.array(_take(np.load(scratch, mmap_mode="r"), rows))

    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        _check_keys(path, keys)
        shape, ids = _npy_shape(archive, "attributions"), None
        if "query_ids" in keys:
            _check_count(_npy_shape(archive, "query_ids"))
            with archive.open("query_ids.npy") as member:
                ids = np.lib.format.read_array(member, allow_pickle=False)
    return Given(shape, ids, read)


def _npy_shape(archive: zipfile.ZipFile, key: str) -> tuple[int, ...]:
    with archive.open(f"{key}.npy") as member:
        header = io.BytesIO(member.read(_HEADER_BYTES))  # whatever length it claims
    if np.lib.format.read_magic(header) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(header)
    size = header.tell() + np.prod(shape, dtype=object) * dtype.itemsize
    if dtype.kind not in "biuf":
        raise ValueError(f"{key} must be real numbers, not {dtype}")
    if archive.getinfo(f"{key}.npy").file_size != size:
        raise ValueError(f"{key} does not have the size of its shape, {list(shape)}")
    return shape
