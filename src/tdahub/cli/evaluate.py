"""``tdahub evaluate``."""

import json
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from typer import Option

from tdahub._progress import progress
from tdahub.cli.build import duration
from tdahub.cli.methods import Settings, parse_methods
from tdahub.errors import ConfigError, ExplainerError, TdahubError

if TYPE_CHECKING:
    from tdahub.benchmarks.results.comparison import Comparison

_OUTPUT, _SAMPLE, _CACHE = "Output", "Queries and repeats", "Cached attributions"
_RETRAIN = "Retraining, for removal and selection"


class Format(StrEnum):
    TEXT = auto()
    MARKDOWN = auto()
    LATEX = auto()
    CSV = auto()


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **more)


def evaluate(
    ids: Annotated[
        list[str], typer.Argument(metavar="ID", help="Built-in names, folders or Hub repos.")
    ],
    explainers: Annotated[
        list[str] | None,
        Option("--explainer", "-e", metavar="NAME", help="A name, module:Class, or LABEL=either."),
    ] = None,
    settings: Settings = None,
    metrics: Annotated[
        list[str] | None, Option("--metric", metavar="NAME", help="A registered metric to add.")
    ] = None,
    baselines: Annotated[
        bool | None, Option(help="Add the trivial baselines. By default, to all but --json.")
    ] = None,
    device: Annotated[str, Option(help="Where models run, such as cuda.")] = "cpu",
    batch_size: Annotated[int | None, Option(min=1, help="Queries explained at a time.")] = None,
    offline: Annotated[bool, Option("--offline", help="Load without the network.")] = False,
    workers: Annotated[
        int | None, _option(_RETRAIN, "Processes. By default one a core, or one on a GPU.", min=1)
    ] = None,
    ray: Annotated[str | None, _option(_RETRAIN, "A Ray cluster.", metavar="ADDRESS")] = None,
    estimate: Annotated[
        bool, _option(_RETRAIN, "Print what one method's score takes, and stop.", "--estimate")
    ] = False,
    max_eval_n: Annotated[int, _option(_SAMPLE, "The most queries to score.", min=1)] = 1000,
    eval_seed: Annotated[int, _option(_SAMPLE, "Seeds the choice of queries.")] = 42,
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
    form: Annotated[Format, _option(_OUTPUT, "How to print the table.", "--format")] = Format.TEXT,
    report: Annotated[
        Path | None, _option(_OUTPUT, "Write tables and pictures as one page.", metavar="FILE")
    ] = None,
) -> None:
    """Score and rank explainers on one benchmark, or on several in one table."""
    if as_json and form != Format.TEXT:
        raise ConfigError(f"Give --json or --format {form}, not both.")
    if report and report.is_dir():
        raise ConfigError(f"--report {report} is a folder. Name a file, such as report.html.")
    loading: dict[str, Any] = {"device": device, "offline": offline, "workers": workers, "ray": ray}
    if estimate:
        return _estimate(ids, loading, max_eval_n, eval_seed, split)
    comparisons: dict[str, Comparison] = {}
    # Whatever an explainer or its library prints is no result.
    with redirect_stdout(sys.stderr):
        methods = parse_methods(explainers, settings)
        from tdahub.benchmarks import Benchmark
        from tdahub.benchmarks.results.comparison import table_of, write_report

        # All are loaded first, so that a wrong id costs no evaluation.
        benches = {name: Benchmark.load_pretrained(name, **loading) for name in dict.fromkeys(ids)}
        with _showing_finished(comparisons), progress("Benchmarks", len(benches)) as advance:
            for name, bench in benches.items():
                comparisons[name] = bench.compare(
                    methods,
                    baselines=bool(report or not as_json) if baselines is None else baselines,
                    batch_size=batch_size,
                    max_eval_n=max_eval_n,
                    eval_seed=eval_seed,
                    cache_dir=cache_dir,
                    use_cached_expl=cached,
                    metrics=metrics,
                    repeats=repeats,
                    reducer=reducer,
                    split=split,
                    seed=seed,
                    explanations_repo=explanations_repo,
                )
                advance(1)
    every = list(comparisons.values())
    if not any(name in comparison.results for comparison in every for name in methods):
        reasons = (f"{name} refused: {c.refusals[name]}" for c in every for name in methods)
        raise ExplainerError("\n".join(dict.fromkeys(reasons)))
    if as_json:
        found = {name: _plain(c, None if baselines else methods) for name, c in comparisons.items()}
        print(json.dumps(found if len(ids) > 1 else found[ids[0]], allow_nan=False))
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 100
        print(table_of(every, form, width), end="")
    if report:
        write_report(every, report)


def _estimate(ids: list[str], loading: dict[str, Any], *draw: Any) -> None:
    from tdahub.benchmarks.benchmark import Benchmark, loaded_of
    from tdahub.benchmarks.core.queries import Draw
    from tdahub.benchmarks.evaluate.retraining import estimate_scoring

    if loading["ray"]:
        raise ConfigError("--estimate times this machine. For a cluster, give --workers its cores.")
    for name in ids:
        found = estimate_scoring(loaded_of(Benchmark.load_pretrained(name, **loading)), Draw(*draw))
        cost = "retrains nothing to score"
        if found:
            cost = (
                f"retrains up to {found.models:,} models for each method and baseline, in "
                f"{duration(found, loading['device'])}, and caches {decimal(found.cache_bytes)}"
            )
        print(f"{name} {cost}.")


@contextmanager
def _showing_finished(comparisons: Mapping[str, "Comparison"]) -> Iterator[None]:
    """If a run stops, show what was finished before it, on stderr: it is not the whole result."""
    from tdahub.benchmarks.evaluate.comparing import UnfinishedComparison
    from tdahub.benchmarks.results.comparison import table_of

    try:
        yield
    except (TdahubError, KeyboardInterrupt) as error:
        partial = [error.partial] if isinstance(error, UnfinishedComparison) else []
        if finished := [each for each in (*comparisons.values(), *partial) if each.results]:
            table = table_of(finished, Format.TEXT)
            print(f"Finished before the error:\n\n{table}", file=sys.stderr)
        raise


def _plain(comparison: "Comparison", names: Collection[str] | None) -> dict[str, Any]:
    outcomes = {name: result.to_dict() for name, result in comparison.results.items()}
    outcomes |= {name: {"refusal": reason} for name, reason in comparison.refusals.items()}
    return {name: outcomes[name] for name in names or outcomes}
