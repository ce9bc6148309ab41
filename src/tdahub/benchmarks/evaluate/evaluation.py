"""The evaluation run: explain the queries, score each repeat on its own, and summarise."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described, qualified_name
from tdahub.benchmarks.core.queries import Draw
from tdahub.benchmarks.evaluate.attribution_file import given_blocks
from tdahub.benchmarks.evaluate.cost_metrics import run_isolated
from tdahub.benchmarks.evaluate.options import Options
from tdahub.benchmarks.evaluate.scoring import Scoring
from tdahub.benchmarks.explain.attribution import in_step, passes_of
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.errors import ExplainerError
from tdahub.explainers.doubts import noting_doubts
from tdahub.metrics.base import UndefinedScore
from tdahub.metrics.suite import NEEDS_COMPARE, NEEDS_EXPLAINER, Metrics
from tdahub.store.tensors import load_tensors, save_tensors

# A method that cannot run here, or whose valid attributions have no score. Not a broken one.
REFUSALS = (ExplainerError, UndefinedScore)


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
    bench: LoadedBenchmark, method: Method, options: Options, reference: Reference | None = None
) -> BenchmarkResult:
    """Evaluate `method`. In a comparison, it fills an empty `reference` or is set against it."""
    scoring = Scoring(bench, options.draw, options.metrics)
    suite, caching = scoring.suite, options.caching
    pairwise = suite._pairwise()
    if reference is None or not reference.ready:
        suite._leave_out(pairwise, NEEDS_COMPARE if reference is None else None)
    if not caching.reads:
        warm_up_autograd()
    caveats: list[str] = []
    trained, setup, read = 0, 0.0, False
    with caching.running(method), noting_doubts(caveats):
        for repeat, seed in enumerate(options.seeds):
            passes = passes_of(bench, method, scoring.queries, seed)
            sources = (caching.blocks(each, caveats) for each in passes)
            with closing(in_step(sources, scoring.runs)) as blocks:
                if reference is None or not pairwise:
                    scoring.add_repeat(blocks)
                elif reference.ready:
                    scoring.add_repeat(blocks, reference.blocks(repeat, len(scoring.runs)))
                else:
                    scoring.add_repeat(reference.keep(blocks, repeat))
            read |= not all(each.computed_in_full for each in passes)
            trained = max(trained, sum(each.models_trained for each in passes))
            setup += sum(each.warm_up.seconds for each in passes) / options.repeats
            for metric in suite._isolated():
                suite._add(scoring.repeats[-1], run_isolated(metric, passes[0]), metric)
    return scoring.result(
        options.reducer,
        explainer=qualified_name(method.cls),
        expl_kwargs=described(method.kwargs),
        seed=int(options.seed),
        cached=read,
        models_trained=None if read else trained,
        setup=None if read else setup or None,
        caveats=list(dict.fromkeys(caveats)),
    )


def warm_up_autograd() -> None:
    """Let autograd do its lazy imports, which would count as the first explainer's time."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, requires_grad=True)
        torch.autograd.grad(x * x, x, torch.ones(1))


def score(
    bench: LoadedBenchmark, attributions: Any, query_ids: Any, draw: Draw, metrics: Metrics
) -> BenchmarkResult:
    scoring = Scoring(bench, draw, metrics)
    scoring.suite._leave_out(scoring.suite._pairwise(), NEEDS_COMPARE)
    scoring.suite._leave_out(scoring.suite._isolated(), NEEDS_EXPLAINER)
    wanted = scoring.queries.ids.tolist()
    with closing(
        given_blocks(attributions, query_ids, wanted, scoring.shape, scoring.runs)
    ) as rows:
        scoring.add_repeat(rows)
    return scoring.result()
