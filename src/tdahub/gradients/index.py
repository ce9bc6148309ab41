"""Every training row's projected gradient, in shards on the disk."""

import json
import shutil
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout
from torch import Tensor

from tdahub._progress import progress
from tdahub.data.batches import batches
from tdahub.errors import ExplainerError, IntegrityError
from tdahub.gradients.batch import GradientBatch, join
from tdahub.gradients.budget import count
from tdahub.gradients.network import even_spans
from tdahub.store.code_hash import hash_arguments
from tdahub.store.disk import check_room, exclusive, write_text
from tdahub.store.manifest import format_version, hash_json
from tdahub.store.tensors import hash_tensors, load_tensors, save_tensors
from tdahub.training.workers import Workers

FORMAT_VERSION = 1
_HEADER, _LOCKS = "index.json", ".locks"
# A shard is as large as all of these allow. A kill loses the work of one.
_SHARD_BYTES, _SHARD_TOKENS = 2**25, 2**15
_DIFFERENCES = {
    "rank": "another rank",
    "seed": "another seed",
    "precision": "another precision",
    "layers": "other layers",
    "loss": "another objective, loss_fn or temperature",
    "weights": "another model",
    "data": "other training rows",
}

Tensors = dict[str, Tensor]


class Index:
    """What `Gradients.stored` returns. It is whole once it is made.

    Attributes
    ----------
    columns : dict
        Each layer's slice of the ``D`` features.
    """

    def __init__(
        self, gradients: Any, folder: str | Path | None, rank: int, seed: int, workers: Workers
    ) -> None:
        self._gradients, self._network = gradients, gradients.network
        self._rank, self._seed = count("rank", rank), seed
        sizes = [
            min(height, rank) * min(width, rank) for height, width in gradients.layers.values()
        ]
        edges = list(accumulate(map(int, sizes), initial=0))
        self.columns = dict(zip(gradients.layers, map(slice, edges, edges[1:]), strict=False))
        self._row_bytes, self._intact = edges[-1] * self._network.dtype.itemsize, set[str]()
        self.folder = (
            Path(folder or tempfile.mkdtemp(prefix="tdahub-index-")).expanduser().absolute()
        )
        if not folder:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        try:
            header = self._header()
            self._id = header["id"]
            self._spans = even_spans(len(gradients.dataset), header["shard_rows"])
            self._fill(workers)
        except OSError as error:
            raise ExplainerError(
                f"Cannot keep an index in {self.folder}: {error}. What is done is kept. Mend that, "
                "or name another folder with index=."
            ) from error

    @property
    def nbytes(self) -> int:
        """The size of its files."""
        return sum(file.stat().st_size for file in self.folder.glob("[!.]*"))

    def project(self, batch: GradientBatch) -> Tensor:
        """Return the features ``[B, D]`` of any gradients."""
        return batch.project_sides(self._rank, self._seed).dense()

    def shards(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield rows ``[B]``, the features ``[B, D]`` of their directions, and their scales."""
        with progress("Reading the index", len(self._spans)) as advance:
            for span in self._spans:
                shard = self._read(_shard_name(span))
                yield shard["rows"], shard["features"], shard["scales"]
                advance(1)

    def kept(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return what `compute` makes of the shards. Later processes find it under this `name`."""
        with suppress(IntegrityError):
            return self._read(name)
        tensors = compute()
        with suppress(OSError):  # Someone else's index may be read-only.
            self._write(name, tensors)
        return tensors

    def _header(self) -> dict[str, Any]:
        """Return what the index was made from, and refuse one that was made from anything else."""
        gradients, network, path = self._gradients, self._network, self.folder / _HEADER
        weights = {k: x for k, x in network.model.state_dict().items() if isinstance(x, Tensor)}
        options = gradients.options
        own: dict[str, Any] = {
            "rank": self._rank,
            "seed": self._seed,
            "precision": "bfloat16" if network.is_narrow else str(network.dtype)[6:],
            "layers": [[name, *shape] for name, shape in gradients.layers.items()],
            "loss": hash_arguments(
                {
                    "objective": options.loss_fn or gradients.derivatives.objective.identity(),
                    "temperature": float(options.temperature),
                }
            ),
            "weights": hash_tensors(weights),
            "data": hash_json([_hash(*x) for x in batches(gradients.dataset, 1024)]),
        }
        # No hash sees a model's code or its settings, but the gradients of a few rows show them.
        ends = torch.tensor([0, len(gradients.dataset) - 1]).unique()  # The last is the longest.
        batch = join([each for _, each in gradients.passes(ends)])
        probe = [batch.with_scales(1).project(32).cpu(), batch.scales.cpu()]
        if not path.exists():
            with exclusive(self.folder / _LOCKS / _HEADER, "starting the index"):
                if not path.exists():
                    self._start(own | {"probe": [x.tolist() for x in probe]})
        try:
            header = json.loads(path.read_bytes())
            format_version(header, FORMAT_VERSION, str(path))
            faults = [what for key, what in _DIFFERENCES.items() if header[key] != own[key]]
            stored = map(torch.tensor, header["probe"])
            if not (faults or all(map(network.agree, stored, probe))):
                faults = ["other code or settings of the model"]
        except (ValueError, KeyError) as error:
            raise IntegrityError(f"{path} is damaged. Delete its folder.") from error
        if faults:
            raise ExplainerError(
                f"The index in {self.folder} was made for {' and '.join(faults)}. Name another "
                "folder, or delete this one."
            )
        return header

    def _start(self, described: Mapping[str, Any]) -> None:
        if others := sorted(self.folder.glob("[!.]*")):
            raise ExplainerError(
                f"{self.folder} holds {others[0].name} and no {_HEADER}, so it is no index. Name a "
                "new or empty folder."
            )
        tokens = float(self._network.row_sizes[:, 0].double().mean())
        rows = max(1, min(_SHARD_BYTES // self._row_bytes, int(_SHARD_TOKENS / tokens)))
        header = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, "shard_rows": rows}
        write_text(self.folder / _HEADER, json.dumps(header | dict(described)))

    def _fill(self, workers: Workers) -> None:
        gradients, missing = self._gradients, [x for x in self._spans if self._lacks(x)]
        if not missing:
            return
        check_room(self.folder, sum(x.stop - x.start for x in missing) * self._row_bytes)
        # Without a number, "cuda" stands for all the GPUs, of which each worker takes one.
        device, is_alone = torch.device(self._network.device.type), workers == Workers(1)
        make = None if is_alone else gradients.remade(workers.count)
        filling = _Filling(make, self._rank, self._seed, device, self._id)
        _MADE[self._id] = gradients

        def finish(span: slice, shard: Tensors) -> None:
            self._write(_shard_name(span), shard)
            advance(1)

        with progress("Filling the index", len(missing)) as advance:
            if not is_alone:
                workers.run(filling, missing, finish)  # type: ignore[arg-type]
            # Other processes may fill the same folder. Take what is free, then wait for the rest.
            for wait in (False, True):
                for span in filter(self._lacks, missing):
                    lock = self.folder / _LOCKS / _shard_name(span)
                    with suppress(Timeout), exclusive(lock, "filling the index", wait=wait):
                        if self._lacks(span):
                            finish(span, filling.run(span))

    def _lacks(self, span: slice) -> bool:
        return not self._path(_shard_name(span)).exists()

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _checksum(self, name: str, tensors: Tensors) -> int:
        """It covers the name and the index too, so that no other shard passes for this one."""
        total = zlib.crc32(f"{self._id} {name}".encode())
        for key in sorted(tensors):
            total = zlib.crc32(tensors[key].cpu().contiguous().numpy().data, total)
        return total

    def _write(self, name: str, tensors: Tensors) -> None:
        checksum = torch.tensor(self._checksum(name, tensors))
        save_tensors(self._path(name), tensors | {"checksum": checksum})

    def _read(self, name: str) -> Tensors:
        """Map a file into memory. Its checksum is compared the first time."""
        with suppress(IntegrityError, KeyError):
            tensors = load_tensors(self._path(name))
            checksum = int(tensors.pop("checksum"))
            if name in self._intact or checksum == self._checksum(name, tensors):
                self._intact.add(name)
                device = self._network.device
                return {key: x if key == "rows" else x.to(device) for key, x in tensors.items()}
        raise IntegrityError(
            f"{self._path(name)} is missing, damaged or of another index. Delete it, and make the "
            "explainer again, which computes that shard alone."
        )


def _shard_name(span: slice) -> str:
    return f"shard-{span.start:010}"


def _hash(inputs: Any, targets: Tensor) -> str:
    fields = inputs if isinstance(inputs, Mapping) else {"": inputs}
    return hash_tensors({f"input {key}": x for key, x in fields.items()} | {"targets": targets})


# The `Gradients` that fills an index in this process, by the index's id. Ray sends its work anew
# with each job, and a worker should set up only once.
_MADE: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_LAST_MADE: list[Any] = []


@dataclass(frozen=True, eq=False)
class _Filling:
    """All that a worker needs. It returns shards, and so needs no disk."""

    make: Any  # what `Gradients.remade` returns
    rank: int
    seed: int
    device: torch.device
    index_id: str

    def run(self, span: slice) -> Tensors:
        if (gradients := _MADE.get(self.index_id)) is None:
            gradients = _MADE[self.index_id] = self.make(self.device)
            _LAST_MADE[:] = [gradients]
        parts = []
        with gradients.network.running():
            for rows, batch in gradients.passes(torch.arange(span.start, span.stop)):
                features = batch.with_scales(1).project_sides(self.rank, self.seed).dense()
                parts.append((rows, features, batch.scales))
                del batch  # before the next is made
        columns = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        return dict(zip(("rows", "features", "scales"), columns, strict=True))
