"""Compute the stored results of shipped benchmarks, one result at a time.

    python scripts/fill_catalog.py ID... [-e METHOD]... [--set METHOD.KEY=VALUE]...

It adds what the catalog lacks: the trivial scores, and each method at its defaults and tuned. So it
can be stopped and run again. Attributions are kept under TDAHUB_HOME/fill, by model, method and
query, so that tuning, the audit and the benchmarks of one model compute none twice. Delete that
folder after a method's code has changed. Everything runs on one thread, and times are CPU seconds.
"""

import argparse
import inspect
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ship_bundles import pack
from torch import Tensor

from tdahub.benchmarks.audit import audit
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.evaluate import baselines
from tdahub.benchmarks.evaluate.evaluation import REFUSALS, Options
from tdahub.benchmarks.evaluate.grid_search import Points, TunedMethod, choose, declared_points
from tdahub.benchmarks.evaluate.stored_results import save_comparison
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.benchmarks.explain.explanations import Caching
from tdahub.benchmarks.loader import load
from tdahub.benchmarks.location import Located
from tdahub.cli.evaluate import parse_methods
from tdahub.config import settings
from tdahub.config.builtin import expand_suites
from tdahub.explainers.construct import keywords
from tdahub.explainers.registry import builtin_name
from tdahub.results.comparison import Comparison
from tdahub.store import catalog
from tdahub.store.bundle import CHECKPOINTS, write_json
from tdahub.store.manifest import hash_json
from tdahub.store.results import listed_results
from tdahub.store.tensors import hash_tensors, load_tensors, save_tensors
from tdahub.training.workers import Workers

# The cheapest first. leave_one_out is none of them, as it is the truth of its own task.
METHODS = (
    "similarity", "grad_dot", "grad_cos", "trac_in", "representer_points", "ekfac", "data_inf",
    "kernel_trak", "logra", "track_star", "source", "influence", "astra", "unrolled",
)  # fmt: skip
MOST_WIDENINGS = 4
LEVEL = 0.002  # A score that gains a smaller share of itself has levelled off.
FEWEST_TUNE_QUERIES = 5


def digests(queries: Queries) -> list[str]:
    """Hash what an explainer sees of each query."""
    each = (queries[row : row + 1].tensors() for row in range(len(queries)))
    return [hash_tensors({k: v for k, v in query.items() if k != "ids"})[:16] for query in each]


def model_of(bench: LoadedBenchmark) -> list[str]:
    """Return what two benchmarks share if a method's attributions are the same on both."""
    task = bench.task
    weights = task.model_hash(bench, task.passes[0])
    return [weights, bench.data.train.content_hash(), task.measurement(bench.objective)]


@dataclass(frozen=True)
class ComputedOnce(Caching):
    """Keeps every pass with its cost. That of the last one is `costs[-1]`, if it is known."""

    costs: list[dict[str, Any] | None] = field(default_factory=list)

    def blocks(self, attribution: Attribution, caveats: list[str]) -> Iterator[Tensor]:
        folder, wanted = self._folder(attribution), digests(attribution.queries)
        own = folder / f"{hash_json(wanted)[:16]}.json"
        # A trivial score may depend on the other queries. No method's does.
        others = [] if baselines.is_trivial(attribution.method) else sorted(folder.glob("*.json"))
        for path in [own, *others]:
            if path.is_file() and set(wanted) <= set(
                (kept := json.loads(path.read_text()))["queries"]
            ):
                rows = [kept["queries"].index(query) for query in wanted]
                block = load_tensors(path.with_suffix(".safetensors"))["block"][rows]
                caveats += kept["caveats"]
                break
        else:
            path, started = own, time.process_time()
            block = torch.cat(list(attribution.blocks()))
            cost = {
                "seconds": time.process_time() - started,
                "models_trained": attribution.models_trained,
                "stored_bytes_per_row": attribution.stored_bytes / len(attribution.bench.data.train)
                or None,
            }
            kept = {"queries": wanted, "caveats": attribution.caveats, "cost": cost}
            save_tensors(own.with_suffix(".safetensors"), {"block": block})
            write_json(own, kept)
        # A part of a longer pass has no cost of its own.
        self.costs.append(kept["cost"] if path == own else None)
        yield block

    def _folder(self, attribution: Attribution) -> Path:
        bench, method = attribution.bench, attribution.method
        defaults = {name: p.default for name, p in inspect.signature(method.cls).parameters.items()}
        given = described(method.kwargs)
        offered = {"fresh_runs": bench.task.fresh_runs, **described(bench.task.offered(bench))}
        key = [
            *model_of(bench),
            {name: value for name, value in given.items() if value != defaults.get(name, ...)},
            {name: offered[name] for name in offered.keys() & keywords(method.cls)[0]},
            [attribution.kind.kind, attribution.seed, bool(method.untrained)],
        ]
        return settings.home() / "fill" / f"{builtin_name(method.cls)}-{hash_json(key)[:16]}"


def tuned(bench: LoadedBenchmark, method: Method, options: Options) -> TunedMethod:
    points = declared_points(method)
    return widened(bench, choose(bench, method, points, options), points, options)


def widened(
    bench: LoadedBenchmark, best: TunedMethod, grid: Points, options: Options
) -> TunedMethod:
    """Return the `best` of a `grid`, or a better point beyond the edge that it lies at."""
    points = list(grid)
    for _ in range(MOST_WIDENINGS):
        chosen = dict(best.method.kwargs or {})
        wider = [
            chosen | {name: value}
            for name in best.at_edge
            for end in sorted({chosen[name], *rising_ends(name, chosen, best.trials)})
            if (value := beyond(name, end, points)) != end
        ]
        if not wider:
            return replace(best, at_edge=[])
        points += wider
        # Only arguments that no point sets are fixed.
        fixed = {name: x for name, x in chosen.items() if all(name not in point for point in grid)}
        narrow, best = best, choose(bench, replace(best.method, kwargs=fixed), points, options)
        if best.merit - narrow.merit < LEVEL * abs(narrow.merit):
            return replace(narrow, trials=best.trials, at_edge=[])
    return best


def rising_ends(name: str, chosen: dict[str, Any], trials: Points) -> list[float]:
    """Return the ends of the values tried for `name` that score more than the value beside them.

    Where both do, the one that is behind may yet lead to the higher peak.
    """
    line = sorted(
        (trial["expl_kwargs"][name], trial["score"])
        for trial in trials
        if "score" in trial and trial["expl_kwargs"] | {name: chosen[name]} == described(chosen)
    )
    pairs = [line[:2], line[:-3:-1]] if len(line) > 1 else []
    return [end for (end, score), (_, beside) in pairs if score > beside]


def beyond(name: str, edge: float, points: Points) -> float:
    """Return the next value outwards, by the ratio that led to `edge`, or else `edge` itself."""
    others = {point[name] for point in points if name in point} - {edge}
    nearest = min(others, key=lambda value: abs(value - edge))
    if min(edge, nearest) <= 0:
        return edge
    value = float(f"{edge * edge / nearest:.1g}")
    return max(round(value), 1) if all(isinstance(x, int) for x in {edge, *others}) else value


def place_to_tune(bench: LoadedBenchmark) -> LoadedBenchmark:
    """Return `bench` or, if it retrains to score, one of the same model whose truth is stored.

    Tune queries of that one which are test queries of `bench` are left out.
    """
    if not bench.task.scoring_plan(bench, bench.queries(Draw(1))):
        return bench
    bundles = (catalog.unpacked(name) for name in catalog.shipped_names())
    same = [b for b in bundles if b.hash_of(CHECKPOINTS) == bench.bundle.hash_of(CHECKPOINTS)]
    tests = set(digests(bench.queries(Draw(None))))
    for bundle in sorted(same, key=lambda each: each.card.task != "linear_datamodeling"):
        other = load(Located(bundle), workers=Workers(1))

        def queries(draw: Draw, other: LoadedBenchmark = other) -> Queries:
            drawn = other.queries(draw)
            return drawn[
                torch.tensor(
                    [i for i, d in enumerate(digests(drawn)) if d not in tests], dtype=torch.long
                )
            ]

        is_stored = other.task.retrains and model_of(other) == model_of(bench)
        if is_stored and len(queries(Draw(None, split="tune"))) >= FEWEST_TUNE_QUERIES:
            return replace(other, queries=queries)
    return bench


class Filling:
    """Adds results to the working copy of a shipped benchmark, and packs it after each."""

    def __init__(self, bench: LoadedBenchmark, queries: int, redo: bool) -> None:
        self.bench, self.redo, self.caching = bench, redo, ComputedOnce()
        self.place = place_to_tune(bench)
        self.options = Options(Draw(queries), self.caching, tuned_on=self.place)

    def trivial_scores(self) -> None:
        for family in baselines.audited_families(self.bench):
            self.add(family.name, partial(self._best_member, family), baseline=True)

    def _best_member(self, family: baselines.Family) -> TunedMethod:
        best = family.best(self.bench, self.options)
        return widened(self.bench, best, family.members, self.options)

    def method(self, name: str, method: Method, tune: bool) -> None:
        is_trivial = baselines.is_trivial(method)
        self.add(name, lambda: TunedMethod(method), is_trivial)
        if tune and declared_points(method):
            self.add(f"{name} tuned", lambda: tuned(self.bench, method, self.options), is_trivial)

    def add(self, name: str, find: Any, baseline: bool) -> None:
        bundle, started = self.bench.bundle, time.process_time()
        if name in listed_results(bundle.path) and not self.redo:
            return
        results, refusals = {}, {}
        try:
            result = find().run(self.bench, self.options)
            result.trials = [each | {"benchmark": self.place.card.id} for each in result.trials]
            cost = self.caching.costs[-1]
            hardware = f"{result.hardware}, in CPU seconds"
            results[name] = replace(result, hardware=hardware, cached=not cost, **(cost or {}))
            said = f"{result['score']:.4f} {result.expl_kwargs or ''} {result.at_edge or ''}"
        except REFUSALS as error:
            refusals[name], said = str(error), "refused"
        save_comparison(bundle, Comparison(results, refusals, baselines=[name] * baseline))
        pack(bundle.path)
        print(
            f"{bundle.card.id} {name}: {said} ({time.process_time() - started:.1f} s)", flush=True
        )

    def audit(self, names: list[str], tune: bool) -> None:
        print(audit(self.bench, names, self.options, tune, retrain=True, save=True))
        pack(self.bench.bundle.path)


def left_out(name: str) -> list[str]:
    """Say which of `METHODS` a shipped benchmark has no result for, and why."""
    listed = listed_results(catalog.CATALOG / name)
    found = [f"{m} refused: {e.refusal}" for m, e in listed.items() if e.refusal and not e.baseline]
    tunable = [m for m, (cls, _) in parse_methods(METHODS).items() if cls.grid]
    if absent := [m for m in [*METHODS, *(f"{m} tuned" for m in tunable)] if m not in listed]:
        found.append(f"not asked for: {', '.join(absent)}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("ids", nargs="+", metavar="ID", help="suites or shipped benchmarks")
    add("-e", dest="methods", action="append", help="as in tdahub evaluate; by default all native")
    add("--set", dest="settings", action="append", help="as in tdahub evaluate")
    add("--queries", type=int, help="by default as many as are stored, or else 100")
    add("--no-tune", action="store_true", help="leave out the tuned rows")
    add("--no-trivial", action="store_true", help="leave out the trivial scores")
    add("--redo", action="store_true", help="replace the results that are there")
    add("--audit", action="store_true", help="audit with these methods afterwards, and save that")
    args = parser.parse_args()
    torch.set_num_threads(1)
    methods = parse_methods(args.methods or METHODS, args.settings)
    for name in (names := expand_suites(args.ids)):
        if name not in catalog.shipped_names():
            raise SystemExit(f"{name} is not shipped yet. Run scripts/ship_bundles.py {name}.")
        stored = [each.queries for each in listed_results(catalog.CATALOG / name).values()]
        queries = args.queries or next(filter(None, stored), 100)
        with tempfile.TemporaryDirectory() as scratch:
            bench = load(Located(catalog.unpacked(name, scratch)), workers=Workers(1))
            bench.model()  # Its imports and downloads are no method's cost.
            filling = Filling(bench, queries, args.redo)
            if not args.no_trivial:
                filling.trivial_scores()
            for label, (cls, kwargs) in methods.items():
                filling.method(label, Method(cls, kwargs), not args.no_tune)
            if args.audit:
                filling.audit(list(methods), not args.no_tune)
    for name in names:
        print(*(f"Left out of {name}: {line}" for line in left_out(name)), sep="\n")


if __name__ == "__main__":
    main()
