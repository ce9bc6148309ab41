"""Several methods on the same queries, beside the trivial baselines."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tdahub._progress import notice
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.evaluate.baselines import families, is_trivial
from tdahub.benchmarks.evaluate.evaluation import REFUSALS, Options, Reference
from tdahub.benchmarks.evaluate.grid_search import TunedMethod, choose, declared_points
from tdahub.benchmarks.evaluate.stored_results import (
    STORED,
    on_first_queries,
    one_result,
    stored_comparison,
)
from tdahub.benchmarks.explain.explanations import Caching
from tdahub.errors import ConfigError, MetricError
from tdahub.results.comparison import Comparison
from tdahub.results.result import BenchmarkResult


class UnfinishedComparison(MetricError):
    """A method's attributions could not be scored. `partial` compares those before it."""

    partial: Comparison


def compare(
    bench: LoadedBenchmark,
    methods: Mapping[str, Any],
    *,
    baselines: bool = True,
    tune: bool = False,
    cost: bool = False,
    with_results: bool = False,
    **options: Any,
) -> Comparison:
    if with_results:
        held, options = stored_for(bench, options)
        baselines = baselines and not held.baselines
        live = compare(bench, methods, baselines=baselines, tune=tune, cost=cost, **options)
        return beside(live, held)
    shared, named = check_request(methods, tune=tune, **options)
    asked = {name: replace(method, warms_up=cost) for name, method in named.items()}
    runs: dict[str, tuple[Callable[[], TunedMethod], Options]] = {}

    def add(name: str, suffix: str, find: Callable[[], TunedMethod], options: Options) -> str:
        while name in runs or name in asked:
            name += suffix
        runs[name] = find, options
        return name

    for name, method in asked.items():
        runs[name] = partial(TunedMethod, method), shared
        if tune and bench.task.ranked and (points := declared_points(method)):
            add(name, " tuned", partial(choose, bench, method, points, shared), shared)
    marked = [name for name, method in asked.items() if is_trivial(method)]
    # Nobody cached the baselines that were not asked for, and they are quick to compute.
    uncached = replace(shared, caching=Caching())
    for family in families(bench) if baselines else ():
        best = family.best(bench, uncached)
        is_asked = any(each.cls is best.method.cls and not each.kwargs for each in asked.values())
        if best.trials or not is_asked:
            timed = partial(replace, best, method=replace(best.method, warms_up=cost))
            marked.append(add(family.name, "_baseline", timed, uncached))
    results: dict[str, BenchmarkResult] = {}
    refusals: dict[str, str] = {}

    def so_far() -> Comparison:
        first = next(iter(results)) if reference.used else None
        done = [name for name in marked if name in results or name in refusals]
        title = bench.card.id
        return Comparison(results, refusals, baselines=done, reference=first, _untitled=title)

    with tempfile.TemporaryDirectory(prefix="tdahub-") as folder:
        reference = Reference(Path(folder))
        for name, (find, method_options) in runs.items():
            try:
                results[name] = find().run(bench, method_options, reference)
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


def stored_for(
    bench: LoadedBenchmark, options: Mapping[str, Any]
) -> tuple[Comparison, dict[str, Any]]:
    """Return the stored results on the queries of `options`, and the options of a run on those."""
    options = on_stored_queries(bench, options)
    queries = bench.queries(Options.named("compare", **options).draw)
    held = stored_comparison(bench.bundle, bench.repo_id, bench.commit)
    return on_first_queries(held, len(queries)), options


def on_stored_queries(bench: LoadedBenchmark, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with the stored results' queries, unless they ask for the first of those."""
    first = one_result(bench.bundle)
    options = {"max_eval_n": first.max_eval_n, "eval_seed": first.eval_seed, **options}
    draw = Options.named("compare", **options).draw
    ids = bench.queries(draw).ids.tolist()
    if draw.split != first.split or ids != first.query_ids[: len(ids)]:
        raise ConfigError(
            f"The results of {bench.card.id} are stored for {first.scored_on}, drawn with "
            f"eval_seed={first.eval_seed}. Leave out split, eval_seed and max_eval_n, or ask for "
            "fewer queries."
        )
    return dict(options)


def beside(live: Comparison, held: Comparison) -> Comparison:
    """Return one comparison of both. Stored times are of another machine, so they are left out."""

    def free(name: str) -> str:
        return free(name + STORED) if name in live.results or name in live.refusals else name

    results = {free(name): replace(result, cached=True) for name, result in held.results.items()}
    refusals = {free(name): reason for name, reason in held.refusals.items()}
    return Comparison(
        live.results | results,
        live.refusals | refusals,
        baselines=[*live.baselines, *map(free, held.baselines)],
        reference=live.reference,
    )


def check_request(
    methods: Mapping[str, Any], *, tune: bool, baselines: bool = True, **options: Any
) -> tuple[Options, dict[str, Method]]:
    """Refuse what is wrong with the arguments of `compare`, before anything is built or run."""
    shared = Options.named("compare", **options)
    if not isinstance(methods, Mapping) or not methods:
        raise ConfigError(
            'compare needs a dict of methods: {"name": (explainer_cls, expl_kwargs)}.'
        )
    if tune and shared.draw.split == "tune":
        raise ConfigError("Tuning chooses on the tune split and reports on test. Remove split.")
    named = {name: _method(name, spec, shared) for name, spec in methods.items()}
    for method in named.values() if tune else ():
        declared_points(method)
    return shared, named


def _method(name: Any, spec: Any, options: Options) -> Method:
    pair = spec if isinstance(spec, tuple | list) else (spec, None)
    if not isinstance(name, str) or len(pair) != 2:
        raise ConfigError(
            f'Give a method as "name": (explainer_cls, expl_kwargs), not {name!r}: {spec!r:.80}.'
        )
    return Method(pair[0], pair[1], options.batch_size)
