"""``tdahub submit``."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any

from typer import Argument, Option

from tdahub.cli.leaderboard import BoardName, RayAddress, WorkerCount
from tdahub.cli.methods import Settings, parse_methods
from tdahub.errors import ConfigError

_Repeated = list[str] | None


def _said(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="Self-reported; with -e, mostly measured", **more)


def submit(
    board: BoardName,
    name: Annotated[str, Option(metavar="ENTRY", help="Replaces your own entry of that name.")],
    explainers: Annotated[
        _Repeated, Option("--explainer", "-e", metavar="NAME", help="A name or module:Class.")
    ] = None,
    settings: Settings = None,
    attributions: Annotated[
        _Repeated,
        Option(metavar="ID=FILE", help="A .safetensors, .npz, .npy, .pt or .csv of attributions."),
    ] = None,
    more: Annotated[_Repeated, Argument(hidden=True)] = None,
    benchmarks: Annotated[
        _Repeated, Option("--benchmark", metavar="ID", help="Run -e on these, not on all.")
    ] = None,
    device: Annotated[str, Option(help="Where the explainer runs, such as cuda.")] = "cpu",
    batch_size: Annotated[int | None, Option(min=1, help="Queries explained at a time.")] = None,
    seed: Annotated[int, Option(min=0, help="Seeds the explainer.")] = 0,
    workers: WorkerCount = None,
    ray: RayAddress = None,
    method: Annotated[str | None, _said("What the method is.")] = None,
    hyperparameter: Annotated[_Repeated, _said("Repeatable.", metavar="KEY=VALUE")] = None,
    code_url: Annotated[str | None, _said("Where its code is.", metavar="URL")] = None,
    version: Annotated[_Repeated, _said("Repeatable.", metavar="PACKAGE=VERSION")] = None,
    hardware: Annotated[str | None, _said("What it ran on.")] = None,
    seconds: Annotated[_Repeated, _said("On each benchmark.", metavar="N|ID=N")] = None,
    models_trained: Annotated[int | None, _said("Besides the benchmark's own.", min=0)] = None,
) -> None:
    """Check attributions, and open a pull request with them on a leaderboard."""
    from tdahub.config.documents import parse_yaml
    from tdahub.leaderboard import Leaderboard
    from tdahub.results.layout import number

    if len(explainers or ()) > 1:
        raise ConfigError("An entry is one explainer. Submit each under its own --name.")
    if more and not attributions:
        raise ConfigError(f"Unexpected argument {more[0]!r}. Put a name with spaces in quotes.")
    files = _pairs([*(attributions or ()), *(more or ())], "--attributions ID=FILE")
    values = _pairs(hyperparameter, "--hyperparameter KEY=VALUE")
    # Whatever an explainer or its library prints is no result.
    with redirect_stdout(sys.stderr):
        chosen = parse_methods(explainers, settings) if explainers or settings else {}
        cls, kwargs = next(iter(chosen.values()), (None, None))
        receipt = Leaderboard(board).submit(
            name,
            cls,
            kwargs,
            attributions=files,
            benchmarks=benchmarks,
            method=method,
            hyperparameters={key: parse_yaml(text, key) for key, text in values.items()} or None,
            code_url=code_url,
            versions=_pairs(version, "--version PACKAGE=VERSION") or None,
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


def _pairs(texts: Sequence[str] | None, usage: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, _, value = (part.strip() for part in text.partition("="))
        if not (key and value):
            raise ConfigError(f"Write {usage}, not {text!r}.")
        if key in pairs:
            raise ConfigError(f"{usage.split()[0]} gives {key} twice. Keep one.")
        pairs[key] = value
    return pairs


def _seconds(texts: Sequence[str] | None) -> float | dict[str, float] | None:
    try:
        if texts and len(texts) == 1 and "=" not in texts[0]:
            return float(texts[0])
        return {key: float(text) for key, text in _pairs(texts, "--seconds ID=N").items()}
    except ValueError as error:
        raise ConfigError(f"--seconds takes a number: {error}.") from None
