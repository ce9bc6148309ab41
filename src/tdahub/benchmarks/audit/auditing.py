"""The audit: the best built-in method against every trivial score, and the truth's causality."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tdahub.benchmarks.audit.blind import best_blind_ranking
from tdahub.benchmarks.audit.causality import measure_effects
from tdahub.benchmarks.audit.outcome import Audit
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.queries import Draw, Queries
from tdahub.benchmarks.core.verdict import Verdict, save_verdict
from tdahub.benchmarks.evaluate import evaluation, trivial, tuning
from tdahub.benchmarks.evaluate.evaluation import REFUSALS
from tdahub.benchmarks.evaluate.options import Options
from tdahub.benchmarks.results.compared import Compared
from tdahub.benchmarks.results.comparison import Comparison
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.errors import ConfigError, ExplainerError
from tdahub.explainers.registry import resolve_explainer
from tdahub.metrics.outputs import SCORE
from tdahub.metrics.truth import RelevanceTruth, StepTruth, SubsetTruth, Truth

METHODS = ("similarity", "grad_dot", "grad_cos", "ekfac")
BLIND = "best_query_blind"


class _Finding(NamedTuple):
    holds: bool
    reason: str


def audit(
    bench: LoadedBenchmark, names: Sequence[str], draw: Draw, tune: bool, retrain: bool, save: bool
) -> Audit:
    methods = _built_in([names] if isinstance(names, str) else names)
    if save and bench.commit:
        raise ConfigError(
            f"{bench.repo_id} is published, so its audit cannot be saved. Audit the folder that "
            "it was pushed from, and push that again."
        )
    findings = [_Finding(False, "It is a diagnostic, on which no score is the best.")]
    scores: dict[str, BenchmarkResult] = {}
    trivials: dict[str, BenchmarkResult] = {}
    figures: dict[str, float] = {}
    if bench.task.ranked:
        options, queries = Options(draw), bench.queries(draw)
        truth = bench.ground_truth(queries)
        trivials = _trivial_scores(bench, truth, options)
        scores = _best_method(bench, methods, options, tune)
        figures = _headroom(bench, truth, draw, list(trivials.values()))
        findings = [_lead(scores, trivials, ", ".join(methods) + ("" if tune else " (not tuned)"))]
        if _is_planted(truth) and bench.task.passes[0].has_queries:
            findings.append(_causality(bench, queries, truth, retrain, figures))
    passed, scores = all(finding.holds for finding in findings), scores | trivials
    verdict = Verdict(
        passed=passed,
        reasons=[finding.reason for finding in findings if finding.holds == passed],
        figures=figures,
        scores={name: result[SCORE] for name, result in scores.items()},
        fingerprint=bench.bundle.fingerprint,
    )
    if save:
        save_verdict(bench.bundle, verdict)
    # Any verdict that the results carry is an earlier one.
    fresh = {
        name: BenchmarkResult(result._record.model_copy(update={"audit": None}), result._sample)
        for name, result in scores.items()
    }
    comparison = Comparison(fresh, baselines=trivials)
    comparison._bench = bench
    return Audit(verdict, comparison)


def _built_in(names: Sequence[str]) -> dict[str, Method]:
    """A verdict must not rest on code that a reader lacks, or that may know the answers."""
    methods = {name: Method(resolve_explainer(name)) for name in names if isinstance(name, str)}
    foreign = [m for m in methods.values() if not m.cls.__module__.startswith("tdahub.")]
    if not names or methods.keys() != set(names) or foreign:
        raise ConfigError(f"An audit takes names of built-in explainers, such as {list(METHODS)}.")
    if baselines := [name for name, method in methods.items() if trivial.is_trivial(method)]:
        raise ConfigError(f"{baselines[0]} is a trivial score, which every audit runs anyway.")
    return methods


def _is_planted(truth: Truth) -> bool:
    """Whether scores are of finding certain rows. Other truth comes from training itself."""
    return isinstance(truth, RelevanceTruth) and not isinstance(truth, StepTruth)


def _trivial_scores(
    bench: LoadedBenchmark, truth: Truth, options: Options
) -> dict[str, BenchmarkResult]:
    scores = {}
    for family in trivial.families(bench):
        with suppress(*REFUSALS):
            scores[family.name] = family.best(bench, options).run(bench, options)
    if isinstance(truth, RelevanceTruth):
        ranking = best_blind_ranking(bench.suite()._official, truth.relevant)
        if ranking is not None:
            matrix = ranking.expand(truth.shape)
            scores[BLIND] = evaluation.score(bench, matrix, None, options.draw, None)
    return scores


def _best_method(
    bench: LoadedBenchmark, methods: dict[str, Method], options: Options, tune: bool
) -> dict[str, BenchmarkResult]:
    """Only the tune split's winner meets the test split, so that luck has one chance."""
    if not tune and len(methods) == 1:
        with suppress(*REFUSALS):
            return {name: evaluation.run(bench, each, options) for name, each in methods.items()}
    choices = {}
    for name, method in methods.items():
        with suppress(ExplainerError):
            points = (tune and tuning.declared_points(method)) or [{}]
            choices[name] = tuning.choose(bench, method, points, options)
    best = sorted(choices, key=lambda name: -choices[name].merit)[:1]
    return {name: choices[name].run(bench, options) for name in best}


def _headroom(
    bench: LoadedBenchmark, truth: Truth, draw: Draw, trivials: list[BenchmarkResult]
) -> dict[str, float]:
    if not trivials:
        return {}
    best = max(trivials, key=lambda result: result._record.merit)
    if isinstance(truth, SubsetTruth):
        ceiling = best.get("noise_ceiling", 1.0)
    elif isinstance(truth, RelevanceTruth) and _is_planted(truth):
        ceiling = evaluation.score(bench, truth.relevant.float(), None, draw, None)[SCORE]
    else:
        return {}
    return {"ceiling": ceiling, "headroom": abs(ceiling - best[SCORE])}


def _lead(
    scores: dict[str, BenchmarkResult], trivials: dict[str, BenchmarkResult], tried: str
) -> _Finding:
    if not scores or not trivials:
        return _Finding(False, f"None of {tried} can be set against a trivial score.")
    ((name, result),) = scores.items()
    compared = Compared({key: each._record for key, each in (scores | trivials).items()})
    unbeaten = [other for other in trivials if not compared.beats(name, other)]
    rival = max(unbeaten or trivials, key=lambda other: compared.records[other].merit)
    ours, theirs = (f"{each[SCORE]:.3f}" for each in (result, trivials[rival]))
    if not unbeaten:
        return _Finding(True, f"{name} ({ours}) beats every trivial score ({rival}: {theirs}).")
    who = "One ranking for all queries" if rival == BLIND else f"The trivial {rival}"
    return _Finding(
        False,
        f"{who} scores {theirs}, which the best of {tried} does not beat beyond noise "
        f"({name}: {ours}).",
    )


def _causality(
    bench: LoadedBenchmark, queries: Queries, truth: Truth, retrain: bool, figures: dict[str, float]
) -> _Finding:
    assert isinstance(truth, RelevanceTruth)
    unknown = "Whether the relevant rows cause the predictions was not checked."
    if not retrain:
        return _Finding(False, unknown)
    try:
        effects = measure_effects(bench, queries, truth.relevant)
    except ConfigError as error:
        return _Finding(False, f"{unknown} {error}")
    figures |= effects.figures()
    main, own, others = (f"{100 * value:.0f} %" for value in effects.figures().values())
    return _Finding(
        effects.are_causal,
        f"The truth is {'' if effects.are_causal else 'not '}causal: the effect goes from {main} "
        f"to {own} without a query's rows, and to {others} without as many others.",
    )
