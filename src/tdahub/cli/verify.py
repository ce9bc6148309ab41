"""``tdahub verify``."""

from typing import Annotated

import typer

BenchId = Annotated[
    str, typer.Argument(metavar="ID", help="A bundle folder, a Hub repo or a built-in name.")
]


def verify(bench_id: BenchId) -> None:
    """Check every file against the manifest, and the data against its content hash."""
    from tdahub.benchmarks.load.loading import load
    from tdahub.benchmarks.load.locating import locate

    bundle = load(locate(bench_id)).bundle
    print(f"{bundle.card.id} is intact. Fingerprint: {bundle.fingerprint}")
