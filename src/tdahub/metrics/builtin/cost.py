"""What an explainer costs. These metrics run it themselves, apart from the scoring pass."""

import gc
import tempfile
import time
import tracemalloc
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tdahub.metrics.base import IsolatedMetric
from tdahub.metrics.registry import register_metric

Maker = Callable[[], Any]
Batches = Iterable[tuple[Any, Tensor]]


def _work(explainer: Any, dataloader: Batches) -> Iterator[int]:
    """Explain each batch, or with no queries each training row, and yield how many were done."""
    idle = True
    for inputs, targets in dataloader:
        idle = False
        yield len(explainer.explain(inputs, targets))
    if idle:
        size = getattr(dataloader, "batch_size", 128)
        yield len(explainer.self_influence(batch_size=size))


def _clock() -> float:
    """Return the time once the accelerator, if one is in use, has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()


@register_metric()
class SetupTime(IsolatedMetric):
    """Seconds to construct the explainer."""

    name = "setup_time"
    higher_is_better = False

    def compute(self, make_explainer: Maker, dataloader: Batches) -> float:
        start = _clock()
        explainer = make_explainer()  # noqa: F841 (kept, so that its teardown is not timed)
        return _clock() - start


@register_metric()
class Latency(IsolatedMetric):
    """Seconds a query after set-up, or a training row for mislabeling detection."""

    name = "latency"
    higher_is_better = False

    def compute(self, make_explainer: Maker, dataloader: Batches) -> float:
        explainer = make_explainer()
        start = _clock()
        count = sum(_work(explainer, dataloader))
        return (_clock() - start) / count


class _Allocations(TorchDispatchMode):
    """Follows the bytes of live tensors, and of Python and NumPy objects, from now on.

    The resident size of the process would not do: it hides whatever fits into memory that an
    earlier explainer freed, and leaves out accelerators.
    """

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, int] = {}
        self._tensors = self.peak = 0
        self._python_before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()

    def note_peak(self) -> None:
        python = tracemalloc.get_traced_memory()[1] - self._python_before
        tracemalloc.reset_peak()
        self.peak = max(self.peak, self._tensors + python)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self.note_peak()
        old = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(output):
            key = id(storage)
            if key not in self._live:
                if key in old:
                    continue
                weakref.finalize(storage, self._resize, key, None)
            self._resize(key, storage.nbytes())
        self.note_peak()
        return output

    def _resize(self, key: int, size: int | None) -> None:
        self._tensors += (size or 0) - self._live.pop(key, 0)
        if size is not None:
            self._live[key] = size


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [t.untyped_storage() for t in tensors if t.layout == torch.strided and not t.is_meta]


@register_metric()
class PeakMemory(IsolatedMetric):
    """Most bytes of tensors, arrays and objects that the explainer holds at once, on any device."""

    name = "peak_memory"
    higher_is_better = False

    def compute(self, make_explainer: Maker, dataloader: Batches) -> float:
        with _Allocations():  # the first use imports much of torch, which must not be counted
            torch.zeros(1)
        gc.collect()
        tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            with _Allocations() as allocations:
                sum(_work(make_explainer(), dataloader))
            allocations.note_peak()
        finally:
            if not tracing:
                tracemalloc.stop()
        return allocations.peak


@register_metric()
class DiskUse(IsolatedMetric):
    """Most bytes in the explainer's ``cache_dir`` and temporary files, after set-up or a batch."""

    name = "disk_use"
    higher_is_better = False

    def compute(self, make_explainer: Maker, dataloader: Batches) -> float:
        with tempfile.TemporaryDirectory(prefix="tdahub-", ignore_cleanup_errors=True) as folder:
            before, tempfile.tempdir = tempfile.tempdir, folder
            try:
                explainer = make_explainer()
                return max(_size(folder), *(_size(folder) for _ in _work(explainer, dataloader)))
            finally:
                tempfile.tempdir = before


def _size(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
