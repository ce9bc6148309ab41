"""``tdahub export``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export(
    source: Annotated[str, Argument(metavar="BOARD_OR_ID", help="A leaderboard, or a benchmark.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder a benchmark.")] = Path("export"),
    max_eval_n: Annotated[
        int | None, Option(min=1, help="The most queries of a benchmark; by default 1000.")
    ] = None,
    eval_seed: Annotated[int | None, Option(help="Seeds their choice; by default 42.")] = None,
) -> None:
    """Write queries, training rows and weights, to compute attributions in any framework."""
    from tdahub.leaderboard.submit.exporting import export_any

    for folder in export_any(source, out, max_eval_n, eval_seed):
        print(folder)
