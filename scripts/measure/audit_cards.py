"""Audit built-in cards, record their verdicts, or print the table of today's audit.

To repeat a row of the table, give its queries as --max-eval-n, and its best method as -e. The
pythia_ cards were audited by ``scripts/fill_catalog.py CARD -e unrolled --audit``, which tunes
removal on its model's LDS, and the gsm8k_ card by the same with ``-e source --no-tune``.
"""

import argparse
import json
import time
from pathlib import Path

from tdahub.benchmarks.audit import METHODS
from tdahub.benchmarks.suites import load_columns
from tdahub.config import settings
from tdahub.config.builtin import expand_suites
from tdahub.results.verdict import FORMAT_VERSION
from tdahub.store.disk import exclusive

RECORD = Path(__file__).parents[2] / "benchmark_cards" / "core" / "audits.json"


def record(name: str, verdict: dict) -> None:
    with exclusive(settings.home() / "audits.lock", "recording a verdict"):
        verdicts = json.loads(RECORD.read_text()) | {name: verdict}
        RECORD.write_text(json.dumps(dict(sorted(verdicts.items())), indent=1) + "\n")


def row(name: str, verdict: dict) -> list[str]:
    (method, score), *trivials = verdict["scores"].items()
    rival, theirs = max(trivials, key=lambda item: item[1])
    return [
        f"`{name}`",
        f"{verdict['queries']:,}" if verdict["queries"] > 1 else "",  # Mislabeling has none.
        f"{score:.3f} `{method}`",
        f"{theirs:.3f} `{rival}`",
        f"{score - theirs:+.3f}".replace("-", "−"),
        "passes" if verdict["passed"] else "**fails**",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", help="cards or suites; with none, only the table")
    parser.add_argument("-e", "--explainer", action="append")
    parser.add_argument("--card-seeds", type=int, default=1, help="only the first is recorded")
    parser.add_argument("--max-eval-n", type=int, default=200)
    parser.add_argument("--no-tune", action="store_true")
    parser.add_argument("--no-retrain", action="store_true")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    for name in expand_suites(args.ids):
        (builds,) = load_columns([name], args.card_seeds, workers=args.workers).values()
        for bench in builds:
            started = time.process_time()
            audit = bench.audit(
                args.explainer or METHODS,
                max_eval_n=args.max_eval_n,
                tune=not args.no_tune,
                retrain=not args.no_retrain,
            )
            seconds = time.process_time() - started
            print(
                name,
                bench.config.seed,
                audit.passed,
                *audit.reasons,
                f"{seconds:.0f} s",
                flush=True,
            )
            if bench is builds[0]:
                record(name, audit._verdict.to_dict())
    if not args.ids:
        header = ["Card", "Queries", "Best method", "Best trivial score", "Gap", "Verdict"]
        rows = [
            row(name, verdict)
            for name, verdict in json.loads(RECORD.read_text()).items()
            if verdict["format_version"] == FORMAT_VERSION and verdict["scores"]
        ]
        for cells in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
