"""``tdahub verify``."""

from typing import Annotated

import typer

BenchId = Annotated[
    str, typer.Argument(metavar="ID", help="A bundle folder, a Hub repo or a built-in name.")
]


def verify(bench_id: BenchId) -> None:
    """Check every file against the manifest, and the data against its content hash."""
    from tdahub.benchmarks.load.loading import open_benchmark

    bench = open_benchmark(bench_id, build=False)
    print(f"{bench.config.id} is intact. Fingerprint: {bench.fingerprint}")
