"""``tdahub init`` and ``tdahub schema``."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer


def _columns(name: str, help_text: str) -> object:
    return typer.Option(name, metavar="COLUMN", help=f"{help_text} Repeat it for several.")


def init(
    data: Annotated[
        Path,
        typer.Argument(help="A table, a file of chats or instructions, or a folder of images."),
    ],
    eval_data: Annotated[
        Path | None,
        typer.Option("--eval", metavar="DATA", help="Held-out rows. By default a part of DATA."),
    ] = None,
    held_out: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The part of DATA to hold out. By default 0.2."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="What to predict. By default a guess.")
    ] = None,
    inputs: Annotated[list[str] | None, _columns("--input", "What the model reads.")] = None,
    ignore: Annotated[list[str] | None, _columns("--ignore", "What it does not read.")] = None,
    categorical: Annotated[
        list[str] | None, _columns("--categorical", "Categories, even if they are numbers.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="'.' or ',', for numbers such as 1,234.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether the first row names the columns.")
    ] = None,
    separator: Annotated[
        str | None, typer.Option(metavar="MARK", help="',', ';', '|', tab, space or none.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a text file, such as windows-1251.")
    ] = None,
    missing: Annotated[
        str | None, typer.Option(metavar="POLICY", help="fill, the default, or drop the rows.")
    ] = None,
    objective: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as regression or binary. By default a guess."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="By default class_detection, or else linear_datamodeling.")
    ] = None,
    pretrained: Annotated[
        str | None, typer.Option(metavar="MODEL", help="For text, chats or images: where to start.")
    ] = None,
    card_id: Annotated[
        str | None, typer.Option("--id", help="By default the data's name and the task.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write.")] = Path("card.yaml"),
) -> None:
    """Write a commented card for your own data, and print its path."""
    from tdahub._progress import notice
    from tdahub.scaffold.drafting import Wishes, write_card

    keys: dict[str, object] = {
        "label": label,
        "input": inputs,
        "ignore": ignore,
        "categorical": categorical,
    }
    keys |= {"decimal": decimal, "header": header, "separator": separator, "encoding": encoding}
    keys |= {"missing": missing}
    wishes = Wishes(data, keys, eval_data, held_out, objective, task, pretrained, card_id)
    card = write_card(wishes, out)
    print(out)
    path = f"./{out}" if str(out).startswith("-") else str(out.expanduser())
    notice(
        f"Next:\n  {shlex.join(['tdahub', 'build', path])}\n"
        f"  tdahub evaluate {card.bench_save_dir}/{card.id} -e grad_dot -e ekfac"
    )


def schema() -> None:
    """Print the JSON Schema of cards, for an editor to check and complete them.

    Save it, and start a card with: # yaml-language-server: $schema=card.schema.json
    """
    from tdahub.scaffold.card_schema import card_schema

    print(json.dumps(card_schema(), indent=1))
