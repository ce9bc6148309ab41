"""One run: blocks of attributions in, a result out."""

import time
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from tdahub._version import __version__
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.provenance import described
from tdahub.benchmarks.core.queries import Draw
from tdahub.benchmarks.core.verdict import verdict_of
from tdahub.benchmarks.results.pictures import Sample
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.benchmarks.results.result_file import KeyRecord, NoiseRecord, ResultRecord
from tdahub.metrics.outputs import Output
from tdahub.metrics.reducers import Reducer, reducer_name
from tdahub.metrics.suite import Metrics
from tdahub.metrics.summary import summarise

_SAMPLE = 8


class Scoring:
    """Scores any number of repeats of the same queries, and holds one block at a time."""

    def __init__(self, bench: LoadedBenchmark, draw: Draw, metrics: Metrics) -> None:
        self.bench, self.queries = bench, bench.queries(draw)
        self.suite = bench.suite(metrics)
        bench.ground_truth(
            self.queries[:1]
        )  # A bundle that cannot retrain says so before any work.
        self.shape = bench.shape(self.queries)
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
        self.repeats.append(self.suite._outputs())

    def _timed(self, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        start = time.perf_counter()
        for block in blocks:
            self._seconds += time.perf_counter() - start
            yield block
            start = time.perf_counter()
        self._seconds += time.perf_counter() - start

    def result(
        self, reducer: Reducer = "mean", setup: float | None = None, **method: Any
    ) -> BenchmarkResult:
        """`setup` is the part of a repeat's seconds that came before its queries, if known."""
        seconds = self._seconds / len(self.repeats)
        bench, queries = self.bench, self.queries
        summary = summarise(self.repeats, reducer)
        outputs = summary.outputs
        # A result keeps one number a query, and an answer or a label may be many.
        labels = queries.labels if queries.labels.ndim == 1 else torch.full_like(queries.ids, -1)
        record = ResultRecord(
            values=summary.values,
            ci=summary.ci,
            seconds=seconds,
            setup_seconds=setup,
            seconds_per_query=setup and (seconds - setup) / len(queries),
            bench_id=bench.card.id,
            task=bench.card.task,
            label=bench.task.heading,
            ranked=bench.task.ranked,
            fingerprint=bench.bundle.fingerprint,
            repo_id=bench.repo_id,
            commit=bench.commit,
            audit=verdict_of(bench.bundle),
            **vars(queries.draw),
            repeats=len(self.repeats),
            reducer=reducer_name(reducer),
            tdahub_version=__version__,
            query_ids=queries.ids.tolist(),
            labels=labels.tolist(),
            targets=(queries.targets if queries.targets.ndim == 1 else labels).tolist(),
            per_query={key: o.values.tolist() for key, o in outputs.items() if o.per_query},
            outputs={key: _key_record(output) for key, output in outputs.items()},
            **method,
        )
        # Indexed by a tensor, which copies: a slice would keep every query's inputs alive.
        rows = torch.arange(min(_SAMPLE, len(queries)))
        return BenchmarkResult(record, Sample(bench, queries[rows], torch.cat(self._sample)))


def _key_record(output: Output) -> KeyRecord:
    noise = None
    if output.noise is not None:
        parts = [part.tolist() for part in output.noise.parts]
        noise = NoiseRecord(kind=output.noise.kind, parts=parts, counts=list(output.noise.counts))
    return KeyRecord(
        metric=output.metric,
        higher_is_better=output.higher_is_better,
        params=described(output.params),
        noise=noise,
    )
