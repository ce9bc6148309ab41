"""``tdahub cache``."""

from pathlib import Path
from typing import Annotated

import typer

from tdahub._progress import notice
from tdahub.cli.catalog import print_columns
from tdahub.errors import CacheError, suggest

app = typer.Typer()
CacheDir = Annotated[
    Path | None, typer.Option(help="The cache's folder; by default under TDAHUB_HOME.")
]


@app.callback(invoke_without_command=True)
def _cache(context: typer.Context, cache_dir: CacheDir = None) -> None:
    """List or remove cached explanations."""
    context.obj = cache_dir
    if context.invoked_subcommand is None:
        list_entries(context)


@app.command("list")
def list_entries(context: typer.Context, cache_dir: CacheDir = None) -> None:
    """Show each entry: its name, state and size, and the run that it holds."""
    from tdahub.store.explanations import entries_in

    rows = [(entry.path.name, *entry.summary()) for entry in entries_in(cache_dir or context.obj)]
    if not rows:
        return notice("The explanation cache is empty.")
    print_columns([("entry", "state", "size", "run"), *rows])


@app.command()
def remove(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME...", help="Entries, benchmark ids or explanations groups."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Remove entries, and nothing else in the folder."""
    from tdahub.store.explanations import entries_in

    if bool(names) == everything:
        raise CacheError("Name what to remove, as `tdahub cache` lists it, or give --all alone.")
    entries = entries_in(cache_dir or context.obj)
    known = {name for entry in entries for name in entry.names()}
    for name in names or []:
        if name not in known:
            raise CacheError(f"The cache has no entry {name!r}. {suggest(name, known)}")
    for entry in entries:
        if everything or entry.names() & set(names or []):
            entry.remove()
            print(f"Removed {entry.path.name}")
