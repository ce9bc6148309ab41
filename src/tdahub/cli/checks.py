"""``tdahub verify``, ``audit`` and ``lint``."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tdahub._progress import notice
from tdahub.cli.options import BenchId, BenchIds, Device, Repeated, WorkerCount
from tdahub.config.builtin import expand_suites
from tdahub.lint import HELPER_MODULE, find_untested


def verify(bench_id: BenchId) -> None:
    """Check every file against the manifest, and the data against its content hash."""
    from tdahub.benchmarks.loader import load
    from tdahub.benchmarks.location import locate

    bundle = load(locate(bench_id)).bundle
    print(f"{bundle.card.id} is intact. Fingerprint: {bundle.fingerprint}")


def audit(
    ids: BenchIds,
    explainers: Annotated[
        Repeated,
        Option("--explainer", "-e", metavar="NAME", help="A built-in method, not the usual ones."),
    ] = None,
    max_eval_n: Annotated[int, Option(min=1, help="The most queries to score.")] = 200,
    tune: Annotated[bool, Option(help="Try each method over its grid.")] = True,
    retrain: Annotated[bool, Option(help="Check planted truth by retraining.")] = True,
    save: Annotated[bool, Option("--save", help="Write the verdict into the bundle.")] = False,
    device: Device = "cpu",
    workers: WorkerCount = None,
    as_json: Annotated[bool, Option("--json", help="Print id -> verdict.")] = False,
) -> None:
    """Test whether a listed trivial score wins a benchmark. The status is 1 if an audit fails."""
    from tdahub.benchmarks import Benchmark
    from tdahub.benchmarks.audit import METHODS

    verdicts = {}
    benches = {
        name: Benchmark.load_pretrained(name, device=device, workers=workers)
        for name in expand_suites(ids)
    }
    for name, bench in benches.items():
        with redirect_stdout(sys.stderr):
            found = bench.audit(
                explainers or METHODS, max_eval_n=max_eval_n, tune=tune, retrain=retrain, save=save
            )
        verdicts[name] = found._verdict.to_dict()
        if not as_json:
            print(f"{found}\n", flush=True)
    if as_json:
        print(json.dumps(verdicts))
    raise typer.Exit(not all(verdict["passed"] for verdict in verdicts.values()))


def lint(
    src: Annotated[Path, Argument(help="The folder or file that registers metrics.")],
    tests: Annotated[Path, Option(help="The folder of tests.")] = Path("tests"),
    helper_module: Annotated[
        str, Option(help="The module that a test must import in order to count.")
    ] = HELPER_MODULE,
) -> None:
    """Report registered metrics that no test runs through the metric test helpers.

    To excuse one, write '# tdahub-lint: ignore -- REASON' on or above its decorator.
    """
    metrics, faults = find_untested(src, tests, helper_module)
    for fault in faults:
        typer.echo(fault)
    excused = sum(bool(metric.reason) for metric in metrics)
    notice(f"Registered metrics: {len(metrics)}; reported: {len(faults)}; excused: {excused}.")
    if faults:
        raise typer.Exit(1)
