"""``tdahub build``."""

import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.filesize import decimal
from typer import Argument, Option

from tdahub.cli.options import Device, RayAddress, WorkerCount
from tdahub.errors import ConfigError

if TYPE_CHECKING:
    from tdahub.training.estimate import Estimate


def build(
    card_or_id: Annotated[str, Argument(help="A card's file, or a built-in name.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the bundle to DIR/<id>.")] = None,
    device: Device = "cpu",
    estimate: Annotated[
        bool, Option("--estimate", help="Print the time and disk needed, and stop.")
    ] = False,
    workers: WorkerCount = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Retrain share I of N, from 0. A plain build gathers."),
    ] = None,
    ray: RayAddress = None,
    sealed_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where sealed truth goes. By default <bundle>.sealed."),
    ] = None,
) -> None:
    """Build a benchmark, or resume its build, and print the bundle's folder."""
    share = None if shard is None else _parse_shard(shard)
    if estimate and (share or ray):
        raise ConfigError(
            "--estimate times a whole build with this machine's cores. "
            "For a cluster, give its number of cores as --workers, without --shard or --ray."
        )
    from tdahub._progress import notice
    from tdahub.benchmarks.build.builder import (
        build_bundle,
        build_shard,
        built_bundle,
        estimate_build,
    )
    from tdahub.benchmarks.core.registry import task_for
    from tdahub.benchmarks.core.stages import BuildOptions
    from tdahub.benchmarks.location import build_target
    from tdahub.training.workers import Workers

    card, destination = build_target(card_or_id, out)
    if (share or ray) and not task_for(card).retrains:
        raise ConfigError(
            f"{card.id} trains one model. --shard and --ray are for cards that retrain, "
            "such as those of linear_datamodeling: leave them out."
        )
    options = BuildOptions(destination, device, sealed_dir, Workers(workers, ray))
    if built_bundle(card, destination):
        print(build_bundle(card, options).path)
        notice(f"{card.id} is built already.")
    elif estimate:
        print(_describe(estimate_build(card, options), device))
    elif share:
        models = build_shard(card, options, *share)
        notice(f"Shard {shard} is done: {models:,} models. After the last, build without --shard.")
    else:
        print(build_bundle(card, options).path)


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise ConfigError(f"--shard must be I/N with I from 0 to N − 1, such as 0/4, not {text!r}.")
    return int(match[1]), int(match[2])


def duration(estimate: "Estimate", device: str) -> str:
    team = f" with {estimate.workers} worker{'s' * (estimate.workers > 1)}" * bool(estimate.models)
    return f"about {timedelta(seconds=max(round(estimate.seconds), 1))}{team} on {device}"


def _describe(estimate: "Estimate", device: str) -> str:
    models, disk = "the main model", f"{decimal(estimate.bundle_bytes)} of weights and logits"
    if estimate.models:
        models += f" and {estimate.models:,} on subsets ({estimate.cached_models:,} cached)"
        disk += f", and {decimal(estimate.cache_bytes)} more in the subset cache"
    return f"Models: {models}\nTime:   {duration(estimate, device)}\nDisk:   {disk}"
