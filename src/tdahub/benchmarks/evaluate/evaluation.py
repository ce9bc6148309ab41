"""The evaluation run: explain the queries, score each repeat on its own, and summarise."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tdahub.benchmarks.evaluate.attribution_file import given_blocks
from tdahub.benchmarks.evaluate.cost_metrics import run_isolated
from tdahub.benchmarks.evaluate.scoring import Scoring
from tdahub.benchmarks.explain import explanations
from tdahub.benchmarks.explain.attribution import Method
from tdahub.benchmarks.results.provenance import described, qualified_name
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.errors import ConfigError
from tdahub.metrics.blocks import reblock
from tdahub.metrics.reducers import Reducer, check_reducer
from tdahub.metrics.suite import NEEDS_COMPARE, NEEDS_EXPLAINER, Metrics
from tdahub.store.explanations import Folder
from tdahub.store.tensors import load_tensors, save_tensors

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark


@dataclass(frozen=True)
class Options:
    """The arguments of `evaluate` that are the same for every method in a comparison."""

    batch_size: int | None = None
    max_eval_n: int | None = 1000
    eval_seed: int = 42
    cache_dir: Folder = None
    use_cached_expl: bool = False
    metrics: Metrics = None
    repeats: int = 1
    reducer: Reducer = "mean"
    split: str = "test"
    seed: int = 0
    explanations_repo: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("repeats", 1), ("seed", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise ConfigError(
                    f"{name} must be a whole number of {least} or more, not {value!r}."
                )
        check_reducer(self.reducer, self.repeats)


class Reference:
    """The attributions of a comparison's first explainer, kept on disk for pairwise metrics."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.ready = self.used = False

    def keep(self, blocks: Iterator[Tensor], repeat: int) -> Iterator[Tensor]:
        for index, block in enumerate(blocks):
            save_tensors(self._folder / f"{repeat}-{index}", {"block": block})
            yield block

    def blocks(self, repeat: int, count: int) -> Iterator[Tensor]:
        self.used = True
        return (load_tensors(self._folder / f"{repeat}-{i}")["block"] for i in range(count))


def as_method(cls: Any, kwargs: Any, batch_size: int | None) -> Method:
    if not isinstance(kwargs, Mapping | None):
        raise ConfigError(
            f"expl_kwargs must be a dict of the explainer's arguments, not {kwargs!r:.80}."
        )
    return Method(cls, kwargs, batch_size)


def run(
    bench: "Benchmark", method: Method, options: Options, reference: Reference | None = None
) -> BenchmarkResult:
    """Evaluate `method`. In a comparison, it fills an empty `reference` or is set against it."""
    queries = bench.queries(options.max_eval_n, options.eval_seed, split=options.split)
    scoring = Scoring(bench, queries, options.metrics)
    suite = scoring.suite
    pairwise = suite._pairwise()
    if reference is None or not reference.ready:
        suite._leave_out(pairwise, NEEDS_COMPARE if reference is None else None)
    cached = bool(options.use_cached_expl or options.explanations_repo)
    if not cached:
        _warm_up()
    for repeat in range(options.repeats):
        seed = int(options.seed) + repeat
        with closing(_blocks(scoring, method, options, seed)) as blocks:
            if reference is None or not pairwise:
                scoring.add_repeat(blocks)
            elif reference.ready:
                scoring.add_repeat(blocks, reference.blocks(repeat, len(scoring.runs)))
            else:
                scoring.add_repeat(reference.keep(blocks, repeat))
        for metric in suite._isolated():
            outputs = run_isolated(metric, bench, method, queries, seed)
            suite._add(scoring.repeats[-1], outputs, metric)
    return scoring.result(
        options.reducer,
        explainer=qualified_name(method.cls),
        expl_kwargs=described(method.kwargs),
        seed=int(options.seed),
        cached=cached,
    )


def _warm_up() -> None:
    """Let autograd do its lazy imports, which would count as the first explainer's time."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, requires_grad=True)
        torch.autograd.grad(x * x, x, torch.ones(1))


def _blocks(
    scoring: Scoring, method: Method, options: Options, seed: int
) -> Generator[Tensor, None, None]:
    """Yield one repeat's attributions in the scorer's blocks, two passes in step if need be."""
    with ExitStack() as stack:
        passes = []
        for randomized in (False, True)[: len(scoring.shape) - 1]:
            source = explanations.attribution_blocks(
                scoring.bench,
                method,
                scoring.queries,
                seed,
                randomized=randomized,
                cache_dir=options.cache_dir,
                use_cached_expl=options.use_cached_expl,
                explanations_repo=options.explanations_repo,
            )
            # If a metric fails, the pass must still let go of its locks and its progress bar.
            if isinstance(source, Generator):
                stack.callback(source.close)
            passes.append(reblock(source, scoring.runs))
        for blocks in zip(*passes, strict=True):
            yield blocks[0] if len(blocks) == 1 else torch.stack(blocks)


def score(
    bench: "Benchmark",
    attributions: Any,
    max_eval_n: int | None = 1000,
    eval_seed: int = 42,
    *,
    metrics: Metrics = None,
    split: str = "test",
    query_ids: Any = None,
) -> BenchmarkResult:
    queries = bench.queries(max_eval_n, eval_seed, split=split)
    scoring = Scoring(bench, queries, metrics)
    scoring.suite._leave_out(scoring.suite._pairwise(), NEEDS_COMPARE)
    scoring.suite._leave_out(scoring.suite._isolated(), NEEDS_EXPLAINER)
    wanted = queries.ids.tolist()
    with closing(
        given_blocks(attributions, query_ids, wanted, scoring.shape, scoring.runs)
    ) as rows:
        scoring.add_repeat(rows)
    return scoring.result()
