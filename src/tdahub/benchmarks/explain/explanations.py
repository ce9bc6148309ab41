"""Attributions by way of the explanation cache."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.explain import published_explanations
from tdahub.benchmarks.explain.attribution import Method, attribute
from tdahub.benchmarks.explain.cache_key import record_for
from tdahub.benchmarks.explain.cached_pass import Compute, place_for, read_pass, write_pass
from tdahub.benchmarks.load.loading import benchmark_for
from tdahub.config.card import CardLike
from tdahub.errors import HubError
from tdahub.store.explanations import Entry, Folder, storing

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark


def attribution_blocks(
    bench: "Benchmark",
    method: Method,
    queries: Queries,
    seed: int,
    *,
    randomized: bool = False,
    cache_dir: Folder = None,
    use_cached_expl: bool = False,
    explanations_repo: str | None = None,
) -> Iterator[Tensor]:
    """Return the consecutive ``[B, N]`` blocks of one pass: computed, cached or published."""
    compute = _computing(bench, method, queries, seed, randomized)
    if cache_dir is None and not use_cached_expl and explanations_repo is None:
        return compute(0)
    record = record_for(bench, method, queries, seed, randomized)
    if explanations_repo is not None:
        return published_explanations.published_pass(record, explanations_repo)
    if use_cached_expl:
        return read_pass(record, cache_dir)
    return write_pass(record, cache_dir, compute, reuse=False)


def explain(cls: type["Benchmark"], *arguments: Any, **options: Any) -> Path:
    return _Run(cls, *arguments, **options).fill()[0].path


def explain_and_push_to_hub(
    cls: type["Benchmark"],
    *arguments: Any,
    repo_id: str,
    version: str | None = None,
    private: bool | None = None,
    token: str | None = None,
    **options: Any,
) -> Path:
    run = _Run(cls, *arguments, **options)
    repo = published_explanations.destination(repo_id, version, private, token)
    entries = run.fill()
    try:
        with storing():
            published_explanations.push_entries(repo, entries, version)
    except HubError as error:
        raise HubError(
            f"{error}\nThe explanations are cached: the same call again only pushes them."
        ) from None
    return entries[0].path


class _Run:
    """The passes that `Benchmark.explain` is asked for. Its arguments are checked on making it."""

    def __init__(
        self,
        cls: type["Benchmark"],
        config: "Benchmark | CardLike",
        explainer_cls: type,
        expl_kwargs: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        *,
        cache_dir: Folder = None,
        device: str | torch.device = "cpu",
        max_eval_n: int | None = 1000,
        eval_seed: int = 42,
        split: str = "test",
        repeats: int = 1,
        seed: int = 0,
    ) -> None:
        from tdahub.benchmarks.evaluate.evaluation import (  # which imports this module
            Options,
            as_method,
        )

        Options(repeats=repeats, seed=seed)
        method = as_method(explainer_cls, expl_kwargs, batch_size)
        bench = benchmark_for(cls, config, device)
        queries = bench.queries(max_eval_n, eval_seed, split=split)
        passes = [
            (bench, method, queries, int(seed) + repeat, randomized)
            for repeat in range(repeats)
            for randomized in ([False, True] if bench._task.passes == "randomized" else [False])
        ]
        self._passes = [(record_for(*each), _computing(*each)) for each in passes]
        self._cache_dir = cache_dir

    def fill(self) -> list[Entry]:
        """Compute what the cache lacks, and return the entries."""
        for record, compute in self._passes:
            for _ in write_pass(record, self._cache_dir, compute, reuse=True):
                pass
        return [Entry(place_for(record, self._cache_dir)) for record, _ in self._passes]


def _computing(
    bench: "Benchmark", method: Method, queries: Queries, seed: int, randomized: bool
) -> Compute:
    return lambda row: attribute(bench, method, queries[row:], seed, randomized=randomized)
