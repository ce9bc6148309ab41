"""The evaluation run: explain the queries, score each repeat on its own, and summarise."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields, replace
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.passes import explaining
from tdahub.benchmarks.core.provenance import described, hardware, qualified_name, recipe_of
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.core.verdict import verdict_of
from tdahub.benchmarks.evaluate.attribution_file import given_blocks, stored_caveats
from tdahub.benchmarks.evaluate.sample import FirstQueries
from tdahub.benchmarks.explain.attribution import Attribution, in_step, passes_of
from tdahub.benchmarks.explain.explanations import Caching
from tdahub.data.batches import Inputs
from tdahub.errors import ConfigError, ExplainerError, suggest, whole_number
from tdahub.metrics import IsolatedMetric
from tdahub.metrics.base import UndefinedScore
from tdahub.metrics.builtin.cost import MemoryRise
from tdahub.metrics.outputs import Output, whole_run
from tdahub.metrics.registry import name_of
from tdahub.metrics.repeats import Reducer, check_reducer, reducer_name, summarise
from tdahub.metrics.suite import NEEDS_COMPARE, NEEDS_EXPLAINER, Metrics, metric_list
from tdahub.results.result import BenchmarkResult
from tdahub.store.catalog import is_shipped
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import load_tensors, save_tensors

# A method that cannot run here, or whose valid attributions have no score. Not a broken one.
REFUSALS = (ExplainerError, UndefinedScore)
_SAMPLE = 8  # queries, whose attributions a result keeps for its pictures


@dataclass(frozen=True)
class Options:
    draw: Draw = field(default_factory=Draw)
    caching: Caching = field(default_factory=Caching)
    batch_size: int | None = None
    metrics: Metrics = None
    repeats: int = 1
    reducer: Reducer = "mean"
    seed: int = 0
    # Another benchmark of the same model that chooses arguments, where a trial here would retrain.
    tuned_on: LoadedBenchmark | None = None

    def __post_init__(self) -> None:
        whole_number("repeats", self.repeats, 1)
        whole_number("seed", self.seed, 0)
        check_reducer(self.reducer, self.repeats)

    @property
    def seeds(self) -> range:
        """The seed of each repeat."""
        return range(self.seed, self.seed + self.repeats)

    @classmethod
    def named(cls, function: str, /, **given: Any) -> "Options":
        """Return the options that a user gave to `function` by the keywords of `evaluate`."""
        draw, caching = ([each.name for each in fields(part)] for part in (Draw, Caching))
        known = [*draw, *caching, "batch_size", "metrics", "repeats", "reducer", "seed"]
        for name in given.keys() - known:
            raise ConfigError(f"{function} has no option {name!r}. {suggest(name, known)}")
        # As a list, since an iterator of metrics would serve the first method only.
        given["metrics"] = metric_list(given.get("metrics"))
        return cls(
            Draw(**{name: given.pop(name) for name in given.keys() & draw}),
            Caching(**{name: given.pop(name) for name in given.keys() & caching}),
            **given,
        )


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


def run(
    bench: LoadedBenchmark,
    method: Method,
    options: Options,
    reference: Reference | None = None,
    *,
    intervals: bool = True,
) -> BenchmarkResult:
    """Evaluate `method`. In a comparison, it fills an empty `reference` or is set against it."""
    scorer = Scorer(bench, bench.queries(options.draw), options.metrics, intervals)
    suite, caching = scorer.suite, options.caching
    pairwise = suite._pairwise()
    if reference is None or not reference.ready:
        suite._leave_out(pairwise, NEEDS_COMPARE if reference is None else None)
    if not caching.reads:
        warm_up_autograd()
    caveats: list[str] = []
    trained, stored, setup, read = 0, 0, 0.0, False
    rises: list[MemoryRise] = []
    with caching.running(method):
        for number, seed in enumerate(options.seeds):
            passes = passes_of(bench, method, scorer.queries, seed)
            sources = (caching.blocks(each, caveats) for each in passes)
            with closing(in_step(sources, scorer.runs)) as made:
                blocks: Iterator[Tensor] = made
                if method.warms_up:
                    rises.append(MemoryRise())
                    blocks = rises[-1].during(made)
                if reference is None or not pairwise:
                    scorer.add_repeat(blocks)
                elif reference.ready:
                    scorer.add_repeat(blocks, reference.blocks(number, len(scorer.runs)))
                else:
                    scorer.add_repeat(reference.keep(blocks, number))
            caveats += [caveat for each in passes for caveat in each.caveats]
            read |= not all(each.computed_in_full for each in passes)
            trained = max(trained, sum(each.models_trained for each in passes))
            stored = max(stored, *(each.stored_bytes for each in passes))
            setup += sum(each.warm_up.seconds for each in passes) / options.repeats
            for metric in suite._isolated():
                suite._add(scorer.repeats[-1], _run_isolated(metric, passes[0]), metric)
    result = scorer.result(caveats, options.reducer)
    result.explainer, result.expl_kwargs = qualified_name(method.cls), described(method.kwargs)
    result.seed, result.cached = int(options.seed), read
    if not read:
        result.models_trained = trained
        result.setup_seconds = setup or None
        result.seconds_per_query = (result.seconds - setup) / result.n_queries if setup else None
        result.stored_bytes_per_row = stored / len(bench.data.train) or None
        result.peak_bytes = max((r.host for r in rises if r.host is not None), default=None)
        result.peak_gpu_bytes = max((rise.gpu for rise in rises), default=0) or None
    return result


def warm_up_autograd() -> None:
    """Let autograd do its lazy imports, which would count as the first explainer's time."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, requires_grad=True)
        torch.autograd.grad(x * x, x, torch.ones(1))


def score(
    bench: LoadedBenchmark,
    attributions: Any,
    query_ids: Any,
    draw: Draw,
    metrics: Metrics,
    negate: bool | None = None,
) -> BenchmarkResult:
    scorer = Scorer(bench, bench.queries(draw), metrics)
    scorer.suite._leave_out(scorer.suite._pairwise(), NEEDS_COMPARE)
    scorer.suite._leave_out(scorer.suite._isolated(), NEEDS_EXPLAINER)
    wanted = scorer.queries.ids.tolist()
    shape, rows = scorer.shape, len(bench.data.train)
    blocks = given_blocks(attributions, query_ids, wanted, shape, scorer.runs, negate, rows)
    with closing(blocks):
        scorer.add_repeat(bench.task.passes[0].to_columns(block, bench) for block in blocks)
    return scorer.result(stored_caveats(attributions))


class Scorer:
    """Scores any number of repeats of the same queries, and holds one block at a time."""

    def __init__(
        self, bench: LoadedBenchmark, queries: Queries, metrics: Metrics, intervals: bool = True
    ) -> None:
        self.bench, self.queries, self.intervals = bench, queries, intervals
        self.suite = bench.suite(metrics)
        bench.ground_truth(queries[:1])  # A bundle that cannot retrain says so before any work.
        self.shape = bench.shape(queries)
        self.runs = self.suite._runs(*self.shape[-2:])
        self.repeats: list[dict[str, Output]] = []
        self._seconds = 0.0
        self._sample: list[Tensor] = []

    def add_repeat(
        self, blocks: Iterable[Tensor], references: Iterable[Tensor] | None = None
    ) -> None:
        """Score one repeat, whose `blocks` and `references` have the rows of `runs`."""
        self.suite.reset()
        others = repeat(None) if references is None else iter(references)
        for run, block in zip(self.runs, self._timed(blocks), strict=True):
            queries = self.queries[run]
            if not self.repeats and run.start < _SAMPLE:
                first_pass = block[0] if block.ndim == 3 else block
                self._sample.append(first_pass[: _SAMPLE - run.start].clone())
            self.suite.update(
                block,
                self.bench.ground_truth(queries),
                inputs=queries.inputs,
                query_ids=queries.ids.tolist(),
                reference=next(others),
            )
        self.repeats.append(self.suite._outputs(self.intervals))

    def _timed(self, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        start = time.perf_counter()
        for block in blocks:
            self._seconds += time.perf_counter() - start
            yield block
            start = time.perf_counter()
        self._seconds += time.perf_counter() - start

    def result(self, caveats: Iterable[str] = (), reducer: Reducer = "mean") -> BenchmarkResult:
        """Return the result, with nothing yet of the method behind it."""
        bench, queries, task = self.bench, self.queries, self.bench.task
        outputs = summarise(self.repeats, reducer, intervals=self.intervals)
        for output in outputs.values():
            output.params = described(output.params)
        # A result keeps one number a query, and an answer or a label may be many.
        labels = queries.labels if queries.labels.ndim == 1 else torch.full_like(queries.ids, -1)
        # Indexed by a tensor, which copies: a slice would keep every query's inputs alive.
        first_queries = queries[torch.arange(min(_SAMPLE, len(queries)))]
        sample = task.passes[0].to_rows(torch.cat(self._sample), bench)
        return BenchmarkResult(
            outputs=outputs,
            seconds=self._seconds / len(self.repeats),
            bench_id=bench.card.id,
            task=bench.card.task,
            label=task.label,
            summary=task.summary_for(bench.objective),
            ranked=task.ranked,
            fingerprint=bench.bundle.fingerprint,
            recipe=hash_json(bench.once(recipe_of)),
            credit=task.credit,
            repo_id=bench.repo_id,
            commit=bench.commit,
            shipped=is_shipped(bench.bundle),
            hardware=hardware(bench.device),
            audit=verdict_of(bench.bundle),
            **vars(queries.draw),
            caveats=list(dict.fromkeys([*caveats, *task.caveats(bench, queries)])),
            repeats=len(self.repeats),
            reducer=reducer_name(reducer),
            query_ids=queries.ids.tolist(),
            labels=labels.tolist(),
            targets=(queries.targets if queries.targets.ndim == 1 else labels).tolist(),
            _sample=FirstQueries(bench, first_queries, sample),
        )


def _run_isolated(metric: IsolatedMetric, attribution: Attribution) -> dict[str, Output]:
    """Run `metric` on explainers that start cold: a ``cache_dir`` of theirs is a new folder."""
    method, device = attribution.method, attribution.bench.device
    queries = attribution.queries if attribution.kind.has_queries else attribution.queries[:0]

    def batch(rows: list[int]) -> tuple[Inputs, Tensor]:
        return queries[rows[0] : rows[-1] + 1].copied_to(device)

    def make_explainer() -> Any:
        cold = method
        if method.kwargs and method.kwargs.get("cache_dir") is not None:
            folder = tempfile.TemporaryDirectory(prefix="tdahub-", ignore_cleanup_errors=True)
            name = folders.enter_context(folder)
            cold = replace(method, kwargs={**method.kwargs, "cache_dir": name})
        return replace(attribution, method=cold).explainer()

    places: Any = range(len(queries))
    loader = DataLoader(places, method.queries_at_once, collate_fn=batch)
    with ExitStack() as folders, explaining(attribution.seed, device):
        returned = metric.compute(make_explainer, loader)
    return whole_run(returned, name_of(metric), metric.higher_is_better)
