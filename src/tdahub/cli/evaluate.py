"""``tdahub evaluate``, ``results`` and ``score``, and the explainers that ``-e`` names."""

import json
import shutil
import sys
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from typer import Argument, Option

from tdahub.cli import options
from tdahub.cli.build import duration
from tdahub.cli.options import Repeated, pairs
from tdahub.config.builtin import builtin_suites, expand_suites
from tdahub.config.documents import parse_yaml
from tdahub.errors import ConfigError, ExplainerError, suggest

if TYPE_CHECKING:
    from tdahub.results.comparison import Comparison, SuiteComparison

_OUTPUT, _SAMPLE, _CACHE = "Output", "Queries and repeats", "Cached attributions"
_PAPER = "The table for a paper"


def parse_methods(
    names: Sequence[str] | None, settings: Sequence[str] | None = None
) -> dict[str, tuple[type, dict[str, Any]]]:
    """Return ``name -> (class, expl_kwargs)``. ``LABEL=NAME`` runs an explainer under a label."""
    from tdahub.explainers.construct import check_kwargs
    from tdahub.explainers.registry import EXPLAINERS, resolve_explainer

    if not names:
        raise ConfigError(f"Name an explainer with -e: {', '.join(EXPLAINERS.names())}.")
    methods: dict[str, tuple[type, dict[str, Any]]] = {}
    for text in names:
        label, labelled, name = (part.strip() for part in text.partition("="))
        if not label or (labelled and not name):
            raise ConfigError(f"-e takes NAME or LABEL=NAME, not {text!r}.")
        if label in methods:
            raise ConfigError(
                f"-e {label} is given twice. To run it with two settings, label each: "
                f"-e a={name or label} -e b={name or label}."
            )
        methods[label] = resolve_explainer(name or label), {}
    for target, text in pairs(settings, "--set NAME.KEY=VALUE").items():
        label, _, key = target.rpartition(".")  # a module's name has dots too
        if not (label and key.isidentifier()):
            raise ConfigError(f"Write --set NAME.KEY=VALUE, such as ekfac.damping=1, not {target}.")
        if label not in methods:
            raise ConfigError(f"--set {target}: no -e names {label!r}. {suggest(label, methods)}")
        methods[label][1][key] = None if text == "None" else parse_yaml(text, f"--set {target}")
    # Later, a misspelt key would read as the explainer's refusal, and only after the others ran.
    for cls, kwargs in methods.values():
        check_kwargs(cls, kwargs)
    return methods


class Format(StrEnum):
    TEXT = auto()
    MARKDOWN = auto()
    LATEX = auto()
    CSV = auto()


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **more)


AsFormat = Annotated[Format, _option(_OUTPUT, "How to print the table.", "--format")]
Report = Annotated[
    Path | None, _option(_OUTPUT, "Write tables and pictures as one page.", metavar="FILE")
]
WithResults = Annotated[bool, _option(_PAPER, "Rank among the stored results.", "--with-results")]
Offline = Annotated[bool, Option("--offline", help="Load without the network.")]


def evaluate(
    ids: options.BenchIds,
    explainers: Annotated[
        Repeated,
        Option("--explainer", "-e", metavar="NAME", help="A name, module:Class, or LABEL=either."),
    ] = None,
    settings: options.Settings = None,
    metrics: Annotated[
        Repeated, Option("--metric", metavar="NAME", help="A registered metric to add.")
    ] = None,
    baselines: Annotated[
        bool | None, Option(help="Add the trivial baselines. By default, to all but --json.")
    ] = None,
    with_results: WithResults = False,
    tune: Annotated[
        bool, _option(_PAPER, "Add each method at the best point of its grid.", "--tune")
    ] = False,
    card_seeds: Annotated[
        int, _option(_PAPER, "Build each card under this many seeds, and pool them.", min=1)
    ] = 1,
    cost: Annotated[
        bool | None, _option(_PAPER, "Time set-up and queries apart. By default, for a suite.")
    ] = None,
    device: options.Device = "cpu",
    batch_size: options.BatchSize = None,
    offline: Offline = False,
    workers: options.WorkerCount = None,
    ray: options.RayAddress = None,
    estimate: Annotated[
        bool, Option("--estimate", help="Print the retraining that one score takes, and stop.")
    ] = False,
    max_eval_n: Annotated[
        int | None, _option(_SAMPLE, "The most queries: 1,000, or the stored ones.", min=1)
    ] = None,
    eval_seed: Annotated[int | None, _option(_SAMPLE, "Seeds their choice: 42.")] = None,
    split: Annotated[str, _option(_SAMPLE, "test, or tune to choose settings.")] = "test",
    repeats: Annotated[int, _option(_SAMPLE, "Runs of each explainer.", min=1)] = 1,
    reducer: Annotated[str, _option(_SAMPLE, "median, mode or max adds score_<it>.")] = "mean",
    seed: Annotated[int, _option(_SAMPLE, "Seeds the first repeat.", min=0)] = 0,
    cache_dir: Annotated[
        Path | None, _option(_CACHE, "Keep attributions here.", metavar="DIR")
    ] = None,
    cached: Annotated[bool, _option(_CACHE, "Read them; compute none.", "--cached")] = False,
    explanations_repo: Annotated[
        str | None, _option(_CACHE, "Read them from this Hub repo.", metavar="REPO")
    ] = None,
    as_json: Annotated[
        bool, _option(_OUTPUT, "Print name -> result; with several IDs, under each.", "--json")
    ] = False,
    form: AsFormat = Format.TEXT,
    report: Report = None,
) -> None:
    """Score and rank explainers on one benchmark, or on several in one table."""
    _check_output(as_json, form, report)
    draw: dict[str, Any] = options.chosen_draw(max_eval_n, eval_seed) | {"split": split}
    loading: dict[str, Any] = {"device": device, "offline": offline, "workers": workers, "ray": ray}
    if estimate:
        return _estimate(expand_suites(ids), loading, draw)
    is_suite = not builtin_suites().keys().isdisjoint(ids)
    # Whatever an explainer or its library prints is no result.
    with redirect_stdout(sys.stderr):
        methods = parse_methods(explainers, settings)
        from tdahub.benchmarks import compare_suite

        suite = compare_suite(
            ids,
            methods,
            baselines=bool(report or not as_json) if baselines is None else baselines,
            tune=tune,
            card_seeds=card_seeds,
            cost=(is_suite and not with_results) if cost is None else cost,
            with_results=with_results,
            batch_size=batch_size,
            cache_dir=cache_dir,
            use_cached_expl=cached,
            metrics=metrics,
            repeats=repeats,
            reducer=reducer,
            seed=seed,
            explanations_repo=explanations_repo,
            **draw,
            **loading,
        )
    found = suite.comparisons
    every = [comparison for seeds in found.values() for comparison in seeds]
    if not any(name in comparison.results for comparison in every for name in methods):
        reasons = (f"{name} refused: {c.refusals[name]}" for c in every for name in methods)
        raise ExplainerError("\n".join(dict.fromkeys(reasons)))
    if not as_json:
        _print_table(suite, form)
    elif card_seeds > 1:
        print(suite.to_json(), end="")
    else:
        plain = {name: _plain(c, methods, bool(baselines)) for name, (c,) in found.items()}
        print(json.dumps(plain if is_suite or ids[1:] else plain[ids[0]], allow_nan=False))
    if report:
        suite.to_html(report)


def results(
    ids: options.BenchIds,
    max_eval_n: Annotated[
        int | None, Option(min=1, help="Show the scores on the first queries only.")
    ] = None,
    recompute: Annotated[
        str | None, Option(metavar="NAME", help="Run this stored method again, and show both.")
    ] = None,
    device: options.Device = "cpu",
    offline: Offline = False,
    as_json: Annotated[bool, _option(_OUTPUT, "Print every result in full.", "--json")] = False,
    form: AsFormat = Format.TEXT,
    report: Report = None,
) -> None:
    """Show the results that are stored with benchmarks. Nothing is run."""
    _check_output(as_json, form, report)
    if recompute and max_eval_n:
        raise ConfigError("--recompute runs on the stored queries. Leave out --max-eval-n.")
    from tdahub.benchmarks import suites

    if recompute:
        suite = suites.recompute(ids, recompute, device=device, offline=offline)
    else:
        suite = suites.stored_suite(ids, max_eval_n, offline=offline)
    if as_json:
        print(suite.to_json(), end="")
    else:
        _print_table(suite, form)
    if report:
        suite.to_html(report)


def _check_output(as_json: bool, form: Format, report: Path | None) -> None:
    if as_json and form != Format.TEXT:
        raise ConfigError(f"Give --json or --format {form}, not both.")
    if report and report.is_dir():
        raise ConfigError(f"--report {report} is a folder. Name a file, such as report.html.")


def _print_table(suite: "SuiteComparison", form: Format) -> None:
    from tdahub.results.tables import render

    print(render(list(suite._columns.values()), form, terminal_width()), end="")


def score(
    bench_id: options.BenchId,
    path: Annotated[Path, Argument(help="A file, or a score folder of bergson or kronfluence.")],
    query_ids: options.QueryOrder = None,
    negate: options.Negate = None,
    with_results: WithResults = False,
    max_eval_n: options.MostQueries = None,
    eval_seed: options.QuerySeed = None,
    device: options.Device = "cpu",
    as_json: Annotated[bool, Option("--json", help="Print the whole result.")] = False,
    form: AsFormat = Format.TEXT,
) -> None:
    """Score attributions that another program computed."""
    _check_output(as_json, form, None)
    from tdahub.benchmarks.benchmark import Benchmark, loaded_of
    from tdahub.benchmarks.evaluate.compare import beside, stored_for
    from tdahub.results.comparison import Comparison

    bench = Benchmark.load_pretrained(bench_id, device=device)
    held, draw = Comparison({}), options.chosen_draw(max_eval_n, eval_seed)
    if with_results:
        held, draw = stored_for(loaded_of(bench), draw)
    result = bench.score(path, **draw, query_ids=query_ids, negate=negate)
    if with_results or form != Format.TEXT:
        table = beside(Comparison({path.resolve().stem: result}), held)
        print(table.to_json() if as_json else table.table(form), end="")
    else:
        print(result.to_json().rstrip() if as_json else result)


def _estimate(ids: list[str], loading: dict[str, Any], draw: dict[str, Any]) -> None:
    from tdahub.benchmarks.benchmark import Benchmark, loaded_of
    from tdahub.benchmarks.core.rows import Draw
    from tdahub.benchmarks.evaluate.retraining import estimate_scoring

    if loading["ray"]:
        raise ConfigError("--estimate times this machine. For a cluster, give --workers its cores.")
    for name in ids:
        found = estimate_scoring(
            loaded_of(Benchmark.load_pretrained(name, **loading)), Draw(**draw)
        )
        cost = "retrains nothing to score"
        if found:
            cost = (
                f"retrains up to {found.models:,} models for each method and baseline, in "
                f"{duration(found, loading['device'])}, and caches {decimal(found.cache_bytes)}"
            )
        print(f"{name} {cost}.")


def _plain(comparison: "Comparison", asked: Collection[str], baselines: bool) -> dict[str, Any]:
    outcomes = {name: result.to_dict() for name, result in comparison.results.items()}
    outcomes |= {name: {"refusal": reason} for name, reason in comparison.refusals.items()}
    added = [name for name in outcomes if baselines or name not in comparison.baselines]
    return {name: outcomes[name] for name in (*asked, *added)}


def terminal_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 100
