"""``tdahub list``, ``info``, ``cite`` and ``push``: the benchmarks, and what each is."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tdahub.cli.options import BenchId, BenchIds, Repeated
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards, builtin_folder, builtin_suites, expand_suites
from tdahub.config.documents import to_yaml
from tdahub.errors import ConfigError

Rows = list[tuple[str, ...]]


def list_benchmarks(
    explainers: Annotated[bool, Option("--explainers", help="List explainers.")] = False,
    metrics: Annotated[bool, Option("--metrics", help="List metrics.")] = False,
    hub: Annotated[bool, Option("--hub", help="List benchmarks on the Hub.")] = False,
) -> None:
    """List the built-in benchmarks and suites. `tdahub info ID` describes one."""
    if explainers + metrics + hub > 1:
        raise ConfigError("Give only one of --explainers, --metrics and --hub.")
    asked = {_explainers: explainers, _metrics: metrics, _hub: hub}
    print_columns(next((rows for rows in asked if asked[rows]), _builtin)())
    for name, ids in () if any(asked.values()) else builtin_suites().items():
        print(f"\n{name} is a suite of {', '.join(ids)}.")


def print_columns(rows: Rows) -> None:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _builtin() -> Rows:
    from tdahub.results.listing import HEADINGS, builtin_lines

    return [("benchmark", "state", *HEADINGS), *builtin_lines()]


def _explainers() -> Rows:
    from tdahub.explainers.registry import EXPLAINERS

    return [(name,) for name in EXPLAINERS.names()]


def _metrics() -> Rows:
    from tdahub.metrics.registry import describe_metrics

    rows: Rows = [("metric", "kind", "runs on", "summary")]
    for metric in describe_metrics():
        tasks = [
            f"{task} (official)" if task in metric["official_for"] else task
            for task in metric["tasks"]
        ]
        runs_on = ", ".join(tasks) or "request"
        rows.append((metric["name"], metric["kind"], runs_on, metric["summary"]))
    return rows


def _hub() -> Rows:
    from tdahub.results.listing import HEADINGS, hub_lines

    return [("repo", "access", *HEADINGS), *hub_lines()]


def info(
    bench_id: BenchId,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a benchmark's card and, once it is built, its fingerprint, figures and audit."""
    facts = _facts(bench_id)
    print(json.dumps(facts, indent=1) if as_json else to_yaml(facts).rstrip())


def _facts(bench_id: str) -> dict[str, Any]:
    from tdahub.benchmarks.core.verdict import shipped_verdict, verdict_of
    from tdahub.benchmarks.location import locate
    from tdahub.config.card import load_card
    from tdahub.results.verdict import Verdict
    from tdahub.store.bundle import EVIDENCE
    from tdahub.store.catalog import is_shipped, shipped_names

    def audit(verdict: Verdict | None) -> Any:
        return verdict.to_dict() if verdict else f"none; run `tdahub audit {bench_id}`"

    is_local_card = bench_id in builtin_cards().keys() - {*shipped_names()}
    if is_local_card and not settings.namespace() and not builtin_folder(bench_id).is_dir():
        card = load_card(builtin_cards()[bench_id])
        return {
            "origin": "built-in card, not built yet",
            "audit": audit(shipped_verdict(card)),
            "card": card.to_dict(),
        }
    located = locate(bench_id)
    evidence = located.bundle.read_json(EVIDENCE)
    origin = "shipped with tdahub" if is_shipped(located.bundle) else "local build"
    return {
        "origin": f"{located.repo_id}@{located.commit}" if located.commit else origin,
        "fingerprint": located.bundle.fingerprint,
        "bytes": sum(entry.size for entry in located.bundle.manifest.files.values()),
        **{key: evidence.get(key) for key in ("rows", "sanity_check")},
        "audit": audit(verdict_of(located.bundle)),
        "card": located.bundle.card.to_dict(),
    }


def cite(
    ids: BenchIds,
    explainers: Annotated[
        Repeated, Option("--explainer", "-e", metavar="NAME", help="A method to cite as well.")
    ] = None,
) -> None:
    """Print BibTeX for the benchmarks' data, models, truth and tasks, and their stored methods."""
    from tdahub.benchmarks.evaluate.stored_results import stored_comparison
    from tdahub.benchmarks.location import locate
    from tdahub.config.card import load_card
    from tdahub.explainers.registry import builtin_name, recorded_name, resolve_explainer
    from tdahub.results.citations import bibtex
    from tdahub.store.catalog import shipped_names

    cards, files = [], builtin_cards()
    methods = [builtin_name(resolve_explainer(name)) or name for name in explainers or ()]
    for name in expand_suites(ids):
        if name in files and name not in shipped_names():  # Citing it needs no build.
            cards.append(load_card(files[name]))
            continue
        bundle = locate(name).bundle
        held = stored_comparison(bundle)
        cards.append(bundle.card)
        for row, result in held.results.items():
            if result.explainer and row not in held.baselines:
                methods.append(recorded_name(result.explainer))
    print(bibtex(cards, methods), end="")


def push(
    folder: Annotated[Path, Argument(metavar="DIR", help="A built bundle.")],
    repo_id: Annotated[str, Argument(metavar="REPO", help="A Hub repo, as org/name.")],
    version: Annotated[
        str | None, Option(help="The tag of this version; by default the next vN.")
    ] = None,
    private: Annotated[
        bool, Option("--private", help="Make a new repo private; refuse a public one.")
    ] = False,
) -> None:
    """Publish a bundle as one tagged commit, and print the commit's sha.

    The token is HF_TOKEN, or the one that `hf auth login` stored.
    """
    from tdahub.benchmarks.publication import push_bundle
    from tdahub.hub.versions import Destination

    print(push_bundle(folder.expanduser(), Destination(repo_id, version, private or None)))
