"""``tdahub info``."""

import json
from typing import Annotated, Any

import typer

from tdahub.cli.verify import BenchId


def info(
    bench_id: BenchId,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a benchmark's card and, once it is built, its fingerprint, figures and audit."""
    from tdahub.config.documents import to_yaml

    facts = _facts(bench_id)
    print(json.dumps(facts, indent=1) if as_json else to_yaml(facts).rstrip())


def _facts(bench_id: str) -> dict[str, Any]:
    from tdahub.benchmarks.core.verdict import Verdict, shipped_verdict, verdict_of
    from tdahub.benchmarks.load.locating import locate
    from tdahub.config import settings
    from tdahub.config.builtin import builtin_cards, is_built
    from tdahub.config.card import load_card
    from tdahub.store.bundle import EVIDENCE

    def audit(verdict: Verdict | None) -> Any:
        return (
            verdict.model_dump(mode="json") if verdict else f"none; run `tdahub audit {bench_id}`"
        )

    if bench_id in builtin_cards() and not settings.namespace() and not is_built(bench_id):
        card = load_card(builtin_cards()[bench_id])
        return {
            "origin": "built-in card, not built yet",
            "audit": audit(shipped_verdict(card)),
            "card": card.to_dict(),
        }
    located = locate(bench_id)
    evidence = located.bundle.read_json(EVIDENCE)
    return {
        "origin": f"{located.repo_id}@{located.commit}" if located.commit else "local build",
        "fingerprint": located.bundle.fingerprint,
        "bytes": sum(entry.size for entry in located.bundle.manifest.files.values()),
        **{key: evidence.get(key) for key in ("rows", "sanity_check")},
        "audit": audit(verdict_of(located.bundle)),
        "card": located.bundle.card.to_dict(),
    }
