"""Benchmarks from whatever names them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tdahub.benchmarks.core.devices import usable_device
from tdahub.benchmarks.core.registry import class_for
from tdahub.benchmarks.load.locating import PathLike, locate
from tdahub.config.card import Card, CardLike

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark


def open_benchmark(
    bench_id: PathLike,
    asked: type["Benchmark"] | None = None,
    device: str | torch.device = "cpu",
    *,
    offline: bool = False,
    token: str | None = None,
    build: bool = True,
    model: Any = None,
    **source: Any,
) -> "Benchmark":
    """Load by id without making the model, which scoring a matrix does not need."""
    device = usable_device(device)
    located = locate(
        bench_id, offline=offline, token=token, build_on=device if build else None, **source
    )
    kind = class_for(located.bundle.card, asked)
    return kind(located, device, offline=offline, token=token, model=model)


def benchmark_for(
    asked: type["Benchmark"], given: "Benchmark | CardLike", device: str | torch.device = "cpu"
) -> "Benchmark":
    """Return `given` if it is a benchmark, else the one that this card or id names."""
    from tdahub.benchmarks.benchmark import Benchmark

    if isinstance(given, Benchmark):
        class_for(given.config, asked)
        return given
    if isinstance(given, Card | Mapping) or Path(given).expanduser().is_file():
        return asked.from_config(given, device=device)
    return open_benchmark(given, asked, device)
