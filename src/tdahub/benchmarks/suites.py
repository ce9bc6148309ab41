"""A comparison of explainers on several benchmarks, and on each under several card seeds."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from tdahub._progress import notice, progress
from tdahub.benchmarks.benchmark import Benchmark, Device, front_of, loaded_of
from tdahub.benchmarks.core.provenance import recipe_of
from tdahub.benchmarks.evaluate.compare import (
    UnfinishedComparison,
    check_request,
    on_stored_queries,
)
from tdahub.benchmarks.evaluate.grid_search import declared_points
from tdahub.benchmarks.evaluate.stored_results import (
    on_first_queries,
    one_result,
    stored_comparison,
)
from tdahub.benchmarks.loader import load, reseeded
from tdahub.benchmarks.location import PathLike, locate, locate_built
from tdahub.config.builtin import expand_suites
from tdahub.config.card import load_card
from tdahub.errors import ConfigError, TdahubError, suggest, whole_number
from tdahub.explainers.registry import resolve_explainer
from tdahub.results.comparison import Comparison, SuiteComparison
from tdahub.training.workers import Workers

Column = PathLike | Benchmark | Sequence[Benchmark]


def compare_suite(
    benchmarks: PathLike | Benchmark | Sequence[Column],
    explainers: Mapping[str, Any],
    *,
    tune: bool = False,
    card_seeds: int = 1,
    cost: bool = True,
    with_results: bool = False,
    device: Device = "cpu",
    offline: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    **options: Any,
) -> SuiteComparison:
    """Run `Benchmark.compare` with `options` on each of `benchmarks`, for one table.

    Parameters
    ----------
    benchmarks
        A suite's name, or a list of such names, ids, built cards' files and loaded benchmarks. An
        inner list of benchmarks, which differ only in their cards' seeds, is pooled as it is.
    explainers
        ``name: (explainer_cls, expl_kwargs)``, or ``name: explainer_cls``.
    tune
        Add a row for each method at the best point of its ``grid``, chosen on each build's own
        tune split.
    card_seeds
        Build each card under its own seed and the next ones, once, and pool the scores.
    cost
        Split each method's time into set-up and seconds a query. It explains one query more.
    with_results
        Rank the methods among each benchmark's stored results, by default on those queries.
    device, offline, workers, ray
        As in `Benchmark.load_pretrained`.
    """
    # Wrong arguments are refused before the long work.
    _, methods = check_request(explainers, tune=tune, **options)
    if fixed := [name for name, method in methods.items() if tune and not declared_points(method)]:
        notice(f"No grid to tune, and so no tuned row: {', '.join(fixed)}.")
    if with_results and card_seeds != 1:
        raise ConfigError("Results are stored for each card's own seed. Leave out card_seeds.")
    loading = {"device": device, "offline": offline, "workers": workers, "ray": ray}
    columns = load_columns(benchmarks, card_seeds, **loading)
    for build in chain(*columns.values()) if with_results else ():
        on_stored_queries(loaded_of(build), {k: v for k, v in options.items() if k != "baselines"})
    options |= {"tune": tune, "cost": cost, "with_results": with_results}
    found: dict[str, list[Comparison]] = {}
    try:
        with progress("Benchmarks", len(columns)) as advance:
            for name, builds in columns.items():
                found[name] = [build.compare(explainers, **options) for build in builds]
                advance(1)
    except (TdahubError, KeyboardInterrupt) as error:
        if isinstance(error, UnfinishedComparison) and error.partial.results:
            found[name] = [error.partial]
        if found:
            notice(f"Finished before the error:\n\n{SuiteComparison(found)}")
        raise
    return SuiteComparison(found)


def stored_suite(
    benchmarks: Sequence[PathLike], max_eval_n: int | None = None, *, offline: bool = False
) -> SuiteComparison:
    """Return the stored results of suites and benchmarks. No rows are read, and nothing is run."""
    found = {}
    for name in expand_suites(benchmarks):
        located = locate(name, offline=offline)
        one_result(located.bundle)  # which says why there is none
        held = stored_comparison(located.bundle, located.repo_id, located.commit)
        found[os.fspath(name)] = [on_first_queries(held, max_eval_n)]
    return SuiteComparison(found)


def recompute(benchmarks: Sequence[PathLike], name: str, **loading: Any) -> SuiteComparison:
    """Run the stored method `name` again with its stored arguments, and set it beside itself."""
    found = {}
    for title, (bench,) in load_columns(benchmarks, 1, **loading).items():
        if not (held := (results := bench.results()).get(name)):
            raise ConfigError(f"{title} stores no result {name!r}. {suggest(name, results)}")
        module, _, cls = (held.explainer or "").rpartition(".")
        # What a bundle says must never choose code to import.
        if not module.startswith("tdahub.") or '"<' in json.dumps(held.expl_kwargs):
            raise ConfigError(
                f"{name} needs its author's code or objects: {held.explainer} with "
                f"{held.expl_kwargs}. Give those to `tdahub evaluate --with-results`."
            )
        again = f"{name} again"
        new = bench.compare(
            {again: (resolve_explainer(cls), held.expl_kwargs)}, with_results=True,
            baselines=False, repeats=held.repeats, seed=held.seed,
        )  # fmt: skip
        pair = {each: new.results[each] for each in (name, again) if each in new.results}
        refusals = {each: why for each, why in new.refusals.items() if each == again}
        found[title] = [Comparison(pair, refusals)]
    return SuiteComparison(found)


def load_columns(
    benchmarks: PathLike | Benchmark | Sequence[Column], card_seeds: int, **loading: Any
) -> dict[str, list[Benchmark]]:
    """Return each column's name and builds. All are loaded first, so a wrong id costs no work."""
    whole_number("card_seeds", card_seeds, 1)
    given = benchmarks if isinstance(benchmarks, list | tuple) else [benchmarks]
    columns: dict[str, list[Benchmark]] = {}
    builds: list[Any]
    for column in expand_suites(tuple(each) if isinstance(each, list) else each for each in given):
        if isinstance(column, str | os.PathLike):
            name, builds = os.fspath(column), [_loaded(column, loading)]
        else:
            builds = list(column) if isinstance(column, tuple) else [column]
            if not builds or not all(isinstance(each, Benchmark) for each in builds):
                raise ConfigError(f"Expected an id, a Benchmark or a list of those: {column!r:.80}")
            name = builds[0].config.id
        if name in columns:
            raise ConfigError(f"{name} is given twice. To pool seeds, put them in one inner list.")
        columns[name] = builds
    if not columns:
        raise ConfigError("Name a suite or at least one benchmark, such as digits_core.")
    for builds in columns.values():
        if len(builds) == 1:
            first = loaded_of(builds[0])
            builds += [front_of(reseeded(first, step)) for step in range(1, card_seeds)]
        _check_one_recipe(builds)
    return columns


def _loaded(name: PathLike, loading: Mapping[str, Any]) -> Benchmark:
    if not Path(name).expanduser().is_file():
        return Benchmark.load_pretrained(name, **loading)
    # A card names the local files that its bundle does not, and other seeds need those.
    card = load_card(name)
    located = replace(locate_built(card), offline=loading["offline"])
    workers = Workers(loading["workers"], loading["ray"])
    return front_of(load(located, loading["device"], None, card, workers))


def _check_one_recipe(builds: Sequence[Benchmark]) -> None:
    first, *others = (recipe_of(loaded_of(each)) for each in builds)
    keys = {key for other in others for key in first | other if first.get(key) != other.get(key)}
    if keys or len({each.config.seed for each in builds}) < len(builds):
        raise ConfigError(
            "Only builds of one card, each under another seed, can be pooled. Besides the seed, "
            f"those of {builds[0].config.id} differ in: {', '.join(sorted(keys)) or 'nothing'}."
        )
