"""Audit built-in cards, record their verdicts, and print the table of all that are recorded."""

import argparse
import json
import time
from pathlib import Path

from tdahub.benchmarks.audit import METHODS
from tdahub.benchmarks.suites import load_columns
from tdahub.config import settings
from tdahub.config.builtin import expand_suites
from tdahub.store.disk import exclusive

RECORD = Path(__file__).parents[2] / "benchmark_cards" / "core" / "audits.json"


def record(name: str, verdict: dict) -> None:
    with exclusive(settings.home() / "audits.lock", "recording a verdict"):
        verdicts = json.loads(RECORD.read_text()) | {name: verdict}
        RECORD.write_text(json.dumps(dict(sorted(verdicts.items())), indent=1) + "\n")


def row(name: str, verdict: dict) -> list[str]:
    figures, scores = verdict["figures"], dict(verdict["scores"])
    blind = scores.pop("best_query_blind", None)
    named = [f"{score:.3f} `{method}`" for method, score in scores.items()]
    trivial = max(range(1, len(scores)), key=list(scores.values()).__getitem__, default=0)
    effects = [f"{100 * value:.0f}" for key, value in figures.items() if key.startswith("effect")]
    return [
        f"`{name}`",
        "passes" if verdict["passed"] else "**fails**",
        *([named[0], named[trivial]] if named else ["a diagnostic", ""]),
        *("" if value is None else f"{value:.3f}" for value in (blind, figures.get("ceiling"))),
        " / ".join(effects),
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
        header = ["Card", "Audit", "Best method", "Best trivial", "Blind", "Ceiling", "Effect, %"]
        rows = [row(*each) for each in json.loads(RECORD.read_text()).items()]
        for cells in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
