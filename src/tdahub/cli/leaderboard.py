"""``tdahub leaderboard``, ``submit`` and ``export``."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tdahub._progress import notice
from tdahub.cli import options
from tdahub.cli.evaluate import parse_methods, terminal_width
from tdahub.cli.options import Repeated, pairs
from tdahub.config.documents import parse_yaml
from tdahub.errors import ConfigError

app = typer.Typer(no_args_is_help=True, help="Run a leaderboard whose scores are recomputed.")

BoardName = Annotated[
    str, Argument(metavar="BOARD", help="A Hub repo (org/name), or a folder such as ./board.")
]


@app.command()
def init(
    board: BoardName,
    ids: options.BenchIds,
    title: Annotated[str | None, Option(help="The heading of the page.")] = None,
    location: Annotated[
        str | None, Option(metavar="PATH", help="Where submitters find a folder, for the page.")
    ] = None,
    install: Annotated[
        str | None, Option(metavar="SOURCE", help="What they should give to pip install.")
    ] = None,
    max_eval_n: options.MostQueries = None,
    eval_seed: options.QuerySeed = None,
    private: Annotated[bool, Option("--private", help="Make the Hub repo private.")] = False,
) -> None:
    """Make a board that pins these versions of the benchmarks, and fixes their queries.

    Run again with the same benchmarks, it renews the board's title, location and audits.
    """
    from tdahub.leaderboard import Leaderboard

    said: dict[str, Any] = {"title": title, "location": location, "install": install}
    draw = options.chosen_draw(max_eval_n, eval_seed)
    _print_pins(Leaderboard.init(board, ids, private=private or None, **said, **draw).to_dict())


@app.command()
def add(
    board: BoardName,
    ids: options.BenchIds,
    max_eval_n: options.MostQueries = None,
    eval_seed: options.QuerySeed = None,
) -> None:
    """Add benchmarks to a board. Its entries keep their scores."""
    from tdahub.leaderboard import Leaderboard

    opened = Leaderboard(board)
    opened.add(ids, **options.chosen_draw(max_eval_n, eval_seed))
    _print_pins(opened.to_dict())


def _print_pins(document: dict[str, Any]) -> None:
    for bench_id, pin in document["benchmarks"].items():
        print(
            f"{bench_id}: {pin['kind']}, fingerprint {pin['fingerprint'][:12]}, "
            f"attributions {pin['shape']} in at most {pin['max_bytes']:,} bytes"
        )


@app.command()
def review(
    board: BoardName,
    sealed: Annotated[
        Repeated,
        Option(metavar="DIR", help="A folder or private repo with sealed truth. Repeatable."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print pull request -> verdict.")] = False,
    workers: options.WorkerCount = None,
    ray: options.RayAddress = None,
) -> None:
    """Accept or refuse each open pull request, and recompute every score.

    A refusal is no failure. The exit status is 1 if a pull request had to be left for later.
    """
    from tdahub.leaderboard import Leaderboard

    verdicts = Leaderboard(board).review(sealed, workers=workers, ray=ray)
    if as_json:
        print(json.dumps({verdict.pull: asdict(verdict) for verdict in verdicts}))
    else:
        lines = [f"#{v.pull} by {v.author}, {v.status}: {v.reason}" for v in verdicts]
        print("\n".join(line.replace("\n", "\n  ") for line in lines) or "Nothing to review.")
    if any(verdict.status == "postponed" for verdict in verdicts):
        raise typer.Exit(1)


@app.command()
def show(
    board: BoardName,
    as_json: Annotated[bool, Option("--json", help="Print benchmark id -> entries.")] = False,
    baselines: Annotated[
        bool, Option("--baselines", help="Add baselines and stored results to --json.")
    ] = False,
) -> None:
    """Print the overall standing, and the table of each benchmark."""
    from tdahub.leaderboard import Leaderboard
    from tdahub.leaderboard.views import text_table, views
    from tdahub.results.layout import to_text

    opened = Leaderboard(board)
    if as_json:
        print(json.dumps(opened.show(baselines=baselines)))
    else:
        width = terminal_width()
        print("\n".join(to_text(text_table(v), width) for v in views(opened.to_dict())), end="")
    if waiting := len(opened._place.pulls()):
        notice(f"Submissions that await `tdahub leaderboard review`: {waiting:,}.")


@app.command()
def render(
    board: BoardName,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="By default BOARD/index.html; for a repo, leaderboard.html."),
    ] = None,
    space: Annotated[
        str | None, Option(metavar="REPO", help="Also push the page to this static Space.")
    ] = None,
) -> None:
    """Write the board as one static page, and print its path."""
    from tdahub.leaderboard import Leaderboard

    print(Leaderboard(board).render(out, space=space))


@app.command("push-sealed")
def push_sealed(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder <id>.sealed, or its parent.")],
    repo_id: Annotated[str, Argument(metavar="REPO", help="A private Hub repo, made if missing.")],
) -> None:
    """Keep sealed truth in a private repo for `review --sealed REPO`, and print its hashes."""
    from tdahub import leaderboard

    print("\n".join(leaderboard.push_sealed(folder, repo_id)))


def export(
    source: Annotated[str, Argument(metavar="BOARD_OR_ID", help="A leaderboard, or a benchmark.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder a benchmark.")] = Path("export"),
    max_eval_n: Annotated[
        int | None, Option(min=1, help="The most queries of a benchmark; by default 1000.")
    ] = None,
    eval_seed: Annotated[int | None, Option(help="Seeds their choice; by default 42.")] = None,
) -> None:
    """Write queries, training rows and weights, to compute attributions in any framework."""
    from tdahub.benchmarks.core.rows import Draw
    from tdahub.leaderboard.board import Leaderboard
    from tdahub.leaderboard.export import export_benchmark, is_board

    given = options.chosen_draw(max_eval_n, eval_seed)
    if not is_board(source):
        print(export_benchmark(source, Draw(**given), out))
    elif given:
        raise ConfigError(f"{source} fixes its queries. Leave out --max-eval-n and --eval-seed.")
    else:
        print(*Leaderboard(source).export(out), sep="\n")


def _said(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="Self-reported; with -e, mostly measured", **more)


def submit(
    board: BoardName,
    name: Annotated[str, Option(metavar="ENTRY", help="Replaces your own entry of that name.")],
    explainers: Annotated[
        Repeated, Option("--explainer", "-e", metavar="NAME", help="A name or module:Class.")
    ] = None,
    settings: options.Settings = None,
    attributions: Annotated[
        Repeated,
        Option(metavar="ID=FILE", help="A file of attributions, or another library's folder."),
    ] = None,
    query_ids: options.QueryOrder = None,
    negate: options.Negate = None,
    more: Annotated[Repeated, Argument(hidden=True)] = None,
    benchmarks: Annotated[
        Repeated, Option("--benchmark", metavar="ID", help="Run -e on these, not on all.")
    ] = None,
    device: options.Device = "cpu",
    batch_size: options.BatchSize = None,
    seed: Annotated[int, Option(min=0, help="Seeds the explainer.")] = 0,
    workers: options.WorkerCount = None,
    ray: options.RayAddress = None,
    method: Annotated[str | None, _said("What the method is.")] = None,
    hyperparameter: Annotated[Repeated, _said("Repeatable.", metavar="KEY=VALUE")] = None,
    code_url: Annotated[str | None, _said("Where its code is.", metavar="URL")] = None,
    version: Annotated[Repeated, _said("Repeatable.", metavar="PACKAGE=VERSION")] = None,
    hardware: Annotated[str | None, _said("What it ran on.")] = None,
    seconds: Annotated[Repeated, _said("On each benchmark.", metavar="N|ID=N")] = None,
    models_trained: Annotated[int | None, _said("Besides the benchmark's own.", min=0)] = None,
) -> None:
    """Check attributions, and open a pull request with them on a leaderboard."""
    from tdahub.leaderboard import Leaderboard
    from tdahub.results.layout import number

    if len(explainers or ()) > 1:
        raise ConfigError("An entry is one explainer. Submit each under its own --name.")
    if more and not attributions:
        raise ConfigError(f"Unexpected argument {more[0]!r}. Put a name with spaces in quotes.")
    files = pairs([*(attributions or ()), *(more or ())], "--attributions ID=FILE")
    values = pairs(hyperparameter, "--hyperparameter KEY=VALUE")
    # Whatever an explainer or its library prints is no result.
    with redirect_stdout(sys.stderr):
        chosen = parse_methods(explainers, settings) if explainers or settings else {}
        cls, kwargs = next(iter(chosen.values()), (None, None))
        receipt = Leaderboard(board).submit(
            name,
            cls,
            kwargs,
            attributions={bench_id: (path, query_ids) for bench_id, path in files.items()},
            negate=negate,
            benchmarks=benchmarks,
            method=method,
            hyperparameters={key: parse_yaml(text, key) for key, text in values.items()} or None,
            code_url=code_url,
            versions=pairs(version, "--version PACKAGE=VERSION") or None,
            hardware=hardware,
            seconds=_seconds(seconds),
            models_trained=models_trained,
            batch_size=batch_size,
            seed=seed,
            device=device,
            workers=workers,
            ray=ray,
        )
    for bench_id, score in receipt.scores.items():
        print(f"{bench_id}: {number(score)} against the public truth")
    print(f"Pull request {receipt.pull}, of {receipt.size:,} bytes, awaits review: {receipt.url}")


def _seconds(texts: Sequence[str] | None) -> float | dict[str, float] | None:
    try:
        if texts and len(texts) == 1 and "=" not in texts[0]:
            return float(texts[0])
        return {key: float(text) for key, text in pairs(texts, "--seconds ID=N").items()}
    except ValueError as error:
        raise ConfigError(f"--seconds takes a number: {error}.") from None
