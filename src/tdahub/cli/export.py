"""``tdahub export``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tdahub.errors import ConfigError


def export(
    source: Annotated[str, Argument(metavar="BOARD_OR_ID", help="A leaderboard, or a benchmark.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder a benchmark.")] = Path("export"),
    max_eval_n: Annotated[
        int | None, Option(min=1, help="The most queries of a benchmark; by default 1000.")
    ] = None,
    eval_seed: Annotated[int | None, Option(help="Seeds their choice; by default 42.")] = None,
) -> None:
    """Write queries, training rows and weights, to compute attributions in any framework."""
    from tdahub.benchmarks.core.queries import Draw
    from tdahub.leaderboard.board import Leaderboard, file_errors
    from tdahub.leaderboard.submit.exporting import export_benchmark, is_board

    options = {"max_eval_n": max_eval_n, "eval_seed": eval_seed}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if not is_board(source):
        with file_errors():
            print(export_benchmark(source, Draw(**given), out))
    elif given:
        raise ConfigError(f"{source} fixes its queries. Leave out --max-eval-n and --eval-seed.")
    else:
        print(*Leaderboard(source).export(out), sep="\n")
