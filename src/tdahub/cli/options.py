"""The arguments and options that several commands take."""

from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from tdahub.errors import ConfigError

Repeated = list[str] | None
BenchId = Annotated[str, Argument(metavar="ID", help="A bundle folder, Hub repo or built-in name.")]
BenchIds = Annotated[
    list[str], Argument(metavar="ID...", help="Suites, built-in names, folders or Hub repos.")
]
Settings = Annotated[
    Repeated,
    Option("--set", metavar="NAME.KEY=VALUE", help="An explainer's argument; the value is YAML."),
]
Device = Annotated[str, Option(help="Where models run, such as cuda.")]
BatchSize = Annotated[int | None, Option(min=1, help="Queries explained at a time.")]
WorkerCount = Annotated[
    int | None,
    Option(min=1, help="Processes that retrain. By default one a core, or one on a GPU."),
]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="Retrain on this Ray cluster.")]
QueryOrder = Annotated[
    str | None,
    Option(metavar="ORDER", help="The attributions' order of queries: eval_dataset or queries."),
]
Negate = Annotated[bool | None, Option(help="Whether a high score marks a row that harms.")]
MostQueries = Annotated[
    int | None,
    Option(min=1, help="The most queries of a benchmark: by default, the stored ones or 1000."),
]
QuerySeed = Annotated[int | None, Option(help="Seeds their choice: by default, as stored or 42.")]


def chosen_draw(max_eval_n: int | None, eval_seed: int | None) -> dict[str, Any]:
    """Return those that were given, so that the others keep their defaults."""
    draw = {"max_eval_n": max_eval_n, "eval_seed": eval_seed}
    return {name: value for name, value in draw.items() if value is not None}


def pairs(texts: Sequence[str] | None, usage: str) -> dict[str, str]:
    """Return the keys and values of an option that is written as in `usage`."""
    found: dict[str, str] = {}
    for text in texts or ():
        key, _, value = (part.strip() for part in text.partition("="))
        if not (key and value):
            raise ConfigError(f"Write {usage}, not {text!r}.")
        if key in found:
            raise ConfigError(f"{usage.split()[0]} {key} is given twice. Keep one.")
        found[key] = value
    return found
