"""The results that are stored with a benchmark, as a comparison that new methods can join."""

from dataclasses import replace
from typing import Any

import numpy as np

from tdahub.benchmarks.core.verdict import verdict_of
from tdahub.errors import ConfigError, IntegrityError
from tdahub.metrics.outputs import SCORE
from tdahub.results import stored
from tdahub.results.comparison import Comparison
from tdahub.results.result import BenchmarkResult, result_from
from tdahub.store.bundle import Bundle
from tdahub.store.catalog import is_shipped, shipped_names
from tdahub.store.disk import exclusive
from tdahub.store.results import Listed, compressed, listed_results, read_document, write_results

STORED = " (stored)"  # after the name of a stored result, if a new one has that name too
# The noise of each query is kept as whole numbers up to this size. That from subsets is most of a
# file, and its rounding averages out over them.
_STEPS = {"subsets": 127, "held_out": 2**23}


def stored_comparison(
    bundle: Bundle, repo_id: str | None = None, commit: str | None = None
) -> Comparison:
    """Return what `bundle` holds, which was loaded from `repo_id`. This reads no rows."""
    listed = listed_results(bundle.path)
    now: dict[str, Any] = {"audit": verdict_of(bundle), "shipped": is_shipped(bundle)}
    results = {
        name: replace(_read(bundle, name, entry), repo_id=repo_id, commit=commit, **now)
        for name, entry in listed.items()
        if entry.file
    }
    refusals = {name: entry.refusal for name, entry in listed.items() if entry.refusal}
    baselines = [name for name, entry in listed.items() if entry.baseline]
    return Comparison(results, refusals, baselines=baselines, _untitled=bundle.card.id)


def one_result(bundle: Bundle) -> BenchmarkResult:
    """Return a stored result, whose queries are those of all, or refuse a bundle without any."""
    for method, entry in listed_results(bundle.path).items():
        if entry.file:
            return _read(bundle, method, entry)
    name = bundle.card.id
    advice = "Run methods with `tdahub evaluate`; bench.save_results stores a comparison."
    if name in shipped_names() and not is_shipped(bundle):
        advice = (
            f"It is a local build, whose scores compare with no others. The shipped {name} is "
            "loaded by that name, with its card and seed as they are."
        )
    raise ConfigError(f"{name} has no stored results. {advice}")


def on_first_queries(held: Comparison, max_eval_n: int | None) -> Comparison:
    results = {name: result.first(max_eval_n) for name, result in held.results.items()}
    return Comparison(results, held.refusals, baselines=held.baselines)


def save_comparison(bundle: Bundle, comparison: Comparison) -> None:
    """Add the methods of `comparison` to those in `bundle`, in place of any of the same names."""
    if not isinstance(comparison, Comparison):
        raise ConfigError(
            "save_results takes a Comparison, such as bench.compare returns. Make one of results "
            'with Comparison({"name": result}).'
        )
    for name, result in comparison.results.items():
        if result.fingerprint != bundle.fingerprint or result.split != "test":
            raise ConfigError(
                f"{name} is of the {result.split} split of {result.bench_id} "
                f"({result.fingerprint[:12]}). {bundle.card.id} ({bundle.fingerprint[:12]}) stores "
                "results on its own test split."
            )
    folder = bundle.path
    try:
        with exclusive(folder.with_name(f".{folder.name}.results.lock"), "saving results"):
            _add(bundle, comparison)
    except OSError as error:
        raise IntegrityError(f"Cannot save the results in {folder}: {error}.") from error


def _add(bundle: Bundle, comparison: Comparison) -> None:
    listed, files = listed_results(bundle.path), {}
    # A comparison that was made `with_results` holds those that are there already.
    new = {
        name: result
        for name, result in comparison.results.items()
        if not (result.stored and name.removesuffix(STORED) in listed)
    }
    if new and (other := next((n for n in listed if listed[n].file and n not in new), None)):
        _require_same_queries({other: _read(bundle, other, listed[other]), **new})
    _require_same_queries(new)
    for name, result in new.items():
        file, content = compressed(_document(result))
        files[file] = content
        listed[name] = Listed(
            score=result.get(SCORE), higher_is_better=result.higher_is_better.get(SCORE),
            queries=result.n_queries, baseline=name in comparison.baselines, file=file,
        )  # fmt: skip
    for name, reason in comparison.refusals.items():
        if name.removesuffix(STORED) not in listed:  # A refusal never takes the place of a score.
            listed[name] = Listed(baseline=name in comparison.baselines, refusal=reason)
    write_results(bundle.path, listed, files)


def _require_same_queries(results: dict[str, BenchmarkResult]) -> None:
    for name, result in results.items():
        other, first = next(iter(results.items()))
        if result.query_ids != first.query_ids:
            raise ConfigError(
                f"All stored results share their queries. {other} has max_eval_n="
                f"{first.max_eval_n} and eval_seed={first.eval_seed}, and {name} has others. Use "
                "those, or save every method again in one comparison."
            )


def _document(result: BenchmarkResult) -> dict[str, Any]:
    document, by_query = replace(result, audit=None).to_dict(), {}
    for key, output in result.outputs.items():
        if not output.noise:
            continue
        document["outputs"][key]["noise"]["parts"] = [*map(_short, output.noise.parts)]
        if output.per_query and (values := output.noise.by_query) is not None:
            units = np.abs(values).max(1, keepdims=True) / _STEPS[output.noise.kind]
            steps = np.rint(values / np.where(units, units, 1)).astype(int)
            by_query[key] = {"units": _short(units[:, 0]), "steps": steps.tolist()}
    return document | {"noise_by_query": by_query}


def _short(values: np.ndarray) -> list[float]:
    """Return the digits that a float32 has. The others would be half of a file."""
    return [float(f"{value:.7g}") for value in values]


def _read(bundle: Bundle, name: str, entry: Listed) -> BenchmarkResult:
    where, document = f"The result {name} of {bundle.card.id}", read_document(bundle, entry)
    result = result_from(document, where)
    if result.fingerprint != bundle.fingerprint:
        raise IntegrityError(f"{where} is of another build.")
    with stored.reading(document, "result", where):
        for key, kept in document["noise_by_query"].items():
            output = result.outputs[key]
            values = np.array(kept["steps"], float) * np.array(kept["units"], float)[:, None]
            if not output.noise or values.ndim != 2 or len(values) != result.n_queries:
                raise ValueError(f"the noise of {key} does not fit the queries")
            output.noise = replace(output.noise, by_query=values)
    result.stored = True
    return result
