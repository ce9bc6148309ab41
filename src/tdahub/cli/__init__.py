"""The command line: a command parses, calls the library and prints. It imports only as it runs."""

import io
import sys
import warnings
from functools import lru_cache

import typer

from tdahub._version import __version__
from tdahub.cli import build, cache, catalog, checks, evaluate, init, leaderboard
from tdahub.cli.exits import stopping_cleanly

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("list")(catalog.list_benchmarks)
for _command in (
    catalog.info,
    init.init,
    build.build,
    checks.verify,
    checks.audit,
    evaluate.evaluate,
    evaluate.results,
    evaluate.score,
    catalog.cite,
    catalog.push,
    leaderboard.submit,
    leaderboard.export,
    init.schema,
    checks.lint,
):
    app.command()(_command)
app.add_typer(cache.app, name="cache")
app.add_typer(leaderboard.app, name="leaderboard")


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Build, publish and evaluate benchmarks for training data attribution."""
    if version:
        print(__version__)
        raise typer.Exit


@lru_cache
def _warn_once(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot take every name
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.showwarning = lambda message, *_, **__: _warn_once(str(message))
    with stopping_cleanly():
        app(prog_name="tdahub")
