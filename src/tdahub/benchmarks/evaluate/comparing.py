"""Several methods on the same queries, beside the trivial baselines."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tdahub._progress import notice
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.evaluate.evaluation import Reference, run
from tdahub.benchmarks.evaluate.options import Options
from tdahub.benchmarks.explain.explanations import Caching
from tdahub.benchmarks.results.comparison import Comparison
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.explainers.registry import resolve_explainer
from tdahub.metrics.base import UndefinedScore

BASELINES = ("random", "same_label", "input_similarity")
# A method that cannot run here, or whose valid attributions have no score. Not a broken one.
REFUSALS = (ExplainerError, UndefinedScore)


class UnfinishedComparison(MetricError):
    """A method's attributions could not be scored. `partial` compares those before it."""

    partial: Comparison


def compare(
    bench: LoadedBenchmark, methods: Mapping[str, Any], *, baselines: bool = True, **options: Any
) -> Comparison:
    shared = Options.named("compare", **options)
    if not isinstance(methods, Mapping) or not methods:
        raise ConfigError(
            'compare needs a dict of methods: {"name": (explainer_cls, expl_kwargs)}.'
        )
    runs = {name: (_method(name, spec, shared), shared) for name, spec in methods.items()}
    trivial = []
    # Nobody cached the baselines that were not asked for, and they are quick to compute.
    uncached = replace(shared, caching=Caching())
    for name in BASELINES:
        cls = resolve_explainer(name)
        asked = [
            key for key, (method, _) in runs.items() if method.cls is cls and not method.kwargs
        ]
        trivial += asked
        if baselines and not asked:
            while name in runs:
                name += "_baseline"
            runs[name] = Method(cls, None, shared.batch_size), uncached
            trivial.append(name)
    results: dict[str, BenchmarkResult] = {}
    refusals: dict[str, str] = {}

    def so_far() -> Comparison:
        first = next(iter(results)) if reference.used else None
        done = [name for name in trivial if name in results or name in refusals]
        comparison = Comparison(results, refusals, baselines=done, reference=first)
        comparison._bench = bench
        return comparison

    with tempfile.TemporaryDirectory(prefix="tdahub-") as folder:
        reference = Reference(Path(folder))
        for name, (method, method_options) in runs.items():
            try:
                results[name] = run(bench, method, method_options, reference)
                reference.ready = True
            except REFUSALS as error:
                refusals[name] = str(error)
            except MetricError as error:
                unfinished = UnfinishedComparison(f"While scoring {name}: {error}")
                unfinished.partial = so_far()
                raise unfinished from error
    if reference.used and (first := next(iter(runs))) not in results:
        notice(f"{first} has no result, so pairwise metrics compare with {next(iter(results))}.")
    return so_far()


def _method(name: Any, spec: Any, options: Options) -> Method:
    pair = spec if isinstance(spec, tuple | list) else (spec, None)
    if not isinstance(name, str) or len(pair) != 2:
        raise ConfigError(
            f'Give a method as "name": (explainer_cls, expl_kwargs), not {name!r}: {spec!r:.80}.'
        )
    return Method(pair[0], pair[1], options.batch_size)
