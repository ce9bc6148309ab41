"""What an explainer costs: metrics that run it themselves, and the memory of a scored run."""

import ctypes
import gc
import sys
import tempfile
import threading
import time
import tracemalloc
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache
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


class _HeapInfo(ctypes.Structure):
    """What glibc's ``mallinfo2`` returns."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


@cache
def _heap_counter() -> Callable[[], int] | None:
    """Return what counts the bytes that are allocated now, if it is seen to count a tensor's."""
    read = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if read is None:
        return None
    read.restype = _HeapInfo

    def count() -> int:
        counts = read().counts
        return counts[4] + counts[7]  # in mapped regions, and in the heap

    before, probe = count(), torch.empty(2**26, dtype=torch.uint8, device="cpu")
    return count if count() - before > probe.nbytes / 2 else None


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


class MemoryRise:
    """The most bytes that this process has allocated beyond those at the start, and its GPUs.

    It counts allocations, since the resident size hides what fits into memory that an earlier
    method freed. It samples them, since following each one would slow the run that is timed.
    `host` is None where the allocator cannot be asked.
    """

    _after_collection = 0  # the bytes in use when garbage was last collected

    def __init__(self) -> None:
        self._count = _heap_counter()
        # An earlier method's garbage, freed during this run, would hide as much of its rise.
        # Collecting takes longer than a small run, so it waits until there may be 4 MB.
        if abs(sum(self._in_use()) - MemoryRise._after_collection) > 4e6:
            gc.collect()
            MemoryRise._after_collection = sum(self._in_use())
        self._host_before, self._gpu_before = self._in_use()
        self.host, self.gpu = 0 if self._count else None, 0

    def _in_use(self) -> tuple[int, int]:
        return self._count() if self._count else 0, sum(map(torch.cuda.memory_allocated, _gpus()))

    def _sample(self, done: threading.Event) -> None:
        while self._count and not done.is_set():
            start = time.thread_time()
            self.host = max(self.host or 0, self._count() - self._host_before)
            # Counting a fragmented heap is slow, and holds up the run.
            done.wait(max(0.002, 50 * (time.thread_time() - start)))

    def during(self, blocks: Iterator[Tensor]) -> Iterator[Tensor]:
        """Yield `blocks`, and watch only while they are made: scoring one may train models.

        This resets torch's statistics of peak memory on every GPU.
        """
        while True:
            for gpu in _gpus():
                torch.cuda.reset_peak_memory_stats(gpu)
            done = threading.Event()
            sampler = threading.Thread(target=self._sample, args=[done], daemon=True)
            sampler.start()
            try:
                block = next(blocks, None)
            finally:
                done.set()
                sampler.join()
            peak = sum(map(torch.cuda.max_memory_allocated, _gpus()))
            self.gpu = max(self.gpu, peak - self._gpu_before)
            if block is None:
                return
            yield block


class _Allocations(TorchDispatchMode):
    """Follows the bytes of live tensors, and of Python and NumPy objects, from now on.

    Unlike `MemoryRise` it misses no short peak and works on any system, but it slows the run.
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
